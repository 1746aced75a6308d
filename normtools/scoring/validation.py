"""Score the engine's model by the user's own measure: labelled data or a function. All ranks get the same score."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from normtools.data.batches import Batch
from normtools.data.source import BatchSource
from normtools.engine.plan import Engine
from normtools.errors import ArgumentError, DataError, count, warn
from normtools.layers.devices import Device
from normtools.layers.state import sandbox
from normtools.reports.outcome import Verdict
from normtools.scoring.outcome import by_score
from normtools.scoring.predictions import class_scores

Validate = Iterable[Any] | Callable[[Any], Any] | torch.utils.data.Dataset[Any]
MARGIN = 0.02  # Two points of accuracy, or that share of another score.
_SEARCH_SAMPLES = 400
_IGNORED_LABELS = (-100, -1, 255)
_REMEDY = "or give validate a function from the model to a score"


class Score(NamedTuple):
    """Higher is better. `each` has the score of each sample, where there are any."""

    value: float
    each: Tensor | None = None

    @property
    def samples(self) -> int | None:
        return None if self.each is None else len(self.each)


class Validator:
    """Call `baseline` first."""

    metric = "score"

    def __init__(self) -> None:
        self.notes: list[str] = []

    def baseline(self) -> tuple[Score, Score]:
        """The model's `score` and `quick_score`."""
        score = self.score()
        return score, score

    def score(self) -> Score:
        raise NotImplementedError

    def quick_score(self) -> Score:
        """For a search, which may use a part of the data."""
        return self.score()

    def margin(self, value: float) -> float:
        return MARGIN * abs(value) if math.isfinite(value) else 0.0

    def judge(self, before: Score, after: Score) -> Verdict:
        paired = before.each is not None and after.each is not None and before.samples == after.samples
        gains = after.each - before.each if paired else None  # type: ignore[operator]
        return by_score(self.metric, before.value, after.value, self.margin(before.value), gains)


def validator_for(engine: Engine, validate: Validate, data: object, home: Device) -> Validator:
    """`home` is where a scoring function expects the model, if the engine has moved it."""
    if callable(validate) and not isinstance(validate, Iterable):
        return _Function(engine, validate, home)
    return _Accuracy(engine, validate, data)


class _Function(Validator):
    def __init__(self, engine: Engine, function: Callable[[Any], Any], home: Device) -> None:
        super().__init__()
        self._engine, self._function, self._home = engine, function, home

    def score(self) -> Score:
        model, communicator = self._engine.runner.model, self._engine.communicator
        with sandbox(model, self._home):  # The function may call train(), and must not disturb the next trial.
            value = self._function(model)
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ArgumentError(
                f"validate returned {type(value).__name__}; return one number, higher for better"
            ) from None
        mean = sum(communicator.exchange(number)) / communicator.size
        return Score(-math.inf if math.isnan(mean) else mean)


class _Accuracy(Validator):
    metric = "top-1 accuracy"

    def __init__(self, engine: Engine, labelled: object, data: object) -> None:
        super().__init__()
        self._engine, self._source = engine, BatchSource(labelled, engine.runner)
        self._source.cache_limit = engine.source.cache_limit
        self._sample = engine.draw_sample(self._source, _SEARCH_SAMPLES)
        self._part: list[Batch] | None = None
        own, calibration = self._source.own, engine.source.own
        if own is not None and own.label_problem:
            raise DataError(f"validation needs labels: {own.label_problem}")
        self.notes += [*self._source.notes, *([own.label_note] if own is not None and own.label_note else [])]
        shared = len(own.identities & calibration.identities) if own is not None and calibration is not None else 0
        if shared or labelled is data:
            overlap = f"{count(shared, 'sample') if shared else 'all samples'} in common"
            warn(f"calibration and validation data overlap ({overlap}), which flatters the scores; use separate sets")
            self.notes.append(f"Calibration and validation data overlap, with {overlap}.")

    def baseline(self) -> tuple[Score, Score]:
        score = self.score()
        if all(self._engine.communicator.exchange(self._sample.complete)):
            return score, score
        self._part = self._sample.batches()
        return score, self.quick_score()

    def score(self) -> Score:
        return self._accuracy(self._source)

    def quick_score(self) -> Score:
        return self._accuracy(self._source if self._part is None else self._part)

    def margin(self, value: float) -> float:
        return MARGIN

    def _accuracy(self, batches: Iterable[Batch]) -> Score:
        right: list[float] = []
        self._engine.run(batches, lambda batch, output: right.extend(_right(batch, output).tolist()))
        shares = self._engine.communicator.exchange(right)
        each = torch.tensor([value for share in shares for value in share], dtype=torch.float64, device="cpu")
        each = each[~each.isnan()]
        if not len(each):
            raise DataError("the data to score on is empty; check its path, and that a generator is not used up")
        return Score(float(each.mean()), each)


def _right(batch: Batch, output: object) -> Tensor:
    """For each sample, the share of its labelled positions that are right. NaN if it has none."""
    scores = class_scores(output, batch.samples)
    if scores is None:
        raise DataError(
            f"the model's output is not class scores shaped (N, classes), (N, queries, classes) or "
            f"(N, classes, H, W); select them with forward=, {_REMEDY}"
        )
    if batch.labels is None:
        raise DataError(f"validation batch {batch.index} has no labels; give (x, y) pairs or a labels key, {_REMEDY}")
    labels, classes, dense = batch.labels.cpu(), scores.shape[-1], scores.ndim > 2
    predicted = scores.argmax(-1).cpu().where(~scores.isnan().any(-1).cpu(), -2)
    if labels.numel() == scores.numel():  # One-hot or soft labels.
        labels = labels.float().argmax(1 if scores.ndim > 3 else -1)
    elif scores.ndim > 3:
        labels = labels.squeeze(1) if labels.ndim == scores.ndim else labels
        if labels.ndim == predicted.ndim:  # A head may predict at a lower resolution.
            predicted = F.interpolate(predicted[:, None].double(), labels.shape[1:])
    labels, predicted = labels.reshape(len(labels), -1), predicted.reshape(len(labels), -1)
    counted = (labels >= 0) & (labels < classes) & (labels == labels.long())
    ignored = torch.isin(labels, torch.tensor(_IGNORED_LABELS, device="cpu")) & dense
    if labels.shape != predicted.shape or not (counted | ignored).all():
        raise DataError(f"the labels are not class indices for the model's {classes} outputs; correct them, {_REMEDY}")
    return ((predicted == labels) & counted).sum(1).double() / counted.sum(1)
