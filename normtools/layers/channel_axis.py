"""Find out how a hand-written BatchNorm uses its statistics. Call these inside a sandbox."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normtools.layers.operators import BatchNormCall, batch_norm_call, operator_name, storage_of
from normtools.layers.state import isolated
from normtools.layers.trees import map_tensors, tensors
from normtools.layers.walk import Norm

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_SELECTING = ("__getitem__", "index_select", "masked_select")


class Use(NamedTuple):
    """How a layer's forward gives its statistics to the batch_norm operator, if at all.

    Attributes:
        direct: It gives them, or a slice of them.
        selected: It gives a copy of these entries, picked by a mask or an index, along with its own input.
    """

    direct: bool = False
    selected: Sequence[int] | None = None


def use_of_statistics(norm: Norm, x: Tensor, arguments: Arguments) -> Use:
    calls: list[BatchNormCall] = []
    copies: dict[object, tuple[int, list[int]]] = {}  # By storage: of which statistic, and which entries.

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if call := batch_norm_call(func, args, kwargs or {}):
                calls.append(call)
            elif operator_name(func) in _SELECTING and args:
                for which, tensor in enumerate(statistics):
                    if args[0] is tensor:
                        numbers = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
                        copies[storage_of(result)] = (
                            which,
                            func(numbers, *args[1:], **(kwargs or {})).flatten().tolist(),
                        )
            return result

    args, kwargs = map_tensors(torch.clone, arguments)
    with isolated(norm.module):
        statistics = norm.statistics
        with Recorder():
            norm.module.forward(*args, **kwargs)
    if any(storage_of(call.mean) is storage_of(statistics[0]) for call in calls):
        return Use(direct=True)
    if len(calls) != 1 or calls[0].training or calls[0].input.shape != x.shape:
        return Use()
    picks = [copies.get(storage_of(t), (-1, [])) for t in (calls[0].mean, calls[0].var)]
    entries = picks[0][1]
    if picks != [(0, entries), (1, entries)] or not torch.allclose(calls[0].input.to(x), x, 0, 0, equal_nan=True):
        return Use()
    run = range(entries[0], entries[0] + len(entries))
    return Use(selected=run if entries == list(run) else tuple(entries))


def channel_axis(norm: Norm, x: Tensor, arguments: Arguments) -> int | None:
    """The axis of x that the statistics describe. None if it is something else, such as an inner activation.

    On the right axis, and only there, shifting and scaling the input and the statistics together leaves
    the output as it was.
    """
    if norm.entry.reduces is not None:
        return 1
    mean, var = norm.statistics
    saved = mean.clone(), var.clone()
    generator = torch.Generator().manual_seed(0)
    noise = 8 * torch.randn(x.shape, generator=generator, device="cpu").to(x)
    shift = 8 * torch.randn(mean.numel(), generator=generator, device="cpu").to(x)

    def output(value: Tensor, centre: Tensor, variance: float) -> Tensor:
        mean.copy_(centre.view(mean.shape))
        var.fill_(variance)
        args, kwargs = map_tensors(lambda t: (value if t is x else t).clone(), arguments)
        with isolated(norm.module):
            return next(t for t in tensors(norm.module.forward(*args, **kwargs)) if t.is_floating_point()).float()

    try:
        expected = output(noise, torch.zeros_like(shift), 64)
        for axis in [*range(1, x.ndim), 0]:
            if x.shape[axis] == mean.numel():
                moved = (2 * noise.movedim(axis, -1) + shift).movedim(-1, axis).contiguous()
                if (output(moved, shift, 256) - expected).norm() <= 0.03 * expected.norm():
                    return axis
        return None
    finally:
        mean.copy_(saved[0])
        var.copy_(saved[1])
