"""Choose and judge a recalibration by the user's own score."""

from normtools.calibration.candidates import Calibrator, Candidate
from normtools.calibration.decision import UNCHANGED, Decision, as_validation, trial
from normtools.calibration.guard import BOLD, CAUTIOUS, Rule
from normtools.calibration.stored import as_stored
from normtools.engine.engine import Engine
from normtools.reports.calibration import Trial
from normtools.scoring.outcome import unknown
from normtools.scoring.unlabelled import SEARCH_SAMPLES
from normtools.scoring.validator import Validator

_SEARCHED: tuple[Rule, ...] = (0.95, 0.9, 0.8, 0.6, 0.3, 0.0, CAUTIOUS, BOLD)
_NO_GAIN = "No new statistics scored better than the stored ones."


class ByValidation:
    """Accepts a result only if it improves the score on all the validation data, or mends invalid statistics.

    Args:
        keep: The one share to try, or None to search.
    """

    def __init__(self, engine: Engine, calibrator: Calibrator, validator: Validator, keep: float | None) -> None:
        self._engine, self._calibrator, self._validator, self._keep = engine, calibrator, validator, keep
        with as_stored(calibrator.stored):
            self._before, quick = validator.baseline()
        self._samples = (quick if keep is None else self._before).samples
        self._trials = [Trial(1.0, (quick if keep is None else self._before).value)]

    def choose(self) -> Rule:
        if self._keep is not None:
            return self._keep
        calibrator, sample = self._calibrator, self._engine.sample(SEARCH_SAMPLES)
        for rule in _SEARCHED:  # The result of ema depends on the number of batches, so a sample cannot stand in.
            candidate = calibrator.measure(rule) if calibrator.method == "ema" else calibrator.try_on(rule, sample)
            self._trials.append(trial(candidate, self._validator.quick_score().value))
        return _SEARCHED[self._best() - 1]

    def decide(self, candidate: Candidate) -> Decision:
        after = self._validator.score()
        if self._keep is not None:
            self._trials.append(trial(candidate, after.value))
        repairs = any(layer.invalid and layer.norm in candidate.layers for layer in self._calibrator.stored)
        best = self._trials[self._best()]
        validator, doubt = self._validator, self._validator.doubt(self._before, after)
        gained = best.score > self._trials[0].score and after.value > self._before.value
        accepted = repairs or (gained and not doubt)
        chosen = best if accepted else self._trials[0]
        trials = as_validation(validator.metric, self._samples, self._trials, chosen, validator.lower_is_better)
        notes = validator.notes()
        if doubt and not accepted:
            return Decision(False, unknown(doubt), notes, trials, {"metric": "knn"})
        if not accepted:
            return Decision(False, UNCHANGED, [_NO_GAIN, *notes], trials)
        return Decision(True, self._validator.judge(self._before, after), notes, trials)

    def _best(self) -> int:
        """Return the index of the best trial besides the stored statistics. Ties go to the smaller change."""
        return max(range(1, len(self._trials)), key=lambda i: (self._trials[i].score, self._trials[i].keep))
