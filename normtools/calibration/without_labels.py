"""Choose and judge a recalibration by the model's own predictions.

The stored model's predictions cannot tell a broken model from data of few classes, since both give few. Those of the
cautiously corrected model can: if they cover the classes, the data is representative, and bolder rules may compete.
"""

import math

import torch
from torch import Tensor

from normtools.calibration.candidates import Calibrator, Candidate
from normtools.calibration.decision import UNCHANGED, Decision, as_validation, trial
from normtools.calibration.guard import BLIND, BOLD, CAUTIOUS, Rule
from normtools.calibration.stored import as_stored
from normtools.engine.engine import Engine
from normtools.errors import ModelError
from normtools.reports.calibration import Trial
from normtools.reports.outcome import Verdict
from normtools.scoring import outcome
from normtools.scoring.predictions import (
    LEAST_INFORMATION,
    Prediction,
    agreement,
    at_one_scale,
    entropies,
    information,
)
from normtools.scoring.unlabelled import NOT_LOGITS, SEARCH_SAMPLES, Outputs, Predictor

_GUARD_SAMPLES = 150
_FEWEST_JUDGED, _JUDGED_ONE_IN = 64, 16
_MILD = 0.8  # Moving every layer a little often suits a new domain better than moving some layers far.
_DOUBT_WEIGHT = 2
_CONFIDENT = 0.6  # The mean entropy, as a share of the most.
_MOST_LOST, _FEW_STAY, _CLASS_GAIN, _MORE_BOXES = 0.3, 0.4, 0.15, 1.25
_UNSURE = "no correction makes the outputs as sure as a trained classifier's"
_LESS_SURE = "New statistics only made the predictions less sure or more scattered."
_METRIC = "information less twice the entropy"
_SETTLE = "If the data stands for all that the model will meet, --keep 0 (keep=0) replaces the statistics whole."
_BY_LABELS = "With labels, --validate (validate=) settles it."
_BY_FUNCTION = "In Python, validate= with your own function from the model to a score settles it."


