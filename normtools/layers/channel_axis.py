"""Find which axis of its input a hand-written BatchNorm's statistics describe."""

from typing import Any

import torch
from torch import Tensor

from normtools.layers.trees import map_tensors, tensors
from normtools.layers.walk import Norm


def channel_axis(norm: Norm, x: Tensor, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> int | None:
    """Call inside a sandbox. None if the statistics describe something else, such as an inner activation.

    On the right axis, and only there, shifting and scaling the input and the statistics together leaves
    the output as it was. A subclass that transposes before calling its base is the usual reason to ask.
    """
    if norm.entry.reduces is not None:
        return 1
    mean, var = norm.statistics
    saved = mean.clone(), var.clone()
    generator = torch.Generator().manual_seed(0)
    noise = 8 * torch.randn(x.shape, generator=generator).to(x)
    shift = 8 * torch.randn(mean.numel(), generator=generator).to(x)

    def output(value: Tensor, centre: Tensor, variance: float) -> Tensor:
        mean.copy_(centre.view(mean.shape))
        var.fill_(variance)
        args, kwargs = map_tensors(lambda t: value.clone() if t is x else t, arguments)
        return tensors(norm.module.forward(*args, **kwargs))[0].float()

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
