"""Carry a padding mask to layers whose input has been strided, pooled or flattened."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from normtools.errors import DataError

_pooling = nn.modules.pooling
_WINDOWED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, _pooling._MaxPoolNd, _pooling._AvgPoolNd)
_current: ContextVar["Masks | None"] = ContextVar("masks", default=None)  # Each greenlet has its own.


@contextmanager
def carrying_masks(model: nn.Module) -> Iterator[None]:
    def carry(module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if (masks := _current.get()) and args and isinstance(output, Tensor):
            masks.carry(module, args[0].shape[2:], output.shape[2:])

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, _WINDOWED):
                stack.enter_context(module.register_forward_hook(carry))
        yield


class Masks:
    """One batch's masks, by the spatial size that each has been carried to."""

    def __init__(self, given: dict[str, Tensor], device: torch.device) -> None:
        self._given = {name: mask.to(device) for name, mask in given.items()}
        self._by_size = {tuple(mask.shape[1:]): mask for mask in self._given.values()}

    def __enter__(self) -> "Masks":
        self._token = _current.set(self if self._given else None)
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)

    def carry(self, module: Any, before: Sequence[int], after: Sequence[int]) -> None:
        """Follow a convolution or pooling, so that each sample keeps the length it would have had alone."""
        mask = self._by_size.get(tuple(before))
        if mask is None or tuple(after) in self._by_size or len(before) != len(after):
            return
        for axis, size in enumerate(after):
            stride, kernel, padding, dilation = (
                value if isinstance(value, (int, str)) else value[axis % len(value)]
                for value in (module.stride, module.kernel_size, module.padding, getattr(module, "dilation", 1))
            )
            overhang = int(dilation) * (int(kernel) - 1) - 2 * (padding if isinstance(padding, int) else 0)
            if (before[axis] - overhang - 1) // int(stride) + 1 != size:  # It pads by itself, or rounds up.
                overhang = 0
            mask = _sample(mask, axis + 1, size, int(stride), overhang)
        self._by_size[tuple(after)] = mask

    def match(self, x: Tensor, layer: str) -> Tensor | None:
        """A mask for x, whose channels are on axis 1. None if all of x is real."""
        if not self._given:
            return None
        size, known = tuple(x.shape[2:]), list(self._by_size.values())
        samples = len(known[0])
        if len(x) == samples and x[0, 0].numel() == 1:  # Pooled: one value for each sample.
            return known[0].flatten(1).any(1).view(samples, *size)
        if len(x) == samples and size in self._by_size:
            return self._by_size[size]
        if x.ndim == 2 and len(x) % samples == 0:
            if flat := [mask for mask in known if mask.numel() == len(x)]:
                return flat[0].flatten()
            size = (len(x) // samples,)
        for mask in reversed(known) if len(x) == samples or x.ndim == 2 else ():
            if (resized := _resize(mask, size)) is not None:
                self._by_size[size] = resized
                return resized.flatten() if x.ndim == 2 else resized
        name, mask = next(iter(self._given.items()))
        raise DataError(
            f"{name} of shape {tuple(mask.shape)} cannot be matched to the input {tuple(x.shape)} of layer {layer}; "
            "correct the mask, leave the layer out with layers=, or pass mask=False"
        )


def _resize(mask: Tensor, size: tuple[int, ...]) -> Tensor | None:
    """For strides that no module shows, such as slicing or F.max_pool1d, and for whole-number upsampling."""
    if mask.ndim - 1 != len(size):
        return None
    for axis, new in enumerate(size, 1):
        old = mask.shape[axis]
        strides = [
            s for s in (round(old / new), old // new, -(-old // new)) if s > 1 and new in (old // s, -(-old // s))
        ]
        if new % old == 0:
            mask = mask.repeat_interleave(new // old, axis)
        elif strides:
            mask = _sample(mask, axis, new, strides[0], 0)
        else:
            return None
    return mask


def _sample(mask: Tensor, axis: int, size: int, stride: int, overhang: int) -> Tensor:
    """An output is real if both ends of its window are, not counting the layer's own padding."""
    starts = torch.arange(size, device=mask.device) * stride
    first, last = (mask.index_select(axis, (starts + o).clamp(0, mask.shape[axis] - 1)) for o in (0, overhang))
    return first & last if overhang > 0 else last
