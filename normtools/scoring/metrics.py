"""The measures of a model's main output against labels. Each reduces a batch to a few values for each sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from normtools.errors import DataError

IGNORED_LABELS = (-100, -1, 255)
OTHER_METRICS = "or choose another measure with --metric (metric= in Python)"
_NEIGHBOURS, _TEMPERATURE, _ROWS_AT_ONCE = 10, 0.07, 1024
Columns = tuple[Tensor, ...]  # Each has one row for each sample.


@dataclass(frozen=True)
class Metric:
    """A measure: the mean of each sample's score, or else a function of the `whole` data.

    Attributes:
        reduce: From a batch's outputs and labels to what is kept of them.
        each: From all that was kept to each sample's score.
        is_share: Its values run from 0 to 1.
        by_class: The last column that is kept holds each sample's class.
    """

    name: str
    reduce: Callable[[Tensor, Tensor], Columns]
    each: Callable[..., Tensor] = lambda scores, *_: scores
    whole: Callable[..., float] | None = None
    is_share: bool = True
    lower_is_better: bool = False
    by_class: bool = False


def unreduced(outputs: Tensor, labels: Tensor) -> Columns:
    return outputs, labels


def _top1(outputs: Tensor, labels: Tensor) -> Columns:
    if outputs.ndim != 2 or outputs.shape[1] < 2:
        raise _misfit("top-1 accuracy", outputs, labels)
    predicted, labels, _ = _classes(outputs, labels)
    return (predicted == labels)[:, 0].double(), predicted[:, 0], labels[:, 0]


def _mean_iou(outputs: Tensor, labels: Tensor) -> Columns:
    """Average over the classes in each sample. The share of right positions would hide the loss of small objects."""
    if outputs.ndim < 3:
        raise _misfit("mean IoU", outputs, labels)
    if outputs.ndim == labels.ndim == 3 and outputs.shape == labels.shape and labels.sum(-1).ne(1).any():
        outputs = outputs[:, None]  # One map without an axis of channels.
    if outputs.ndim > 3 and outputs.shape[1] == 1:
        outputs = torch.cat([torch.full_like(outputs, _threshold(outputs)), outputs], 1)
    if outputs.ndim > 3 or outputs.shape[1:2] != labels.shape[1:] == outputs.shape[2:]:  # The classes come first.
        labels = labels.movedim(1, -1) if labels.shape == outputs.shape else labels
        outputs = outputs.movedim(1, -1)
    found, size = [], outputs.shape[-1] + 1
    for guess, truth, counted in zip(*_classes(outputs, labels), strict=True):
        if not counted.any():
            continue
        guess, truth = guess[counted], truth[counted]
        guessed, true, both = (t.bincount(minlength=size) for t in (guess, truth, truth[guess == truth]))
        union = guessed + true - both
        found.append(float((both.double() / union)[union > 0].mean()))
    return (torch.tensor(found, dtype=torch.float64, device="cpu"),)


def _classes(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the predicted and true classes, and which count, as (N, positions). The scores have the classes last."""
    classes = scores.shape[-1]
    predicted = scores.argmax(-1).where(~scores.isnan().any(-1), classes)  # NaN predicts a class that there is not.
    if labels.numel() == scores.numel():  # One-hot or soft.
        shares = labels.float().reshape(scores.shape)
        if ((shares == 1).sum(-1) > 1).any():
            raise DataError(f"a sample has several labels at once; correct them, {OTHER_METRICS}")
        labels = shares.argmax(-1)
    elif scores.ndim > 3:
        labels = labels.squeeze(1) if labels.ndim == scores.ndim else labels
        if labels.ndim == predicted.ndim:  # A head may predict at a lower resolution.
            predicted = F.interpolate(predicted[:, None].double(), labels.shape[1:]).long()
    predicted, labels = predicted.reshape(len(labels), -1), labels.reshape(len(labels), -1)
    counted = (labels >= 0) & (labels < classes) & (labels == labels.long())
    ignored = torch.isin(labels, torch.tensor(IGNORED_LABELS, device="cpu")) & (scores.ndim > 2)
    if labels.shape != predicted.shape or not (counted | ignored).all():
        raise DataError(
            f"the labels are not class indices for the model's {classes} outputs; correct them, {OTHER_METRICS}"
        )
    return predicted, labels.long(), counted


def _dice(outputs: Tensor, labels: Tensor) -> Columns:
    """Average over the channels of each sample. Finding nothing where there is nothing scores 1."""
    outputs, labels = (t if t.ndim == max(outputs.ndim, labels.ndim, 4) else t[:, None] for t in (outputs, labels))
    if outputs.ndim > 3 and labels.shape[1] == 1 < outputs.shape[1]:  # Class indices, of which 0 is the background.
        classes = torch.arange(1, outputs.shape[1], device="cpu").view(-1, *[1] * (outputs.ndim - 2))
        outputs = (outputs.argmax(1, keepdim=True) == classes).float().where(~outputs[:, 1:].isnan(), math.nan)
        labels = (labels == classes).long().where(labels != 255, 255)
    if outputs.ndim != labels.ndim or outputs.shape[1] != labels.shape[1] or outputs.ndim < 3:
        raise _misfit("Dice", outputs, labels)
    counted = labels != 255 if (labels == 1).any() else torch.ones_like(labels, dtype=torch.bool)
    if not ((labels == 0) | (labels == 1) | (labels == 255)).all():
        raise DataError(f"the masks hold other values than 0 and 1; correct them, {OTHER_METRICS}")
    found = F.interpolate((outputs > _threshold(outputs)).float(), labels.shape[2:]).bool() & counted
    true = (labels > 0) & counted
    both, sizes = (found & true).flatten(2).sum(2), found.flatten(2).sum(2) + true.flatten(2).sum(2)
    dice = torch.where(sizes > 0, 2 * both.double() / sizes, 1).mean(1)
    return (dice.where(~outputs.isnan().flatten(1).any(1), 0),)


