"""Score a model, to decide how much of the stored statistics to keep."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.feed import Feed
from normtools.engine.outputs import scores
from normtools.engine.passes import Engine
from normtools.errors import ArgumentError, DataError, count, warn
from normtools.layers.state import sandbox

Validate = Iterable[Any] | Callable[[Any], Any] | torch.utils.data.Dataset[Any]
KEEP_GRID = (0.95, 0.9, 0.8, 0.6, 0.3, 0.0)
_REMEDY = "or pass a function from the model to a score"


class Scorer:
    """Top-1 accuracy on labelled data, or the user's own score. All ranks get the same number."""

    def __init__(self, engine: Engine, validate: Validate, data: object) -> None:
        self._engine = engine
        self._function = validate if callable(validate) and not isinstance(validate, Iterable) else None
        self._feed = None if self._function else Feed(validate, engine.caller)
        self.metric = "score" if self._function else "top-1 accuracy"
        self.samples: int | None = None
        self.notes: list[str] = []
        if self._feed is None:
            return
        self._feed.cache_limit = max(engine.memory // 4, engine.feed.cache_limit)
        own, calibration = self._feed.own, engine.feed.own
        if own is not None and own.label_problem:
            raise DataError(f"validation needs labels: {own.label_problem}")
        self.notes += [*self._feed.notes, *([own.label_note] if own is not None and own.label_note else [])]
        shared = len(own.identities & calibration.identities) if own is not None and calibration is not None else 0
        if shared or validate is data:
            overlap = f"{count(shared, 'sample') if shared else 'all samples'} in common"
            warn(f"calibration and validation data overlap ({overlap}), which flatters the scores; use separate sets")
            self.notes.append(f"Calibration and validation data overlap, with {overlap}.")

    def __call__(self, model: nn.Module) -> float:
        if self._function:
            with sandbox(model):  # The function may call train(), and must not disturb the next trial.
                value = self._function(model)
            try:
                score = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise ArgumentError(
                    f"validate returned {type(value).__name__}; return one number, higher for better"
                ) from None
            score = sum(self._engine.peers.exchange(score)) / self._engine.peers.size
            return -math.inf if math.isnan(score) else score
        right = seen = 0
        for batch in self._feed or ():
            if batch.labels is None:
                raise DataError(
                    f"validation batch {batch.index} has no labels; give (x, y) pairs or a labels key, {_REMEDY}"
                )
            right += _correct(self._engine.predict([batch]), batch.labels)
            seen += batch.samples
        counts = self._engine.peers.exchange((right, seen))
        self.samples = sum(seen for _, seen in counts)
        if not self.samples:
            raise DataError("the validation data is empty; check its path, and that a generator is not used up")
        return sum(right for right, _ in counts) / self.samples


def _correct(outputs: list[Any], labels: Tensor) -> int:
    found = [s for output in outputs if (s := scores(output)) is not None]
    if sum(map(len, found)) != len(labels):
        raise DataError(
            f"the model's output is not class scores shaped (N, classes); select them with forward=, {_REMEDY}"
        )
    logits, labels = torch.cat(found).cpu(), labels.cpu().reshape(len(labels), -1)
    classes = logits.shape[1]
    if classes > 1 and labels.shape[1] == classes:  # One-hot or soft labels.
        labels = labels.float().argmax(1, keepdim=True)
    if (
        classes < 2
        or labels.shape[1] != 1
        or (labels != labels.long()).any()
        or labels.min() < 0
        or labels.max() >= classes
    ):
        raise DataError(
            f"the labels are not class indices for the model's {count(classes, 'output')}; correct them, {_REMEDY}"
        )
    return int(((logits.argmax(1) == labels[:, 0]) & ~logits.isnan().any(1)).sum())