class ByPredictions:
    """Judges a given `keep` and takes it at its word. Without one, it chooses a guard, and may reject the result."""

    def __init__(self, engine: Engine, calibrator: Calibrator, keep: float | None) -> None:
        self._calibrator, self._keep = calibrator, keep
        expected = sum(engine.communicator.exchange(engine.source.expected or 0))
        size = _GUARD_SAMPLES if keep is None else min(max(expected // _JUDGED_ONE_IN, _FEWEST_JUDGED), SEARCH_SAMPLES)
        self._predictor = Predictor(engine, size)
        try:
            with as_stored(calibrator.stored):
                engine.run(self._predictor.batches, self._predictor.add)
        except ModelError:
            self._predictor.add_failure()
        self._before = self._predictor.collected()
        self._trials: dict[Rule, Trial] = {}
        self._covers_classes = False
        self._sure: list[Rule] = []  # Those that gave a trained classifier's predictions.
        self._why_cautious = "" if self._predictor.gives_logits else "the outputs are not logits or detections"

    def choose(self) -> Rule:
        if self._keep is not None:
            return self._keep
        if self._why_cautious:
            return BLIND
        predictions = self._try(CAUTIOUS)
        if len(predictions) < outcome.LEAST_SAMPLES:
            self._why_cautious = f"it takes {outcome.LEAST_SAMPLES} predictions to tell"
        elif outcome.may_be_skewed(predictions) and not self._bold_uncovers_classes(predictions):
            self._why_cautious = "the predictions cover few classes"
        else:
            self._covers_classes = True
            self._try_bolder_rules()
            self._why_cautious = "" if self._sure else _UNSURE
        if not self._why_cautious:
            return self._best()
        return CAUTIOUS if any(map(_would_show_harm, (self._before.predictions, predictions))) else BLIND

    def _try_bolder_rules(self) -> None:
        if not any(layer.initial or layer.invalid for layer in self._calibrator.stored):  # Those go whole.
            self._try(_MILD)
        if BOLD not in self._trials:
            self._try(BOLD)
        if not self._sure or self._best() == BOLD:
            self._try(0.0)

    def _bold_uncovers_classes(self, cautious: list[Prediction]) -> bool:
        """Return whether a bolder correction brings out classes that the cautious one left hidden.

        It spreads the predictions on narrow data too, but only a repair makes them surer as well.
        """
        bold = self._try(BOLD) if cautious[0].single else []
        return bool(bold) and not outcome.may_be_skewed(bold) and outcome.is_surer(cautious, bold)

    def decide(self, candidate: Candidate) -> Decision:
        before, after = self._before, self._predictor.predict()
        verdict = self._verdict(before, after)
        if self._keep is not None:
            retry: dict[str, str | int] = {"keep": "auto"} if self._predictor.gives_logits else self._with_labels()
            doubtful = verdict.outcome in ("worse", "unknown")
            return Decision(True, verdict, (), None, retry if doubtful else {}, _count_changes(before, after))
        objection = self._objection(before, after, verdict)
        if any((x.invalid or x.initial) and x.norm in candidate.layers for x in self._calibrator.stored):
            objection = None  # Such statistics are no yardstick.
            if verdict.outcome == "worse":
                verdict = outcome.unknown("Some stored statistics had never been measured, so nothing can be compared.")
        accepted, validation = objection is None and candidate.keep < 1, None
        if not self._why_cautious:
            stored = Trial(1.0, _score(before.predictions))
            chosen = self._trials[self._best()] if accepted else stored
            validation = as_validation(_METRIC, len(after.predictions), [stored, *self._trials.values()], chosen)
        notes = self._explain(candidate, objection)
        verdict, changes = (verdict, _count_changes(before, after)) if accepted else (UNCHANGED, None)
        suggestion = self._with_labels() if objection or verdict.outcome == "unknown" else {}
        return Decision(accepted, verdict, notes, validation, suggestion, changes)

    def _with_labels(self) -> dict[str, str | int]:
        return {"validate": "LABELLED_DATA"} if self._predictor.takes_labels else {}

    def _try(self, rule: Rule) -> list[Prediction]:
        """Score a rule by the outputs of the very pass that measures it, which halves the cost."""
        candidate = self._calibrator.try_on(rule, self._predictor.batches, self._predictor.add)
        predictions = self._predictor.collected().predictions
        self._trials[rule] = trial(candidate, _score(predictions))
        self._sure += [rule] if predictions and outcome.are_sure_and_varied(predictions) else []
        return predictions

    def _best(self) -> Rule:
        return max(self._sure, key=lambda rule: self._trials[rule].score)

    def _verdict(self, before: Outputs, after: Outputs) -> Verdict:
        if verdict := outcome.by_nan(before.has_nan, after.has_nan):
            return verdict
        if not (before.predictions and after.predictions):
            return outcome.unknown(NOT_LOGITS)
        representative = self._keep is None and not self._why_cautious
        return outcome.by_information(before.predictions, after.predictions, representative)

    def _objection(self, before: Outputs, after: Outputs, verdict: Verdict) -> str | None:
        """Return why the stored statistics should stay, if they should."""
        if verdict.outcome == "worse":
            return f"New statistics would have made the model worse. {verdict.evidence.reason}"
        if verdict.outcome == "better" or not (before.predictions and after.predictions):
            return None
        old, new = at_one_scale([before.predictions, after.predictions])
        if old[0].confident is not None:  # New statistics move a detector's boxes about, so they must find more.
            gained = outcome.confident_boxes(new) > _MORE_BOXES * outcome.confident_boxes(old)
            return None if gained else "New statistics would not have gained the model confident boxes."
        if max(information(old)[0], information(new)[0]) < LEAST_INFORMATION:
            return None
        if not old[0].single:
            return None if information(new)[0] > information(old)[0] else _LESS_SURE
        if not self._covers_classes:
            repaired = _shows_repair(old, new)
            return None if repaired else _LESS_SURE
        noise = (1 + _DOUBT_WEIGHT) * outcome.standard_error(entropies(new) - entropies(old))
        return None if _score(new) > _score(old) + noise else "No new statistics gave clearly better predictions."

    def _explain(self, candidate: Candidate, objection: str | None) -> list[str]:
        """Say what was kept and why, unless the data is representative and has been acted on."""
        if candidate.keep == 1:
            kept = "The stored statistics stay, since no layer differs by more than a change of class mix explains."
        elif objection:
            kept = f"The stored statistics stay. {objection}"
        elif self._why_cautious and candidate.keep > 0:
            kept = (
                f"Each layer moved only as far as a change of class mix cannot explain, and on average kept "
                f"{min(candidate.keep, 0.99):.0%} of its stored statistics."
            )
        else:
            return []
        doubt = f" Nothing shows that the data is representative: {self._why_cautious}." if self._why_cautious else ""
        return [f"{kept}{doubt} {_SETTLE} {_BY_LABELS if self._predictor.takes_labels else _BY_FUNCTION}"]


def _score(predictions: list[Prediction]) -> float:
    """Return the mutual information, less a multiple of the mean entropy for a classifier.

    Spreading the predictions over classes that the data lacks raises the information too, but at a cost in confidence.
    """
    if not predictions:
        return -math.inf
    score = information(predictions)[0] - _DOUBT_WEIGHT * predictions[0].single * float(entropies(predictions).mean())
    return score if math.isfinite(score) else -math.inf


def _would_show_harm(predictions: list[Prediction]) -> bool:
    """Return whether the predictions are confident and differ, unlike the softmax of a regression or a new head."""
    if not (predictions and predictions[0].single):
        return bool(predictions)
    confident = float(entropies(predictions).mean()) < _CONFIDENT * math.log(len(predictions[0].probabilities))
    return confident and information(predictions)[0] >= LEAST_INFORMATION


def _shows_repair(before: list[Prediction], after: list[Prediction]) -> bool:
    """Return whether a classifier was mended, on data that may hold few classes.

    Harm dilutes a sound model's answers. A repair makes a broken model surer, or moves its answers to other classes.
    """
    gained = information(after)[0] - information(before)[0]
    if float((entropies(after) - entropies(before)).mean()) > gained + _MOST_LOST:
        return False
    old, new = _class_shares(before), _class_shares(after)
    rose = (new - old.clamp_min(1 / len(new) - _CLASS_GAIN / 3)).max() >= _CLASS_GAIN  # And beyond an even spread.
    return bool(rose) or outcome.is_surer(before, after) or (agreement(before, after) or (1.0,))[0] < _FEW_STAY


def _class_shares(predictions: list[Prediction]) -> Tensor:
    classes = torch.cat([each.classes for each in predictions])
    return classes.bincount(minlength=len(predictions[0].probabilities)) / len(classes)


def _count_changes(before: Outputs, after: Outputs) -> tuple[int, int] | None:
    pairs = list(zip(before.predictions, after.predictions, strict=False))
    if not pairs or not all(a.single and b.single for a, b in pairs):
        return None
    return sum(int(a.classes != b.classes) for a, b in pairs), len(pairs)
