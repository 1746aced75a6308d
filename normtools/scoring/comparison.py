"""Compare the outputs of two models."""

import math

from torch import Tensor

from normtools.reports.surgery import Agreement
from normtools.running.devices import float64
from normtools.running.trees import tensors
from normtools.scoring.predictions import main_tensor

_CHUNK = 2**18


def _top_classes(output: object) -> Tensor | None:
    found = main_tensor(output)
    return found.argmax(1) if found is not None and found.ndim == 2 and len(found) and found.shape[1] > 1 else None


class Comparison:
    """How well two models' outputs agree. It takes them batch by batch and keeps none, since they may be dense."""

    def __init__(self) -> None:
        self._samples = self._predicted = self._same = 0
        self._size = self._gap = 0.0
        self._comparable = True

    def add(self, expected: object, actual: object, samples: int) -> "Comparison":
        self._samples += samples
        a, b = _top_classes(expected), _top_classes(actual)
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
