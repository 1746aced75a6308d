"""Move a scale and shift for each channel into the weights of a convolution or linear layer."""

from typing import Any

from torch import Tensor

from normtools.layers.catalog import own_tensor
from normtools.layers.walk import Norm
from normtools.running.devices import float64
from normtools.running.transaction import Transaction
from normtools.surgery.linear_layers import input_parameters, outputs_first, over_inputs
from normtools.surgery.replace import add_bias


def scale_and_shift(norm: Norm, statistics: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Return the values with which the layer computes `scale * x + shift`, from these statistics or its own.

    scale = γ / √(variance + eps),  and  shift = β − mean · scale  (Ioffe and Szegedy, 2015, algorithm 2).
    """
    mean, var = (float64(t).flatten() for t in statistics or norm.statistics)
    weight, bias = (own_tensor(norm.module, name) for name in ("weight", "bias"))
    scale = (var + (norm.eps or 0)).rsqrt() * (1 if weight is None else float64(weight).flatten())
    return scale, (0 if bias is None else float64(bias).flatten()) - mean * scale


def scaled_weight(layer: Any, scale: Tensor) -> Tensor:
    """Return the weight, in float64, with each output channel multiplied by its scale."""
    weight = float64(layer.weight)
    scale = scale.to(weight)
    if getattr(layer, "transposed", False):  # Laid out as (inputs, outputs in each group, ...).
        scale = scale.view(layer.groups, -1).repeat_interleave(len(weight) // layer.groups, 0)
    return weight * scale.view(*scale.shape, *[1] * (weight.ndim - scale.ndim))


def absorb_after(changes: Transaction, layer: Any, scale: Tensor, shift: Tensor) -> None:
    """Make the layer give `scale * output + shift`."""
    if layer.bias is None:
        add_bias(layer)
    bias = float64(layer.bias)
    changes.write(layer.weight, scaled_weight(layer, scale))
    changes.write(layer.bias, bias * scale.to(bias) + shift.to(bias))


def absorb_before(changes: Transaction, layer: Any, scale: Tensor, shift: Tensor) -> None:
    """Make the layer act as if on `scale * input + shift`: W(s x + t) + b = (W s) x + (W t + b)."""
    if input_parameters(layer)[1] is None and shift.any():
        add_bias(layer)
    held, bias = input_parameters(layer)
    weight = outputs_first(layer, float64(held))
    if bias is not None:
        changes.write(bias, float64(bias) + (weight * over_inputs(layer, weight, shift)).flatten(1).sum(1))
    changes.write(held, outputs_first(layer, weight * over_inputs(layer, weight, scale)))
