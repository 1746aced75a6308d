"""Whether a change helped, and what to try next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from normtools.reports.view import Banner

Outcome = Literal["better", "same", "worse", "unknown"]


@dataclass(frozen=True)
class Evidence:
    """What an outcome rests on.

    Attributes:
        reason: The grounds, as a sentence.
        metric: What `before` and `after` measure.
        agreement: The share of predictions that stayed.
    """

    reason: str
    metric: str | None = None
    samples: int | None = None
    before: float | None = None
    after: float | None = None
    agreement: float | None = None
    lower_is_better: bool = False


class Verdict(NamedTuple):
    outcome: Outcome
    evidence: Evidence


def banner(outcome: Outcome, evidence: Evidence | None) -> Banner | None:
    return None if evidence is None else Banner(outcome, evidence.reason)


def as_call(function: str, suggestion: Mapping[str, str | int]) -> str | None:
    """The options to try next, in Python. Placeholders are in capitals."""
    options = [f"{name}={'...' if str(value).isupper() else repr(value)}" for name, value in suggestion.items()]
    return f"nt.{function}(original_model, ..., {', '.join(options)})" if options else None
