"""Make a paused pass hold less. On a CPU, first touching memory can cost more than computing with it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from normtools.layers.catalog import own_tensor
from normtools.layers.flow import Call, Flow, Value
from normtools.layers.walk import Norm

_CHEAP = 160  # Multiplications per output, up to which running a convolution twice beats storing it.
_WORTH_IT = 2**18


@dataclass(frozen=True)
class Thrift:
    """A plan for one model, by station.

    Attributes:
        early: Pause before this convolution instead, which then runs once to be measured and once for real.
        release: Modules whose input is of no further use by then, and is held only by the call stack.
        overwrite: The layer is the only user of its input, so it can normalise it in place.
        shares_input: The model leaves its input alone, so it needs no copy.
    """

    early: dict[int, nn.Module] = field(default_factory=dict)
    release: dict[int, list[nn.Module]] = field(default_factory=dict)
    overwrite: frozenset[int] = frozenset()
    shares_input: bool = False


def plan(flow: Flow, stops: dict[int, Call], shares_input: bool) -> tuple[Thrift, dict[int, int]]:
    """The plan, and the bytes that a pass then holds at each stop. Each stop must be a layer's only call."""
    once = {module: calls[0] for module, calls in flow.calls.items() if len(calls) == 1}
    holders = {call.input: module for module, call in reversed(once.items())}

    def spent(call: Call) -> list[Value]:
        return [
            value
            for value, size in call.live.items()
            if size >= _WORTH_IT
            and value in holders
            and not value.kept
            and value.users
            and all(user.clock < call.clock for user in value.users)
        ]

    def held(call: Call) -> int:
        return sum(call.live.values()) - sum(call.live[value] for value in spent(call))

    feeders = {}
    for index, call in stops.items():
        conv = call.input.module
        cheap = isinstance(conv, nn.Conv2d) and conv in once and conv.weight[0].numel() <= _CHEAP
        if (
            conv is not None
            and cheap
            and once[conv].output is call.input
            and once[conv].output_shape == call.layout.shape
            and call.layout == call.input.layout
        ):
            feeders[index] = conv
    least = max(
        (min(held(call), held(once[feeders[i]]) if i in feeders else held(call)) for i, call in stops.items()),
        default=0,
    )
    early = {i: conv for i, conv in feeders.items() if held(stops[i]) > max(1.1 * least, _WORTH_IT)}
    pauses = {i: once[early[i]] if i in early else call for i, call in stops.items()}
    release = {i: [holders[value] for value in spent(call)] for i, call in pauses.items()}
    overwrite = frozenset(
        i
        for i, call in stops.items()
        if call.live.get(call.input, 0) >= _WORTH_IT
        and not call.input.kept
        and call.layout == call.input.layout
        and [user.op for user in call.input.users] == ["batch_norm"]
    )
    return Thrift(early, release, overwrite, shares_input), {i: held(call) for i, call in pauses.items()}


def discard(tensor: Tensor) -> None:
    """Drop a tensor's values but not its shape. Should they be used after all, the NaN shows it."""
    if tensor.is_floating_point():
        tensor.data = tensor.new_full((), float("nan")).expand(tensor.shape)


def normalise_in_place(norm: Norm, x: Tensor) -> Tensor:
    """What the layer's forward does in eval mode, without a second tensor of that size."""
    layer, spare = norm.module, (x.new_empty(0), x.new_empty(0))
    weight, bias = (own_tensor(layer, name) for name in ("weight", "bias"))
    torch.native_batch_norm(x, weight, bias, *norm.statistics, False, 0.0, norm.eps or 0.0, out=(x, *spare))
    y = x.detach()
    discard(x)
    for child in norm.fused_children.values():
        y = child(y)
    return y
