"""The layers that multiply their input by a weight and add a bias, and where each keeps those."""

import inspect
from collections import Counter
from typing import Any

from torch import Tensor, nn

from normtools.layers.catalog import has_own_forward
from normtools.layers.operators import packed_parts

LINEAR_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_PLAIN_FORWARDS = {cls.forward for cls in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)}


def is_conv1d(layer: object) -> bool:
    """Return True for transformers' Conv1D, a linear layer that stores its weight transposed."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def input_parameters(layer: nn.Module) -> tuple[Any, Any]:
    """Return the weight and bias that a layer applies to its input. One that it computes or lacks is None."""
    prefix = "in_proj_" if isinstance(layer, nn.MultiheadAttention) else ""
    return layer._parameters.get(f"{prefix}weight"), layer._parameters.get(f"{prefix}bias")


def is_plain(layer: nn.Module) -> bool:
    """Return True if the layer is known to apply its `input_parameters`, as they are, to its input."""
    if inspect.getattr_static(type(layer), "forward") not in _PLAIN_FORWARDS and not is_conv1d(layer):
        return False
    weight = input_parameters(layer)[0]
    return weight is not None and not packed_parts(weight) and not has_own_forward(layer)


def feature_axis(layer: object) -> int:
    """Return the axis of the layer's input and output that holds the features, counted from the end."""
    return -len(getattr(layer, "kernel_size", ())) - 1


def outputs_first(layer: object, weight: Tensor) -> Tensor:
    """Return a view of a plain layer's weight as (outputs, inputs in each group, ...), or turn such a view back."""
    return weight.T if is_conv1d(layer) else weight


def over_inputs(layer: object, weight: Tensor, values: Tensor) -> Tensor:
    """Return a value for each input channel, laid out to broadcast against a weight that has its outputs first."""
    groups = getattr(layer, "groups", 1)
    features = values.to(weight).repeat_interleave(weight.shape[1] * groups // len(values))  # A flattened map.
    rows = features.view(groups, -1)
    rows = rows.repeat_interleave(len(weight) // groups, 0) if groups > 1 else rows
    return rows.view(*rows.shape, *[1] * (weight.ndim - 2))


def tied_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules that have a parameter which another module holds too."""
    holders = Counter(p for module in model.modules() for p in module._parameters.values() if p is not None)
    return {m for m in model.modules() if any(holders[p] > 1 for p in m._parameters.values() if p is not None)}
