"""What a judge makes of a recalibration."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from normtools.calibration.candidates import Candidate
from normtools.calibration.guard import Guard, Rule
from normtools.reports.calibration import Trial, Validation
from normtools.reports.outcome import Evidence, Verdict

UNCHANGED = Verdict("same", Evidence("The model is as it was."))


class Decision(NamedTuple):
    """Whether a candidate goes into the model, and why.

    Attributes:
        suggestion: The options to try next.
        changed: How many of so many single predictions changed.
    """

    accepted: bool
    verdict: Verdict
    notes: Sequence[str] = ()
    validation: Validation | None = None
    suggestion: dict[str, str | int] | None = None
    changed: tuple[int, int] | None = None


class Judge(Protocol):
    """Make one while the model holds its stored statistics, before the engine's first pass."""

    def choose(self) -> Rule:
        """Return the rule for `keep` that is to be measured on all the data."""

    def decide(self, candidate: Candidate) -> Decision:
        """Compare the model, which now holds the candidate, with what it was."""


def trial(candidate: Candidate, score: float) -> Trial:
    return Trial(candidate.keep, score, candidate.rule.name if isinstance(candidate.rule, Guard) else None)


def as_validation(
    metric: str, samples: int | None, trials: Sequence[Trial], chosen: Trial, lower_is_better: bool = False
) -> Validation:
    """Return the report's record of trials whose scores are higher when they are better."""
    shown = (Trial(t.keep, -t.score if lower_is_better else t.score, t.guard, t is chosen) for t in trials)
    return Validation(metric, samples, tuple(shown), lower_is_better)
