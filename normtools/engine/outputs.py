"""Read predictions from a model's outputs, and compare outputs."""

import math
from collections.abc import Mapping

from torch import Tensor

from normtools.layers.devices import float64
from normtools.layers.trees import tensors
from normtools.reports.surgery import Agreement

_CHUNK = 2**18


def scores(output: object) -> Tensor | None:
    """The class scores in an output, as (N, classes)."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    first = next((t for t in tensors(output) if t.is_floating_point() and t.ndim), None)
    return None if first is None or first.ndim > 2 or not first.numel() else first.reshape(len(first), -1)


def predictions(output: object) -> Tensor | None:
    found = scores(output)
    return None if found is None or found.shape[1] < 2 else found.argmax(1)


class Comparison:
    """How well two models' outputs agree. It takes them batch by batch and keeps none, since they may be dense."""

    def __init__(self) -> None:
        self._samples = self._predicted = self._same = 0
        self._size = self._gap = 0.0
        self._comparable = True

    def add(self, expected: object, actual: object, samples: int) -> "Comparison":
        self._samples += samples
        a, b = predictions(expected), predictions(actual)
        if a is not None and b is not None and len(a) == len(b):
            self._predicted, self._same = self._predicted + len(a), self._same + int((a == b).sum())
        old, new = ([t for t in tensors(side) if t.is_floating_point()] for side in (expected, actual))
        self._comparable &= bool(old) and [t.shape for t in old] == [t.shape for t in new]
        for pair in zip(old, new, strict=True) if self._comparable else ():
            for chunks in zip(*(t.to_dense().flatten().split(_CHUNK) for t in pair), strict=True):
                x, y = map(float64, chunks)
                self._size += float(x.nan_to_num(0, 0, 0).square().sum())
                self._gap += float((x - y).where(x != y, 0).square().sum())
        return self

    def result(self) -> Agreement:
        top1 = self._same / self._samples if self._predicted == self._samples > 0 else None
        error = math.sqrt(self._gap) / max(math.sqrt(self._size), 1e-300)
        return Agreement(self._samples, top1, error if self._comparable and self._samples else None)
