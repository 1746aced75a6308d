"""Carry a padding mask to layers whose input has been strided, pooled or flattened."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.signature import MASK_KEYS
from normtools.errors import DataError
from normtools.layers.flow import Flow
from normtools.layers.operators import storage_of
from normtools.layers.trees import tensors

_pooling = nn.modules.pooling
_WINDOWED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, _pooling._MaxPoolNd, _pooling._AvgPoolNd)
_current: ContextVar["Masks | None"] = ContextVar("masks", default=None)  # Each greenlet has its own.


@contextmanager
def carrying_masks(model: nn.Module) -> Iterator[None]:
    def carry(module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        if (masks := _current.get()) and args and isinstance(output, Tensor):
            for mask in masks.reaching(args[0]):
                mask.carry(module, args[0].shape[2:], output.shape[2:])

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, _WINDOWED):
                stack.enter_context(module.register_forward_hook(carry))
        yield


class Masks:
    """One forward's masks. If some input has none, as a picture beside a text, the data flow tells the two apart."""

    def __init__(self, given: dict[str, Tensor], payload: object, device: torch.device) -> None:
        given = {name: mask.to(device) for name, mask in given.items()}
        found = [t for t in tensors(payload) if t.ndim > 1 and storage_of(t) is not None] if given else []
        inputs = [t for t in found if not (t.is_nested or any(t.equal(mask.to(t)) for mask in given.values()))]
        self._masks = [_Mask(name, mask, inputs) for name, mask in given.items()]
        self._flow = Flow() if any(len(mask.inputs) < len(inputs) for mask in self._masks) else None
        self._origins = [self._flow.value(t) for t in inputs] if self._flow else []
        # The rest are vectors, such as a speaker's embedding.
        self._with_positions = {i for i, t in enumerate(inputs) if t.ndim > 2 or not t.is_floating_point()}

    @contextmanager
    def following(self) -> Iterator[None]:
        token = _current.set(self if self._masks else None)
        try:
            with self._flow or nullcontext():
                yield
        finally:
            _current.reset(token)

    def reaching(self, x: Tensor) -> list["_Mask"]:
        sources = self._sources(x)
        return [mask for mask in self._masks if not (mask.confined and sources and sources.isdisjoint(mask.inputs))]

    def match(self, x: Tensor, layer: str) -> tuple[Tensor | None, bool]:
        """A mask for x, whose channels are on axis 1, or None if all of x is real. And whether that is a guess."""
        if not (masks := self.reaching(x)):
            return None, False
        for mask in masks:
            if (found := mask.match(x)) is not None:
                others = self._sources(x) - mask.inputs
                mixed = bool(others & self._with_positions) or (bool(others) and others == self._sources(x))
                return found, mixed and found.numel() > len(mask.given)
        raise DataError(
            f"{masks[0].name} of shape {tuple(masks[0].given.shape)} cannot be matched to the input {tuple(x.shape)} "
            f"of layer {layer}; correct the mask, leave the layer out with layers=, or pass mask=False"
        )

    def _sources(self, x: Tensor) -> set[int]:
        """The inputs that x was computed from, as far as is known."""
        value = self._flow.known(x) if self._flow else None
        return {i for i, origin in enumerate(self._origins) if value and value.depends_on(origin)}


class _Mask:
    """One mask, at each spatial size that it has been carried to.

    Attributes:
        inputs: The positions of those that have its shape, give or take a channel axis. Failing that, the first.
        confined: It says nothing about other inputs. A user's own mask may be meant for any.
    """

    def __init__(self, name: str, given: Tensor, inputs: list[Tensor]) -> None:
        self.name, self.given = name, given
        self._by_size = {tuple(given.shape[1:]): given}
        shapes = [(t.shape, t.shape[:-1], t.shape[:1] + t.shape[2:]) for t in inputs]
        fitting = {i for i, forms in enumerate(shapes) if given.shape in forms}
        self.inputs, self.confined = fitting or {0}, bool(fitting) and name in MASK_KEYS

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

    def match(self, x: Tensor) -> Tensor | None:
        size, known, samples = tuple(x.shape[2:]), list(self._by_size.values()), len(self.given)
        if len(x) == samples and x[0, 0].numel() == 1:  # Pooled: one value for each sample.
            return self.given.flatten(1).any(1).view(samples, *size)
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
        return None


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
