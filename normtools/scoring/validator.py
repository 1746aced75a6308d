"""What it is to score a model before and after a change, and to judge the difference."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from normtools.reports.outcome import Verdict
from normtools.scoring.outcome import Scale, by_score, unknown
from normtools.scoring.predictions import Prediction

MARGIN = 0.02  # Two points of accuracy, or that share of another score.


class Score(NamedTuple):
    """A metric's value, negated if lower is better, so that higher always is.

    Attributes:
        each: Independent parts, such as each sample's score, whose changes show the sampling error.
        labels: The class of each of those samples, and `predicted` the one that top-1 accuracy saw.
        predictions: For a model with further outputs, those for a few fixed samples.
    """

    value: float
    samples: int | None = None
    each: Tensor | None = None
    labels: Tensor | None = None
    predicted: Tensor | None = None
    predictions: Sequence[Prediction] = ()


class Validator:
    """Scores the engine's model as it is at the time. Call `baseline` first."""

    metric, lower_is_better, is_share = "score", False, False

    def notes(self) -> list[str]:
        """Return what a report should say about the validation data, once all data has been read."""
        return []

    def baseline(self) -> tuple[Score, Score]:
        """Return the model's `score` and `quick_score`."""
        score = self.score()
        return score, score

    def score(self) -> Score:
        raise NotImplementedError

    def quick_score(self) -> Score:
        """Return a score for a search, which may use a part of the data."""
        return self.score()

    def margin(self, value: float) -> float:
        return MARGIN * abs(value) if math.isfinite(value) else 0.0

    def doubt(self, before: Score, after: Score) -> str | None:
        """Return why these scores may not measure the model at all, if that is so."""
        return None

    def judge(self, before: Score, after: Score) -> Verdict:
        if doubt := self.doubt(before, after):
            return unknown(doubt)
        margin, scale = self.margin(before.value), Scale(self.metric, self.is_share, self.lower_is_better)
        if before.each is None or after.each is None or before.samples != after.samples:
            return by_score(scale, before.value, after.value, margin)
        verdict = by_score(scale, before.value, after.value, margin, after.each - before.each, before.samples)
        if verdict.outcome != "same" or before.labels is None:
            return verdict
        # A rare class can be lost whole at little cost to accuracy.
        _, classes, sizes = before.labels.unique(return_inverse=True, return_counts=True)
        old, new = (each * len(each) / (sizes[classes] * len(sizes)) for each in (before.each, after.each))
        scale = Scale("mean accuracy over classes")
        by_class = by_score(scale, float(old.mean()), float(new.mean()), margin, new - old, before.samples)
        return by_class if by_class.outcome == "worse" else verdict
