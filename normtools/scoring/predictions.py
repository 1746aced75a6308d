"""Reduce a model's outputs to a small record for each sample, and compare such records."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from normtools.data.batches import Batch
from normtools.layers.devices import float64
from normtools.layers.trees import tensors

_LOGITS_KEYS = ("logits", "pred_logits", "out")
_MOST_POSITIONS = 1024
_DETECTION_SLOTS = 100
_CONFIDENT = 0.5
_SAME_BOX = 0.5  # Intersection over union.
_FEW_CLASSES = 0.85  # The entropy of the predicted classes, as a share of the most that it could be.


class Prediction(NamedTuple):
    """What a model says about one sample, at one or more positions: queries, pixels or detections.

    Attributes:
        probabilities: Of each class, averaged over the positions. `entropy` is their mean entropy.
        classes: The likeliest class at each position. For a detector, those of its confident `boxes`.
    """

    probabilities: Tensor
    entropy: float
    classes: Tensor
    boxes: Tensor | None = None

    @property
    def single(self) -> bool:
        return self.boxes is None and len(self.classes) == 1


def named_logits(output: object) -> Tensor | None:
    found = (output.get(key) if isinstance(output, Mapping) else getattr(output, key, None) for key in _LOGITS_KEYS)
    return next((value for value in found if isinstance(value, Tensor)), None)


def main_tensor(output: object) -> Tensor | None:
    if (named := named_logits(output)) is not None:
        return named
    return next((t for t in tensors(output) if t.is_floating_point() and t.ndim and t.layout == torch.strided), None)


def class_scores(output: object, samples: int) -> Tensor | None:
    """As (N, ..., K), from (N, K), (N, Q, K), (N, K, H, W) or (N, K, D, H, W)."""
    found = main_tensor(output)
    if found is None or not found.numel():
        return None
    found = found[None] if found.ndim == 1 and samples == 1 else found.movedim(1, -1) if found.ndim > 3 else found
    return found if found.ndim > 1 and len(found) == samples and found.shape[-1] > 1 else None


def is_detections(output: object) -> bool:
    keys = {"boxes", "scores", "labels"}
    return isinstance(output, (list, tuple)) and all(isinstance(o, Mapping) and keys <= o.keys() for o in output)


def read(output: Any, samples: int, rows: Sequence[int]) -> list[Prediction] | None:
    """Some samples of one output. None if it has no shape that predictions come in."""
    if is_detections(output):
        return [_from_detections(output[row]) for row in rows] if len(output) == samples else None
    scores = class_scores(output, samples)
    return None if scores is None else [_from_scores(scores[row]) for row in rows]


def _from_scores(scores: Tensor) -> Prediction:
    scores = scores.reshape(-1, scores.shape[-1])
    if len(scores) > _MOST_POSITIONS:  # At random, since a stride could keep meeting one column of an image.
        chosen = torch.randint(
            len(scores), (_MOST_POSITIONS,), generator=torch.Generator().manual_seed(0), device="cpu"
        )
        scores = scores[chosen.to(scores.device)]
    values = float64(scores).cpu()
    softmaxed = bool((values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-2).all())
    p = values / values.sum(1, keepdim=True) if softmaxed else values.softmax(1)
    return Prediction(p.mean(0), float(entropy(p).mean()), values.argmax(1))


def _from_detections(found: Mapping[str, Tensor]) -> Prediction:
    """As a fixed number of queries, each with its score on its label and the rest on class 0, which is no object."""
    scores, order = float64(found["scores"]).cpu().clamp(0, 1).sort(descending=True)
    scores, order = scores[:_DETECTION_SLOTS], order[:_DETECTION_SLOTS]
    labels, boxes = found["labels"].cpu().long()[order].clamp_min(0) + 1, float64(found["boxes"]).cpu()[order]
    p = scores.new_zeros(int(labels.max()) + 1 if len(labels) else 1).index_add(0, labels, scores) / _DETECTION_SLOTS
    p[0] = 1 - p.sum()
    mean_entropy = float(entropy(torch.stack([scores, 1 - scores], 1)).sum()) / _DETECTION_SLOTS
    return Prediction(p, mean_entropy, labels[scores >= _CONFIDENT], boxes[scores >= _CONFIDENT])


class Collector:
    """Gathers the predictions for some positions in the data, from whichever passes run over them."""

    def __init__(self, positions: Callable[[], Sequence[int]]) -> None:
        self._positions = positions
        self._found: dict[int, Prediction | None] = {}

    def add(self, batch: Batch, output: object) -> None:
        rows = [p - batch.start for p in self._positions() if 0 <= p - batch.start < batch.samples]
        found = read(output, batch.samples, rows) if rows else None
        self._found.update({batch.start + row: found[i] if found else None for i, row in enumerate(rows)})

    def clear(self) -> None:
        self._found.clear()

    @property
    def full(self) -> bool:
        return self._found.keys() >= set(self._positions())

    def result(self) -> list[Prediction] | None:
        found = [each for position in self._positions() if (each := self._found.get(position))]
        return found if len(found) == len(self._positions()) else None


def entropy(p: Tensor) -> Tensor:
    result: Tensor = torch.special.entr(p.clamp_min(0)).sum(-1)
    return result


def entropies(predictions: Sequence[Prediction]) -> Tensor:
    return torch.tensor([each.entropy for each in predictions], dtype=torch.float64, device="cpu")


def information(predictions: Sequence[Prediction]) -> tuple[float, Tensor]:
    """The mutual information between a position and its predicted class, and the same without each sample in turn.

    It is H(mean p) - mean H(p), as in Bridle, Heading and MacKay (1991): high for sure and varied answers.
    Confidence alone would not do, since a model that has collapsed onto one class is very sure of it.
    """
    p, own = pad_sequence([each.probabilities for each in predictions], batch_first=True), entropies(predictions)
    others = max(len(p) - 1, 1)
    return float(entropy(p.mean(0)) - own.mean()), entropy((p.sum(0) - p) / others) - (own.sum() - own) / others


def averaged(a: Prediction, b: Prediction) -> Prediction:
    """Of two views of a sample with a single position."""
    p = (a.probabilities + b.probabilities) / 2
    return Prediction(p, float(entropy(p)), p.argmax(0, keepdim=True))


def cover_few_classes(predictions: Sequence[Prediction]) -> bool:
    counts = torch.cat([each.classes for each in predictions]).bincount(minlength=1).double()
    classes = max(len(each.probabilities) for each in predictions)
    if not predictions[0].single:  # The background does not count.
        counts[0 if predictions[0].boxes is not None else counts.argmax()] = 0
        classes -= 1
    possible = min(classes, max(float(counts.sum()) / 2, 2))
    return not counts.any() or float(entropy(counts / counts.sum())) < _FEW_CLASSES * math.log(max(possible, 1))


def agreement(before: Sequence[Prediction], after: Sequence[Prediction]) -> tuple[float, float] | None:
    """The share of predictions that stayed, with its standard error. None if neither side finds anything.

    Where a sample has many positions, those that are background on both sides do not count: a model that
    has stopped finding objects still agrees on most pixels and queries.
    """
    background = -1
    if not before[0].single and before[0].boxes is None:
        background = int(torch.cat([each.classes for each in before]).mode().values)
    pairs = [_matches(a, b, background) for a, b in zip(before, after, strict=True)]
    same, total = torch.tensor(pairs, dtype=torch.float64, device="cpu").unbind(1)
    if not total.any():
        return None
    share = same.sum() / total.sum()
    return float(share), float((same - share * total).norm() / total.sum())


def _matches(a: Prediction, b: Prediction, background: int) -> tuple[int, int]:
    if math.isnan(a.entropy) or math.isnan(b.entropy):
        return 0, max(len(a.classes), 1)
    if a.boxes is not None and b.boxes is not None:
        alike = (_overlaps(a.boxes, b.boxes) >= _SAME_BOX) & (a.classes[:, None] == b.classes)
        return int(alike.any(1).sum() + alike.any(0).sum()), len(a.boxes) + len(b.boxes)
    size = max(len(a.classes), len(b.classes))
    old, new = (F.pad(each.classes, (0, size - len(each.classes)), value=background) for each in (a, b))
    counted = (old != background) | (new != background)
    return int((counted & (old == new)).sum()), int(counted.sum())


def _overlaps(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of boxes given as their least corner and then their greatest."""
    (a_low, a_high), (b_low, b_high) = a[:, None].chunk(2, -1), b[None].chunk(2, -1)
    common = (torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp_min(0).prod(-1)
    return common / ((a_high - a_low).prod(-1) + (b_high - b_low).prod(-1) - common).clamp_min(1e-30)
