"""Find the convolutions and linear layers that work for one norm alone, and so can take over its scale and shift."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from normtools.formats.classes import PER_POSITION_KINDS
from normtools.formats.keys import STATISTICS
from normtools.layers.catalog import own_tensor
from normtools.layers.operators import LINEAR_OPERATORS, packed_parts
from normtools.layers.walk import Norm, paths
from normtools.running.flow import Call, Flow, Value, same_axis, trace
from normtools.running.modes import train_but_for_statistics
from normtools.running.sandbox import sandbox
from normtools.surgery.consumers import consumers
from normtools.surgery.linear_layers import LINEAR_LAYERS, feature_axis, input_parameters, is_plain, tied_modules
from normtools.surgery.replace import add_bias

_BRANCH = "it is one branch of a sum, as in RepVGG, which timm's reparameterize_model merges if it runs first"


class Wiring(NamedTuple):
    """How one norm is used.

    Attributes:
        shapes: The shape of its input in each call.
        producers: The layers whose outputs, side by side, are its input. A layer or RMS norm has none.
        consumers: The layers that take its output.
        reason: Why it has no producers or, for a norm as transformers have them, no consumers.
        read_elsewhere: Other code reads the norm's tensors, so it cannot be replaced.
    """

    shapes: list[tuple[int, ...]]
    producers: tuple[nn.Module, ...] = ()
    consumers: tuple[nn.Module, ...] = ()
    reason: str = ""
    read_elsewhere: bool = False


def wiring(
    model: nn.Module, norms: Sequence[Norm], run: Callable[[], object], resized: Callable[[], object] | None = None
) -> dict[Norm, Wiring]:
    """Return how each norm is used, from the operations of a real pass in eval and in train mode.

    `resized` runs an input of another size, for which the model may pad or resample behind a norm.
    """
    with sandbox(model):
        layers, tied = _linear_layers(model), tied_modules(model)
        watched = [*layers, *filter(is_plain, model.modules()), *(norm.module for norm in norms)]
        in_eval = _Pass(trace(model, run, watched), layers, tied)
        wires = {norm: in_eval.wire(norm) for norm in norms}
        if resized and any(wire.consumers and not wire.producers for wire in wires.values()):
            with suppress(Exception):  # The model takes one size only.
                other = _Pass(trace(model, resized, watched), layers, tied)
                wires = {n: w if w.producers else other.confirm(n, w, "at another size") for n, w in wires.items()}
        with suppress(Exception):  # A detector wants targets in training, for one.
            train_but_for_statistics(model)
            in_training = _Pass(trace(model, run, watched), layers, tied)
            return {norm: in_training.confirm(norm, wire, "in training") for norm, wire in wires.items()}
        return wires


def _linear_layers(model: nn.Module) -> set[Any]:
    """Return the convolutions and linear layers that hold a weight of their own. Call inside a sandbox."""
    layers = {m for m in paths(model) if isinstance(m, LINEAR_LAYERS) and m._parameters.get("weight") is not None}
    layers = {layer for layer in layers if not packed_parts(layer.weight)}
    for layer in layers:
        if layer.bias is None:
            add_bias(layer)  # The trace then shows whether its forward would use one.
    return layers


class _Pass:
    """Reads the wiring from the trace of one forward pass."""

    def __init__(self, flow: Flow, layers: set[Any], tied: set[Any]) -> None:
        self._flow, self._layers, self._tied = flow, layers, tied

    def wire(self, norm: Norm) -> Wiring:
        calls, inside = self._flow.calls.get(norm.module, []), set(norm.module.modules())
        found = Wiring([call.layout.shape for call in calls])
        held = (t for name in (*STATISTICS, "weight", "bias") if (t := own_tensor(norm.module, name)) is not None)
        if any(user.module not in inside for t in held for user in self._users(t)):
            return found._replace(reason="other code reads its tensors", read_elsewhere=True)
        if not calls:
            return found._replace(reason="not reached by the example in eval mode")
        after = consumers(self._flow, norm, self._tied)
        found = found._replace(reason=after) if isinstance(after, str) else found._replace(consumers=after)
        if norm.entry.kind in PER_POSITION_KINDS:
            return found
        sources = [_parts(call.input) for call in calls]
        if reason := self._objection(norm, calls, sources):
            reason = f"{reason}: {_BRANCH}" if _is_identity_branch(calls[0]) else reason
            return found if norm.channel_axis == -1 else found._replace(reason=reason)
        return found._replace(producers=tuple(part.module for part in sources[0] if part.module))

    def confirm(self, norm: Norm, wire: Wiring, when: str) -> Wiring:
        """Return the wiring of another pass, without the layers that this pass uses in a different way."""
        own = self.wire(norm)
        reason = f"{when}, {own.reason or 'other layers are used' if own.shapes else 'it is left out'}"

        def agrees(layers: tuple[Any, ...], here: tuple[Any, ...]) -> bool:
            used = any(self._users(input_parameters(layer)[0]) for layer in layers)
            return not layers or layers == here or not (own.shapes or own.read_elsewhere or used)

        if not agrees(wire.producers, own.producers):
            wire = wire._replace(producers=(), reason=reason)
        if not agrees(wire.consumers, own.consumers):
            wire = wire._replace(consumers=(), reason=wire.reason or reason)
        return wire

    def _users(self, tensor: Any) -> list[Value]:
        return value.users if (value := self._flow.known(tensor)) else []

    def _objection(self, norm: Norm, calls: list[Call], sources: list[list[Value]]) -> str | None:
        if any(part.op not in LINEAR_OPERATORS for parts in sources for part in parts):
            return "its input does not come straight from a convolution or linear layer"
        layers: list[Any] = [part.module for part in sources[0]]
        if any([part.module for part in parts] != layers for parts in sources) or len(set(layers)) < len(layers):
            return "several layers feed it"
        for layer, outputs in zip(layers, zip(*sources, strict=True), strict=True):
            if not self._uses_own_weights(layer, outputs):
                return (
                    "the layer before it computes its weights, "
                    "as under standardisation, quantisation, a parametrisation or a pruning mask"
                )
            if not self._used_only_for(layer, outputs):
                return "the layer before it, or its weight, is also used without this norm"
        if not all(_goes_only_to(call.input, lambda user: user.module is norm.module) for call in calls):
            return "the output of the layer before it is also used elsewhere"
        if not all(_fills_the_channels(norm, *pair) for pair in zip(calls, sources, strict=True)):
            return "it normalises another axis than the features of the layer before it"
        return None

    def _uses_own_weights(self, layer: Any, results: Sequence[Value]) -> bool:
        own = [self._flow.known(t) for t in (layer.weight, layer.bias)] if layer in self._layers else None
        return all(result.op in LINEAR_OPERATORS and result.inputs[1:] == own for result in results)

    def _used_only_for(self, layer: Any, results: Sequence[Value]) -> bool:
        return layer not in self._tied and set(results) >= {*self._users(layer.weight), *self._users(layer.bias)}


def _is_concatenation(value: Value) -> bool:
    return value.op in ("cat", "concat", "concatenate")


def _parts(value: Value) -> list[Value]:
    return [part for source in value.inputs for part in _parts(source)] if _is_concatenation(value) else [value]


def _goes_only_to(value: Value, allowed: Callable[[Value], bool]) -> bool:
    sources = value.inputs if _is_concatenation(value) else []
    own = not value.kept and all(map(allowed, value.users))
    return own and all(_goes_only_to(source, lambda user: user is value) for source in sources)


def _is_identity_branch(call: Call) -> bool:
    """Return True if the norm's input also goes to a convolution, and its output into a sum."""
    summed = call.output is not None and any(user.op in ("add", "add_") for user in call.output.users)
    return summed and any("conv" in (user.op or "") for user in call.input.users)


def _fills_the_channels(norm: Norm, call: Call, parts: list[Value]) -> bool:
    """Return True if the channel axis of the norm's input, which may be a view, is its producers' feature axis."""
    axes = {feature_axis(part.module) for part in parts}
    axis, made = axes.pop(), call.input.layout
    if axes or len(made.shape) < -axis or sum(part.layout.shape[axis] for part in parts) != made.shape[axis]:
        return False
    return same_axis(made, axis, call.layout, norm.channel_axis or 1)