def _threshold(outputs: Tensor) -> float:
    """Return the output at which a pixel is as likely to be found as not, for probabilities or for logits."""
    return 0.5 if ((outputs >= 0) & (outputs <= 1)).all() else 0.0


def _squared_error(outputs: Tensor, labels: Tensor) -> Columns:
    if outputs.squeeze().shape != labels.squeeze().shape:
        raise _misfit("mean squared error", outputs, labels)
    errors = (outputs.double() - labels.double().reshape(outputs.shape)).square().reshape(len(labels), -1)
    known = ~labels.double().reshape(errors.shape).isnan()  # Missing targets are often saved as NaN.
    return (((errors.nan_to_num(math.inf, math.inf).where(known, 0)).sum(1) / known.sum(1))[known.any(1)],)


def _binary_columns(outputs: Tensor, labels: Tensor) -> Columns:
    if outputs.numel() != labels.numel() or not ((labels == 0) | (labels == 1)).all():
        raise _misfit("AUROC or mean average precision, which take a 0 or 1 for each output,", outputs, labels)
    return outputs.reshape(len(labels), -1).double().nan_to_num(-math.inf), labels.reshape(len(labels), -1).bool()


def _ranked(outputs: Tensor, labels: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the positives and negatives at each distinct score, from the highest, for each output that has both."""
    found = []
    for scores, truth in zip(outputs.T, labels.T, strict=True):
        if truth.any() and not truth.all():
            _, level, sizes = (-scores).unique(return_inverse=True, return_counts=True)
            positives = level.bincount(truth.double())
            found.append((positives, sizes - positives))
    return found


def _auroc(outputs: Tensor, labels: Tensor) -> float:
    """Return the chance that a positive sample outranks a negative one, averaged over the outputs."""
    areas = [((p.cumsum(0) - p / 2) * n).sum() / (p.sum() * n.sum()) for p, n in _ranked(outputs, labels)]
    return float(torch.stack(areas).mean()) if areas else math.nan


def _mean_average_precision(outputs: Tensor, labels: Tensor) -> float:
    areas = [(p * p.cumsum(0) / (p + n).cumsum(0)).sum() / p.sum() for p, n in _ranked(outputs, labels)]
    return float(torch.stack(areas).mean()) if areas else math.nan


def _features(outputs: Tensor, labels: Tensor) -> Columns:
    """Average maps and tokens over their positions."""
    if outputs.ndim < 2 or labels.numel() != len(labels) or (labels != labels.long()).any():
        raise _misfit("nearest-neighbour accuracy, which takes one class for each sample,", outputs, labels)
    pooled = outputs.flatten(2).mean(2) if outputs.ndim > 3 else outputs.mean(1) if outputs.ndim == 3 else outputs
    return F.normalize(pooled.float(), dim=1).nan_to_num(0), labels.flatten().long()


def _neighbours_agree(features: Tensor, labels: Tensor) -> Tensor:
    """Return whether the other samples that are most alike by cosine vote for each sample's class.

    Votes weigh exp(similarity / temperature), as in Wu et al. (2018), so a class of two samples can still win.
    """
    classes = labels.unique(return_inverse=True)[1]
    right = []
    for rows in torch.arange(len(labels), device="cpu").split(_ROWS_AT_ONCE):
        similarity = (features[rows] @ features.T).scatter(1, rows[:, None], -math.inf)
        closest, neighbours = similarity.topk(min(_NEIGHBOURS, len(labels)))
        votes = features.new_zeros(len(rows), int(classes.max()) + 1)
        votes.scatter_add_(1, classes[neighbours], (closest / _TEMPERATURE).exp())
        right.append((votes.argmax(1) == classes[rows]) & features[rows].any(1))
    return torch.cat(right).double()


def _misfit(metric: str, outputs: Tensor, labels: Tensor) -> DataError:
    return DataError(
        f"{metric} cannot score outputs of shape {tuple(outputs.shape)} against these labels of shape "
        f"{tuple(labels.shape)}; correct them, {OTHER_METRICS}"
    )


METRICS = {
    "top1": Metric("top-1 accuracy", _top1, by_class=True),
    "iou": Metric("mean IoU per sample", _mean_iou),
    "dice": Metric("mean Dice per sample", _dice),
    "mse": Metric("mean squared error", _squared_error, is_share=False, lower_is_better=True),
    "auroc": Metric("AUROC", _binary_columns, whole=_auroc),
    "map": Metric("mean average precision", _binary_columns, whole=_mean_average_precision),
    "knn": Metric("nearest-neighbour accuracy", _features, _neighbours_agree, by_class=True),
}
