"""Decide how much of the stored statistics to keep, and judge the result.

A search tries each keep on a sample from across the data. Only the winner is then measured on all of it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from normtools.calibration.candidates import Calibrator, Candidate
from normtools.calibration.invalid import CannotRunAsStored
from normtools.engine.engine import Engine
from normtools.engine.observers import NonFinite
from normtools.reports.calibration import Trial, Validation
from normtools.reports.outcome import Evidence, Verdict
from normtools.scoring.outcome import FEW_CLASSES, INFORMATION, by_information, may_be_skewed, unknown
from normtools.scoring.predictions import Collector, Prediction, at_one_scale, averaged, cover_few_classes, information
from normtools.scoring.unlabelled import NOT_LOGITS, SEARCH_SAMPLES, Predictor, not_scorable
from normtools.scoring.validation import Validator

KEEP_GRID = (0.95, 0.9, 0.8, 0.6, 0.3, 0.0)
_NEARLY_BEST = 0.02
_MIRROR_SUITS = 0.85  # Digits and text lose more of their score than this when averaged with their mirror image.
_FEWEST_JUDGED, _JUDGED_ONE_IN = 64, 8
_UNCHANGED = Verdict("same", Evidence("The model is as it was."))
_RUNS_AGAIN = Verdict("better", Evidence("The model failed with its invalid statistics, and now runs."))
_Result = TypeVar("_Result")


@dataclass
class Choice:
    """A candidate with keep 1 is not to be written.

    Attributes:
        scorable: A search without labels would have something to go by.
        predicts: The output has the shape of class scores or detections.
        changed: How many of so many single predictions changed.
    """

    candidate: Candidate
    verdict: Verdict
    validation: Validation | None = None
    scorable: bool = False
    predicts: bool = True
    changed: tuple[int, int] | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def with_fixed_keep(engine: Engine, calibrator: Calibrator, keep: float) -> Choice:
    size = (engine.source.expected or 0) // _JUDGED_ONE_IN
    predictor = Predictor(engine, min(max(size, _FEWEST_JUDGED), SEARCH_SAMPLES), last=engine.source.in_random_order)
    collected = predictor.collector(all_data=True)
    candidate = calibrator.measure(keep, collected)
    if not candidate.values:
        return Choice(candidate, _UNCHANGED)
    after = predictor.predict(collected)
    try:
        with calibrator.as_stored():
            choice = _judged(candidate, predictor, after and predictor.predict(), after)
    except CannotRunAsStored:
        choice = Choice(candidate, _RUNS_AGAIN, predicts=False)
    return choice if keep < 1 else replace(choice, verdict=_UNCHANGED)


def without_labels(engine: Engine, calibrator: Calibrator) -> Choice:
    """Take the largest keep that scores nearly as well as the best."""
    search = _Search(engine, calibrator)
    predictor = search.predictor
    with calibrator.as_stored():
        before = predictor.predict()
    if before is None or not (before[0].single or predictor.gives_logits):
        raise not_scorable()

    def both_views(plain: list[Prediction] | None) -> list[Prediction]:
        if plain is None:
            raise not_scorable()
        return plain + (predictor.predict_mirrored() or [] if plain[0].single else [])

    size = len(before)
    views = [both_views(before), *search.run(KEEP_GRID, lambda collected: both_views(predictor.predict(collected)))]
    plain, two_views = _scores_by_view(views, size)
    scores = two_views if max(two_views) >= _MIRROR_SUITS * max(plain) else plain
    first = 1 if search.candidates[0].repaired else 0  # Invalid statistics must go, even if the scored output is sound.
    chosen = first + _first_nearly_best(scores[first:])
    if chosen == 0 or not search.candidates[0].values:
        choice = Choice(search.nothing(), _UNCHANGED)
    else:
        candidate, after = search.candidates[chosen - 1], views[chosen][:size]
        if not search.on_all_data:
            collected = predictor.collector(all_data=True)
            candidate = calibrator.measure(candidate.keep, collected)
            after = predictor.predict(collected) or after
        choice = _judged(candidate, predictor, before, after)
    choice.validation = Validation(INFORMATION, size, tuple(map(Trial, (1.0, *KEEP_GRID), scores)))
    if scores[chosen] < max(scores[first:]):
        choice.notes.append(f"Keep auto takes the largest keep that scores within {_NEARLY_BEST:.0%} of the best.")
    if not predictor.gives_logits:
        choice.warnings.append(
            "The outputs do not look like logits, so keep auto had little to go by; validate instead."
        )
    elif choice.candidate.keep < 1 and choice.candidate.values and may_be_skewed(before) and math.isfinite(plain[0]):
        choice.warnings.append(f"{FEW_CLASSES}. On such data, keep auto can ruin a model; validate instead.")
    return choice


def _first_nearly_best(scores: Sequence[float]) -> int:
    best = max(scores)
    return next(i for i, score in enumerate(scores) if score >= min(best, best * (1 - _NEARLY_BEST)))


def _scores_by_view(views: Sequence[list[Prediction]], size: int) -> tuple[list[float], list[float]]:
    """For each keep: on the samples alone, and averaged with their mirror images, which follow the first `size`."""
    halves = [(view[:size], view[size:]) for view in at_one_scale(views)]
    plain = [_score(own) for own, _ in halves]
    return plain, [_score(list(map(averaged, own, mirrored)) or own) for own, mirrored in halves]


def with_validation(engine: Engine, calibrator: Calibrator, validator: Validator, keeps: Sequence[float]) -> Choice:
    """The model changes only if that improves its score on all the validation data, or mends invalid statistics."""
    search = _Search(engine, calibrator, sample=len(keeps) > 1)
    with calibrator.as_stored():
        before, stored = validator.baseline()
    scores = search.run(keeps, lambda _: validator.quick_score())
    trials = tuple(map(Trial, (1.0, *keeps), (score.value for score in (stored, *scores))))
    validation = Validation(validator.metric, stored.samples, trials)
    best = max(range(len(keeps)), key=lambda i: scores[i].value)  # Ties go to the smaller change.
    candidate, after = search.candidates[best], scores[best]
    if after.value <= stored.value and not candidate.repaired:
        return Choice(search.nothing(), _UNCHANGED, validation)
    if not search.on_all_data or stored is not before:
        candidate = calibrator.measure(candidate.keep)
        after = validator.score()
    if after.value <= before.value and not candidate.repaired:
        candidate.keep = 1.0
        return Choice(candidate, _UNCHANGED, validation)
    return Choice(candidate, validator.judge(before, after), validation)


class _Search:
    """Reads the data once to draw the sample."""

    def __init__(self, engine: Engine, calibrator: Calibrator, sample: bool = True) -> None:
        self._engine, self._calibrator = engine, calibrator
        self.predictor = Predictor(engine, SEARCH_SAMPLES)
        self.candidates: list[Candidate] = []
        engine.allow_rereading()
        engine.require_data(bool(engine.read_through()))
        # The result of ema depends on the number of batches.
        small = all(engine.communicator.exchange(self.predictor.sample.complete))
        self.on_all_data = small or not sample or calibrator.method == "ema"

    def run(self, keeps: Sequence[float], score: Callable[[Collector], _Result]) -> list[_Result]:
        results = []
        for keep in keeps:
            collected = self.predictor.collector(all_data=self.on_all_data)
            self.candidates.append(self._measure(keep, collected))
            results.append(score(collected))
        return results

    def _measure(self, keep: float, collected: Collector) -> Candidate:
        if not self.on_all_data:
            try:
                return self._calibrator.measure(keep, collected, self.predictor.batches, trusted=bool(self.candidates))
            except NonFinite:  # It would name a batch of the sample. On all the data, it names the user's.
                self._calibrator.measure(keep)
                raise
        return self._calibrator.measure(keep, collected)

    def nothing(self) -> Candidate:
        """The candidate to report when the stored statistics stay."""
        candidate = self.candidates[0]
        candidate.keep, candidate.partial = 1.0 if candidate.values else 0.0, not self.on_all_data
        if candidate.partial:  # The report is about all the data, and not about this trial.
            tried = sum(self._engine.communicator.exchange(len(self.predictor.sample.positions())))
            scale = math.sqrt(tried / self._engine.totals()[0])
            candidate.errors = {norm: error * scale for norm, error in candidate.errors.items()}
        return candidate


def _judged(
    candidate: Candidate, predictor: Predictor, before: list[Prediction] | None, after: list[Prediction] | None
) -> Choice:
    if not before or not after:
        return Choice(candidate, unknown(NOT_LOGITS), predicts=False)
    scorable = predictor.gives_logits
    choice = Choice(candidate, by_information(before, after) if scorable else unknown(NOT_LOGITS))
    choice.scorable = scorable and not (
        before[0].single and choice.verdict.outcome == "unknown" and cover_few_classes(before)
    )
    if all(each.single for each in (*before, *after)):
        choice.changed = sum(int(a.classes != b.classes) for a, b in zip(before, after, strict=True)), len(before)
    return choice


def _score(predictions: list[Prediction]) -> float:
    score = information(predictions)[0]
    return score if math.isfinite(score) else -math.inf
