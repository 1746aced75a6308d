"""Reduce a model's outputs to a small record for each sample, and compare such records."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from normtools.running.devices import float64
from normtools.running.trees import tensors

_LOGITS_KEYS = ("logits", "pred_logits", "out")
MOST_LOGITS, _FEWEST_POSITIONS = 2**15, 16  # Of one sample.
_MOST_OTHER_VALUES = 256
_INFLATED = 1.5
LEAST_INFORMATION = 0.05  # Below it, outputs hardly depend on the sample.
_DETECTION_SLOTS = 100
_CONFIDENT = 0.5
_SAME_BOX = 0.5  # Intersection over union.
_FEW_CLASSES = 0.85  # The entropy of the predicted classes, as a share of the most that it could be.


class Prediction(NamedTuple):
    """What a model says about one sample, at one or more positions: queries, pixels or detections.

    Attributes:
        probabilities: Of each class, averaged over the positions. `entropy` is their mean entropy.
        classes: The likeliest class at each position. For a detector, those of its confident `boxes`.
        logits: (positions, classes), each row with a mean of 0.
        others: Some values from each of the model's other outputs.
        confident: How many boxes a detector is sure of.
    """

    probabilities: Tensor
    entropy: float
    classes: Tensor
    boxes: Tensor | None = None
    logits: Tensor | None = None
    others: tuple[Tensor, ...] = ()
    confident: int | None = None

    @property
    def single(self) -> bool:
        return self.boxes is None and len(self.classes) == 1


def named_logits(output: object) -> Tensor | None:
    return _named(output, _LOGITS_KEYS)


def _named(output: object, keys: Sequence[str]) -> Tensor | None:
    found = (output.get(key) if isinstance(output, Mapping) else getattr(output, key, None) for key in keys)
    return next((value for value in found if isinstance(value, Tensor)), None)


def main_tensor(output: object) -> Tensor | None:
    if (named := named_logits(output)) is not None:
        return named
    return next((t for t in tensors(output) if t.is_floating_point() and t.ndim and t.layout == torch.strided), None)


def class_scores(output: object, samples: int) -> Tensor | None:
    """Return the scores as (N, ..., K), from (N, K), (N, Q, K), (N, K, H, W) or (N, K, D, H, W)."""
    found = main_tensor(output)
    if found is None or not found.numel():
        return None
    found = found[None] if found.ndim == 1 and samples == 1 else found.movedim(1, -1) if found.ndim > 3 else found
    return found if found.ndim > 1 and len(found) == samples and found.shape[-1] > 1 else None


def is_detections(output: object) -> bool:
    """Return whether the output is a list of detections in torchvision's form."""

    def fits(found: Any) -> bool:
        parts = [found.get(key) for key in ("boxes", "scores", "labels")] if isinstance(found, Mapping) else [None]
        shapes = [tuple(part.shape) for part in parts if isinstance(part, Tensor)]
        return len(shapes) == 3 and shapes == [(*shapes[1], 4), shapes[1][:1], shapes[1]]

    return isinstance(output, (list, tuple)) and all(map(fits, output))


def has_boxes(output: object) -> bool:
    return is_detections(output) or _named(output, ["pred_boxes"]) is not None


