"""Read predictions from a model's outputs, and compare outputs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from normtools.layers.trees import tensors
from normtools.reports.surgery import Agreement


def scores(output: object) -> Tensor | None:
    """The class scores in an output, as (N, classes)."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    first = next((t for t in tensors(output) if t.is_floating_point() and t.ndim), None)
    return None if first is None or first.ndim > 2 else first.reshape(len(first), -1)


def predictions(output: object) -> Tensor | None:
    found = scores(output)
    return None if found is None or found.shape[1] < 2 else found.argmax(1)


def compare(expected: Sequence[object], actual: Sequence[object], samples: int) -> Agreement:
    """How well two lists of outputs, batch by batch, agree."""
    labels = [[p for output in side if (p := predictions(output)) is not None] for side in (expected, actual)]
    top1 = None
    if labels[0] and sum(map(len, labels[0])) == sum(map(len, labels[1])) == samples:
        top1 = float((torch.cat(labels[0]) == torch.cat(labels[1])).double().mean())
    old, new = ([t for t in tensors(list(side)) if t.is_floating_point()] for side in (expected, actual))
    if not old or [t.shape for t in old] != [t.shape for t in new]:
        return Agreement(samples, top1, None)
    a, b = (torch.cat([t.flatten().cpu().double() for t in side]) for side in (old, new))
    size = a.nan_to_num(0, 0, 0).norm().clamp_min(1e-300)
    return Agreement(samples, top1, float((a - b).where(a != b, 0).norm() / size))
