"""Score a model, to decide how much of the stored statistics to keep. All ranks get the same score."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.data.source import BatchSource
from normtools.engine.outputs import scores
from normtools.engine.plan import Engine
from normtools.errors import ArgumentError, DataError, count, warn
from normtools.layers.devices import Device
from normtools.layers.state import isolated, sandbox

Validate = Iterable[Any] | Callable[[Any], Any] | torch.utils.data.Dataset[Any]
KEEP_GRID = (0.95, 0.9, 0.8, 0.6, 0.3, 0.0)
_REMEDY = "or give validate a function from the model to a score"


class Scorer:
    """Scores the engine's model as it is now. Higher is better."""

    metric = "score"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.samples: int | None = None
        self.notes: list[str] = []

    def __call__(self) -> float:
        with isolated(self._engine.runner.model):
            score = self._score()
        return -math.inf if math.isnan(score) else score

    def _score(self) -> float:
        raise NotImplementedError

    def _logits(self, batch: Batch) -> Tensor:
        found = scores(self._engine.runner(batch))
        if found is None or len(found) != batch.samples or found.shape[1] < 2:
            raise DataError(
                f"the model's output is not class scores shaped (N, classes); select them with forward=, {_REMEDY}"
            )
        return found.cpu()

    def _means(self, samples: int, *totals: Any) -> list[Any]:
        """Each total over all ranks, per sample."""
        self.samples, *sums = map(sum, zip(*self._engine.communicator.exchange((samples, *totals)), strict=True))
        if not self.samples:
            raise DataError("the data to score on is empty; check its path, and that a generator is not used up")
        return [total / self.samples for total in sums]


def scorer_for(engine: Engine, validate: Validate | None, data: object, home: Device) -> Scorer:
    """`home` is where a scoring function expects the model, if the engine has moved it."""
    if validate is None:
        return _Information(engine)
    if callable(validate) and not isinstance(validate, Iterable):
        return _Function(engine, validate, home)
    return _Accuracy(engine, validate, data)


class _Function(Scorer):
    def __init__(self, engine: Engine, function: Callable[[Any], Any], home: Device) -> None:
        super().__init__(engine)
        self._function, self._home = function, home

    def _score(self) -> float:
        model, communicator = self._engine.runner.model, self._engine.communicator
        with sandbox(model, self._home):  # The function may call train(), and must not disturb the next trial.
            value = self._function(model)
        try:
            score = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ArgumentError(
                f"validate returned {type(value).__name__}; return one number, higher for better"
            ) from None
        return sum(communicator.exchange(score)) / communicator.size


class _Accuracy(Scorer):
    metric = "top-1 accuracy"

    def __init__(self, engine: Engine, labelled: object, data: object) -> None:
        super().__init__(engine)
        self._source = BatchSource(labelled, engine.runner)
        self._source.cache_limit = engine.source.cache_limit
        own, calibration = self._source.own, engine.source.own
        if own is not None and own.label_problem:
            raise DataError(f"validation needs labels: {own.label_problem}")
        self.notes += [*self._source.notes, *([own.label_note] if own is not None and own.label_note else [])]
        shared = len(own.identities & calibration.identities) if own is not None and calibration is not None else 0
        if shared or labelled is data:
            overlap = f"{count(shared, 'sample') if shared else 'all samples'} in common"
            warn(f"calibration and validation data overlap ({overlap}), which flatters the scores; use separate sets")
            self.notes.append(f"Calibration and validation data overlap, with {overlap}.")

    def _score(self) -> float:
        right = seen = 0
        for batch in self._source:
            if batch.labels is None:
                raise DataError(
                    f"validation batch {batch.index} has no labels; give (x, y) pairs or a labels key, {_REMEDY}"
                )
            right, seen = right + _correct(self._logits(batch), batch.labels), seen + batch.samples
        return float(self._means(seen, right)[0])


def _correct(logits: Tensor, labels: Tensor) -> int:
    labels, classes = labels.cpu().reshape(len(labels), -1), logits.shape[1]
    if labels.shape[1] == classes:  # One-hot or soft labels.
        labels = labels.float().argmax(1, keepdim=True)
    if labels.shape[1] != 1 or (labels != labels.long()).any() or labels.min() < 0 or labels.max() >= classes:
        raise DataError(f"the labels are not class indices for the model's {classes} outputs; correct them, {_REMEDY}")
    return int(((logits.argmax(1) == labels[:, 0]) & ~logits.isnan().any(1)).sum())


class _Information(Scorer):
    """The mutual information between a calibration sample and its predicted class, which needs no labels.

    Confidence alone would not do: a model that has collapsed onto one class is very sure of it.
    """

    metric = "information without labels"

    def _score(self) -> float:
        seen, entropy, total = 0, 0.0, torch.zeros((), dtype=torch.float64, device="cpu")
        for batch in self._engine.source:
            p = self._logits(batch).double().softmax(1)
            seen, entropy, total = seen + len(p), entropy + float(torch.special.entr(p).sum()), total + p.sum(0)
        mean_entropy, marginal = self._means(seen, entropy, total)
        return float(torch.special.entr(marginal).sum() - mean_entropy)
