"""Choose the metric for a model's outputs and the user's labels, where they admit only one reading."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from normtools.errors import ArgumentError, DataError, brief
from normtools.scoring.metrics import METRICS, Metric, unreduced

MetricOption = str | Callable[[Tensor, Tensor], Any] | None
_MOSTLY = 0.8
_LABEL_PARAMETERS = ("y_true", "labels", "target", "targets")  # scikit-learn takes the labels first.


def require_metric(metric: object, validate: object) -> None:
    if not (metric is None or callable(metric) or metric in list(METRICS)):
        raise ArgumentError(f"metric is {metric!r}; choose from {', '.join(METRICS)}, or give a function")
    if metric is not None and validate is None:
        raise ArgumentError("metric scores labelled data; give that as --validate (validate= in Python)")


def choose_metric(given: MetricOption, outputs: Tensor, labels: Tensor, are_logits: bool) -> Metric:
    """Return the user's metric, or the only one that suits these samples' labels and a batch's outputs."""
    if callable(given):
        return _from_function(given, outputs, labels)
    names = [given] if given else _readings(outputs.shape[1:], labels, are_logits)
    if len(names) == 1:
        return METRICS[names[0]]
    which = " or ".join(names) or "a name, or module:function"
    raise DataError(
        f"outputs of shape {tuple(outputs.shape[1:])} and labels of shape {tuple(labels.shape[1:])} for each sample "
        f"have {'several readings' if names else 'no usual metric'}; give --metric {which} (metric= in Python)"
    )


def _readings(shape: torch.Size, labels: Tensor, are_logits: bool) -> list[str]:
    """Return the names of the metrics that such outputs and labels may be meant for."""
    values = labels.double()
    whole = bool((values == values.round()).all())
    binary = bool(((values == 0) | (values == 1)).all())
    if labels[0].numel() == 1 and shape.numel() == 1:
        return ["auroc" if binary else "mse"]
    if labels[0].numel() == 1:
        in_range = len(shape) == 1 and values.min() >= 0 and values.max() < shape[0]
        fit_the_head = in_range and (are_logits or 2 * len(values.unique()) > shape[0])
        return ["top1" if fit_the_head else "knn"] if whole else []
    if len(shape) == 1:
        if labels[0].numel() != shape[0]:
            return []
        shares = bool((values >= 0).all() and ((values.flatten(1).sum(1) - 1).abs() < 1e-3).all())
        return ["top1" if shares else "map"] if binary else ["top1", "mse"] if shares else ["mse"]
    return _dense_readings(shape, values, whole, binary)


def _dense_readings(shape: torch.Size, values: Tensor, whole: bool, binary: bool) -> list[str]:
    """Do the same for outputs with many positions, whose labels are masks, indices or floats."""
    alike = values[0].numel() == shape.numel()
    same_channels = values.ndim - 1 == len(shape) > 2 and values.shape[1] == shape[0]
    marks = torch.isin(values, values.new_tensor([0, 1, 255]))
    if not (alike or same_channels or shape[0] == 1):
        return ["iou"] if whole else []
    if binary and shape[0] > 1 and any((values.sum(axis) == 1).all() for axis in (1, -1)):
        return ["iou"]
    if marks.all():
        return ["dice"]
    # Masks that were resized smoothly are no longer 0 or 1 at their edges.
    return ["dice", "mse"] if marks.double().mean() > _MOSTLY and values.max() <= 1 else ["mse"] if alike else []


def _from_function(function: Callable[[Tensor, Tensor], Any], outputs: Tensor, labels: Tensor) -> Metric:
    name = getattr(function, "__name__", type(function).__name__)

    labels_first = _first_parameter(function) in _LABEL_PARAMETERS

    def whole(outputs: Tensor, labels: Tensor) -> float:
        if labels.numel() == outputs.numel():  # Otherwise (N, 1) and (N,) would be broadcast to (N, N).
            labels = labels.reshape(outputs.shape).to(outputs.dtype)
        outputs, labels = (
            outputs.clone(),
            labels.clone() if labels.is_floating_point() else labels.to(torch.long, copy=True),
        )
        value = function(labels, outputs) if labels_first else function(outputs, labels)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ArgumentError(f"the metric {name} gave no single number ({brief(error)}); return one") from None

    try:
        whole(outputs[:1].expand(len(labels), *outputs.shape[1:]), labels)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise ArgumentError(
            f"the metric {name} fails on outputs of shape {tuple(outputs.shape[1:])} and labels of shape "
            f"{tuple(labels.shape[1:])} for each sample ({brief(error)}); wrap it in a function that takes those"
        ) from error
    higher = getattr(function, "higher_is_better", None)  # As torchmetrics has it.
    if higher is None and (higher := _prefers_higher(whole, outputs, labels)) is None:
        raise ArgumentError(
            f"nothing shows whether the metric {name}, a function of (outputs, labels), is better when it is higher; "
            f"set {name}.higher_is_better to True or False"
        )
    return Metric(name, unreduced, whole=whole, is_share=False, lower_is_better=not higher)


def _first_parameter(function: Callable[..., Any]) -> str | None:
    try:
        return next(iter(inspect.signature(function).parameters), None)
    except ValueError:  # It is built in.
        return None


def _prefers_higher(metric: Callable[[Tensor, Tensor], float], outputs: Tensor, labels: Tensor) -> bool | None:
    """Observe whether perfect outputs score higher against their own labels than against those of other samples."""
    with suppress(RuntimeError, ValueError, IndexError):
        if labels[0].numel() == outputs[0].numel():
            perfect = labels.reshape(-1, *outputs.shape[1:]).to(outputs.dtype)
        else:
            indices = labels.reshape(-1, *outputs.shape[2:]).long().clamp(0, outputs.shape[1] - 1)
            perfect = F.one_hot(indices, outputs.shape[1]).movedim(-1, 1).to(outputs.dtype)
        others = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0), device="cpu")
        right, wrong = metric(perfect, labels), metric(perfect, labels[others])
        return True if right > wrong else False if right < wrong else None
    return None
