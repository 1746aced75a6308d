"""Find the linear layers that take a norm's output, and so can take over a scale and shift that it applies last."""

import math
from collections.abc import Collection
from typing import Any

from torch import nn

from normtools.layers.operators import LINEAR_OPERATORS
from normtools.layers.walk import Norm
from normtools.running.flow import Call, Flow, Value, same_axis
from normtools.surgery.linear_layers import feature_axis, input_parameters, is_plain

_ATTENTION = "multi_head_attention_forward"
_PRODUCTS = {*LINEAR_OPERATORS, "addmm", _ATTENTION}


def consumers(flow: Flow, norm: Norm, tied: Collection[nn.Module]) -> tuple[nn.Module, ...] | str:
    """Return the layers that take the output of a norm that the pass has called, or why they cannot absorb it."""
    calls = flow.calls[norm.module]
    if norm.fused_children or norm.module._forward_hooks:
        return "an activation or a hook acts on its output"
    outputs = {call.output: call for call in calls if call.output and not call.output.kept}
    if len(outputs) < len(calls):
        return "the model returns or stores its output"
    results: dict[Any, list[Value]] = {}
    for user in (user for output in outputs for user in output.users):
        if user.op in ("add", "add_"):
            return "its output also goes into a sum, as in a post-norm network"
        if user.op == "dropout":
            return "dropout follows it, so the fold would not hold in training"
        if user.op not in _PRODUCTS:
            return f"its output goes to {(user.op or '').strip('_')}, which is no linear layer"
        results.setdefault(user.module, []).append(user)
    for layer, values in results.items():
        if layer in tied:
            return "the layer after it has tied weights, which would change for their other use too"
        if reason := _objection(flow, norm, layer, values, outputs):
            return reason
    return tuple(results) or "nothing uses its output"


def _objection(flow: Flow, norm: Norm, layer: Any, results: list[Value], outputs: dict[Value, Call]) -> str | None:
    """Return why the layer, which made the `results` from the norm's `outputs`, cannot absorb the norm, or None."""
    if layer is None or not is_plain(layer) or layer._forward_pre_hooks:
        return "what takes its output is no plain linear layer, computes its weights or has a hook"
    if _pads(layer):
        return "the convolution after it pads its input"
    if isinstance(layer, nn.MultiheadAttention):
        alone = all(value in outputs for result in results for value in result.inputs[:3])
        if not alone or layer.in_proj_bias is None:
            return "the attention after it has no bias, or takes its queries, keys or values from elsewhere"
    own = [flow.known(tensor) for tensor in input_parameters(layer) if tensor is not None]
    calls = flow.calls.get(layer, [])
    only_use = all(value is not None and set(value.users) == set(results) for value in own)
    if not (only_use and calls and all(call.input in outputs for call in calls)):
        return "the layer after it, or its weight, is also used without this norm"
    if not all(_takes_channels(layer, call, outputs[call.input], norm.channel_axis or 1) for call in calls):
        return "the layer after it works along another axis"
    return None


def _takes_channels(layer: nn.Module, call: Call, norm_call: Call, axis: int) -> bool:
    """Return True if the layer's features are the norm's channels, or its channels and positions laid out flat."""
    made, seen = norm_call.output_layout, call.layout
    if made is None:
        return False
    if same_axis(made, axis, seen, feature_axis(layer)):
        return True
    positions = math.prod(made.shape[2:])
    flat = feature_axis(layer) == -1 and seen.shape[-1] == made.shape[1] * positions and seen.strides[-1] == 1
    return axis == 1 and flat and made.strides[1] == positions and math.prod(made.shape) == math.prod(seen.shape)


def _pads(layer: Any) -> bool:
    """Return True if the layer pads its input. No bias could then add the norm's shift to the inside alone."""
    padding = getattr(layer, "padding", "valid")
    return max(layer.kernel_size) > 1 if padding == "same" else padding != "valid" and any(padding)
