"""Find the convolution or linear layer that feeds a norm and nothing else, and rescale its outputs."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from normtools.formats.keys import STATISTICS
from normtools.layers.catalog import own_tensor
from normtools.layers.devices import float64
from normtools.layers.flow import Call, Flow, trace
from normtools.layers.state import Transaction, sandbox
from normtools.layers.walk import Norm, paths
from normtools.surgery.replace import add_bias

_LINEAR_OPS = {"linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}
LINEAR_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


class Wiring(NamedTuple):
    """How one norm is used. It has a `feeder`, or else the `reason` why not."""

    shapes: list[tuple[int, ...]]
    feeder: nn.Module | None = None
    reason: str = ""
    read_elsewhere: bool = False


def wiring(model: nn.Module, norms: Sequence[Norm], run: Callable[[], object]) -> dict[Norm, Wiring]:
    """Decided from the operations of one real pass, never from the order of attributes."""
    with sandbox(model):
        layers = [m for m in paths(model) if isinstance(m, LINEAR_LAYERS) and m._parameters.get("weight") is not None]
        for layer in layers:
            if layer.bias is None:
                add_bias(layer)  # The trace then shows whether its forward would use one.
        flow = trace(model, run, [norm.module for norm in norms])
        holders: Counter[object] = Counter(
            p for module in model.modules() for p in module._parameters.values() if p is not None
        )
        tied = {layer for layer in layers if holders[layer.weight] > 1 or holders[layer.bias] > 1}
        return {norm: _wire(flow, norm, set(layers), tied) for norm in norms}


def _wire(flow: Flow, norm: Norm, layers: set[Any], tied: set[Any]) -> Wiring:
    calls = flow.calls.get(norm.module, [])
    inside = set(norm.module.modules())
    held = [
        flow.known(t) for name in (*STATISTICS, "weight", "bias") if (t := own_tensor(norm.module, name)) is not None
    ]
    found = Wiring([call.layout.shape for call in calls])
    if any(user.module not in inside for value in held if value for user in value.users):
        return found._replace(reason="other code reads its tensors", read_elsewhere=True)
    reason = _objection(flow, norm, calls, layers, tied) if calls else "not reached by the example in eval mode"
    return found._replace(reason=reason) if reason else found._replace(feeder=calls[0].input.module)


def _objection(flow: Flow, norm: Norm, calls: list[Call], layers: set[Any], tied: set[Any]) -> str | None:
    sources = {call.input for call in calls}
    layer: Any = calls[0].input.module
    if any(source.op not in _LINEAR_OPS for source in sources):
        return "its input does not come straight from a convolution or linear layer"
    if any(source.module is not layer for source in sources):
        return "several layers feed it"
    weight, bias = (flow.known(t) for t in (layer.weight, layer.bias)) if layer in layers else (None, None)
    if weight is None or bias is None or any(source.inputs[1:] != [weight, bias] for source in sources):
        return "the layer before it computes its weights, as under standardisation, a parametrisation or a pruning mask"
    if layer in tied or not sources >= {*weight.users, *bias.users}:
        return "the layer before it, or its weight, is also used without this norm"
    if any(source.kept or any(user.module is not norm.module for user in source.users) for source in sources):
        return "the output of the layer before it is also used elsewhere"
    if not all(_same_channels(call, layer) for call in calls):
        return "it normalises another axis than the features of the layer before it"
    return None


def _same_channels(call: Call, layer: nn.Module) -> bool:
    """The norm may see a view. Then its axis 1 must still be the layer's feature axis."""
    made, seen = call.input.layout, call.layout
    axis = -1 if isinstance(layer, nn.Linear) else -len(getattr(layer, "kernel_size", ())) - 1
    return made.shape[axis] == seen.shape[1] and (seen.shape[1] == 1 or made.strides[axis] == seen.strides[1])


def scaled_weight(layer: Any, scale: Tensor) -> Tensor:
    """The weight, in float64, with each output channel multiplied by its scale."""
    weight = float64(layer.weight)
    scale = scale.to(weight)
    if getattr(layer, "transposed", False):  # Laid out as (inputs, outputs in each group, ...).
        scale = scale.view(layer.groups, -1).repeat_interleave(len(weight) // layer.groups, 0)
    return weight * scale.view(*scale.shape, *[1] * (weight.ndim - scale.ndim))


def absorb(changes: Transaction, layer: Any, scale: Tensor, shift: Tensor) -> None:
    """Make the layer's outputs `scale * output + shift`, channel by channel."""
    if layer.bias is None:
        add_bias(layer)
    bias = float64(layer.bias)
    changes.write(layer.weight, scaled_weight(layer, scale))
    changes.write(layer.bias, bias * scale.to(bias) + shift.to(bias))