def read(output: Any, samples: int) -> list[Prediction] | None:
    """Return a prediction for each sample of one output, or None if it has no shape that predictions come in."""
    if is_detections(output):
        return list(map(_from_detections, output)) if len(output) == samples else None
    scores = class_scores(output, samples)
    if scores is None:
        return None
    main = main_tensor(output)
    others = [t for t in tensors(output) if t is not main and t.is_floating_point() and t.shape[:1] == (samples,)]
    flat = [t.reshape(samples, -1) for t in others if t.layout == torch.strided and t.numel()]
    thinned = [float64(t[:, :: t.shape[1] // _MOST_OTHER_VALUES | 1]).cpu().clone() for t in flat]
    confident = _confident_queries(scores) if scores.ndim == 3 and has_boxes(output) else [None] * samples
    return [
        prediction._replace(others=tuple(t[i] for t in thinned), confident=confident[i])
        for i, prediction in enumerate(_from_scores(scores))
    ]


def _confident_queries(logits: Tensor) -> list[int]:
    """Count each sample's queries that are sure of an object, whether the head ends in a softmax or in sigmoids.

    Under a softmax the last class is no object. Under sigmoids, a query without an object has no positive logit.
    """
    sure = (logits.float().softmax(2) >= _CONFIDENT) & (logits > 0)
    return sure[..., :-1].sum((1, 2)).tolist()


def _from_scores(scores: Tensor) -> list[Prediction]:
    scores = scores.reshape(len(scores), -1, scores.shape[-1])  # (samples, positions, classes)
    most = max(MOST_LOGITS // scores.shape[2], _FEWEST_POSITIONS)
    if scores.shape[1] > most:  # At random, since a stride could keep meeting one column of an image.
        chosen = torch.randint(scores.shape[1], (most,), generator=torch.Generator().manual_seed(0), device="cpu")
        scores = scores[:, chosen.to(scores.device)]
    values = scores.detach().cpu().to(torch.float64, copy=True)
    after_softmax = ((values >= 0).all(2) & ((values.sum(2) - 1).abs() < 1e-2)).all(1)
    values[after_softmax] = values[after_softmax].log()
    p, centre = values.softmax(2), values.where(values.isfinite(), math.nan).nanmean(2, keepdim=True)
    centred = (values - centre).to(torch.float32 if values.shape[1] == 1 else torch.bfloat16)  # A search keeps many.
    fields = zip(p.mean(1), entropy(p).mean(1).tolist(), values.argmax(2), centred, strict=True)
    return [Prediction(mean, spread, classes, logits=logits) for mean, spread, classes, logits in fields]


def _from_detections(found: Mapping[str, Tensor]) -> Prediction:
    """Read detections as so many queries, each with its score on its label and the rest on class 0, no object."""
    scores, order = float64(found["scores"]).cpu().clamp(0, 1).sort(descending=True)
    scores, order = scores[:_DETECTION_SLOTS], order[:_DETECTION_SLOTS]
    labels, boxes = found["labels"].cpu().long()[order].clamp_min(0) + 1, float64(found["boxes"]).cpu()[order]
    p = scores.new_zeros(int(labels.max()) + 1 if len(labels) else 1).index_add(0, labels, scores) / _DETECTION_SLOTS
    p[0] = 1 - p.sum()
    mean_entropy = float(entropy(torch.stack([scores, 1 - scores], 1)).sum()) / _DETECTION_SLOTS
    sure = scores >= _CONFIDENT
    return Prediction(p, mean_entropy, labels[sure], boxes[sure], confident=int(sure.sum()))


def entropy(p: Tensor) -> Tensor:
    result: Tensor = torch.special.entr(p.clamp_min(0)).sum(-1)
    return result


def entropies(predictions: Sequence[Prediction]) -> Tensor:
    return torch.tensor([each.entropy for each in predictions], dtype=torch.float64, device="cpu")


def information(predictions: Sequence[Prediction]) -> tuple[float, Tensor]:
    """The mutual information between a position and its predicted class, and the same without each sample in turn.

    It is H(mean p) - mean H(p), as in Bridle, Heading and MacKay (1991): high for sure and varied answers.
    Confidence alone would not do, since a model that has collapsed onto one class is very sure of it.
    With many positions it is given as a share of H(mean p), or else more foreground would always score higher.
    """
    p, own = pad_sequence([each.probabilities for each in predictions], batch_first=True), entropies(predictions)
    others = max(len(p) - 1, 1)
    variety = entropy(torch.cat([p.mean(0, keepdim=True), (p.sum(0) - p) / others]))
    scores = variety - torch.cat([own.mean(0, keepdim=True), (own.sum() - own) / others])
    scores = scores if predictions[0].single else scores / variety.clamp_min(1e-9)
    return float(scores[0]), scores[1:]


def at_one_scale(sides: Sequence[list[Prediction]]) -> list[list[Prediction]]:
    """Return the predictions at a comparable temperature. The first side has the stored statistics.

    Variances that are too small inflate the logits, and make a broken model look surer than its repair. Where
    that shows, all sides are brought down to the scale of the last, unless that one has collapsed.
    """
    if any(each.logits is None for side in sides for each in side):
        return list(sides)
    scales = [_scale(side) for side in sides]
    if not math.inf > scales[0] > _INFLATED * scales[-1] > 0 or information(sides[-1])[0] < LEAST_INFORMATION:
        return list(sides)
    return [
        [_cooled(each, max(scale / scales[-1], 1)) for each in side] for side, scale in zip(sides, scales, strict=True)
    ]


def _scale(predictions: Sequence[Prediction]) -> float:
    logits = (each.logits.float() for each in predictions if each.logits is not None)
    squares = [float(each.nan_to_num(neginf=0).square().mean()) for each in logits]
    return math.sqrt(sum(squares) / len(squares))


def _cooled(prediction: Prediction, temperature: float) -> Prediction:
    if prediction.logits is None:
        return prediction
    p = (prediction.logits.double() / temperature).softmax(1)
    return prediction._replace(probabilities=p.mean(0), entropy=float(entropy(p).mean()))


def others_moved(before: Sequence[Prediction], after: Sequence[Prediction]) -> float:
    """The largest change of another output, as a share of how it varies between samples."""
    if len({tuple(map(len, each.others)) for each in (*before, *after)}) > 1:
        return 0.0  # Their sizes vary with the input's, as those of feature maps do.
    old, new = (map(torch.stack, zip(*(each.others for each in side), strict=True)) for side in (before, after))
    gaps = [
        ((a - b).norm() / (a - a.mean(0)).norm().clamp_min(1e-30)).nan_to_num(math.inf)
        for a, b in zip(old, new, strict=True)
    ]
    return float(max(gaps, default=0.0))


def cover_few_classes(predictions: Sequence[Prediction]) -> bool:
    """Return whether the predicted classes are clearly less varied than so many predictions could be."""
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
        from torchvision.ops import box_iou  # It takes a second to import.

        alike = (box_iou(a.boxes, b.boxes) >= _SAME_BOX) & (a.classes[:, None] == b.classes)
        return int(alike.any(1).sum() + alike.any(0).sum()), len(a.boxes) + len(b.boxes)
    size = max(len(a.classes), len(b.classes))
    old, new = (F.pad(each.classes, (0, size - len(each.classes)), value=background) for each in (a, b))
    counted = (old != background) | (new != background)
    return int((counted & (old == new)).sum()), int(counted.sum())
