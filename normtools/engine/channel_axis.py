"""Find out how a hand-written BatchNorm uses its statistics. Call these inside a sandbox."""

from typing import Any

import torch
from torch import Tensor

from normtools.engine.selections import Selections
from normtools.formats.keys import STATISTICS
from normtools.layers.operators import batch_norm_call, operator_name, storage_of
from normtools.layers.walk import Norm
from normtools.running.sandbox import isolated
from normtools.running.trees import map_tensors, tensors
from normtools.running.undo import FunctionMode

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def reaches_operator(norm: Norm, arguments: Arguments) -> bool:
    """Return whether the layer's forward gives its statistics, or some of them, to the batch_norm operator."""
    used = []

    class Recorder(FunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if call := batch_norm_call(func, args, kwargs or {}):
                used.append(storage_of(call.mean) is storage_of(mean) or selections.source(call.mean) is mean)
            selections.follow(func, operator_name(func), args, kwargs or {}, result)
            return result

    args, kwargs = map_tensors(torch.clone, arguments)
    with isolated(norm.module):
        mean = norm.statistics[0]
        selections = Selections([mean])
        with Recorder():
            norm.module.forward(*args, **kwargs)
    return any(used)


def channel_axis(norm: Norm, x: Tensor, arguments: Arguments) -> int | None:
    """Return the axis of x that the statistics describe, or None if they describe an inner activation, say.

    On the right axis, and only there, shifting and scaling the input and the statistics together leaves
    the output as it was.
    """
    # Registered names are put to the test: they may be in the wrong order, or name a deviation.
    if norm.channel_axis is not None and norm.entry.statistics == STATISTICS:
        return norm.channel_axis % x.ndim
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
