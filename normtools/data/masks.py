"""Find what marks padding in a batch. Apply it where its convention is certain, and otherwise ask for `mask=`."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.data.padding import are_relative_lengths, is_blank
from normtools.data.signature import MASK_KEYS
from normtools.errors import DataError

_LENGTHS = re.compile(r"(\w*_)?(len|lens|length|lengths)|[ix]lens|(input|src|seq|audio)_(sizes|percentages)")
_OF_TARGETS = ("target", "label", "y_")
_TORCH_MASKS = ("key_padding_mask", "src_key_padding_mask")  # True for padding.
_ONLY_FOR_PADDING = (*MASK_KEYS, "padding_mask", "pad_mask")


class Offered(NamedTuple):
    """A tensor that the model's forward gets under this name, or would get by its position if it is `optional`."""

    name: str
    tensor: Tensor
    optional: bool = False


def given_masks(given: Mapping[str, object]) -> dict[str, Tensor]:
    """Return the masks as boolean tensors, or refuse one that cannot be true just for real positions."""
    masks = {
        name: mask if isinstance(mask, Tensor) else torch.tensor(mask, device="cpu")
        for name, mask in given.items()
        if mask is not None
    }
    for name, mask in masks.items():
        if not _could_be_mask(mask):
            raise DataError(
                f"{name} has shape {tuple(mask.shape)} and dtype {mask.dtype}; give a boolean (N, L) or "
                "(N, H, W) mask that is true for real positions, or mask=False for none"
            )
    return {name: mask.bool() for name, mask in masks.items()}


def names_padding(name: str, tensor: Tensor) -> bool:
    """Return whether the name alone shows a mark of padding. A mask over an image may be a label instead."""
    is_mask = name.endswith(_ONLY_FOR_PADDING) or (name.endswith("mask") and tensor.ndim == 2)
    return is_mask or names_lengths(name)


def names_lengths(name: str) -> bool:
    return bool(_LENGTHS.fullmatch(name))


def with_offered(masks: dict[str, Tensor], offered: Iterable[Offered], x: Tensor | None) -> dict[str, Tensor]:
    """Return the masks, with that of the input `x` if there was none. Raise if anything else marks padding."""
    marks = [each for each in offered if x is not None and each.tensor is not x and _marks_padding(each, x)]
    for mark in marks:
        if not masks and x is not None and (real := _certain(mark, x)) is not None:
            masks = {mark.name: real}
    for name, tensor, _ in marks:
        if not any(agrees(tensor, mask) for mask in masks.values()):
            raise DataError(
                f"the batch's {name} may mark padding, but it is not certain how; give mask=lambda batch: ..., a "
                "boolean (N, L) tensor that is true for real positions, or mask=False (--no-mask) if padding may count"
            )
    return masks


def _marks_padding(offered: Offered, x: Tensor) -> bool:
    name, tensor, optional = offered
    if name.startswith(_OF_TARGETS) or tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return False
    if name.endswith(("mask", "masks")):
        one_hot = optional and tensor.ndim == 2 and bool((tensor.sum(1) == 1).all())
        return _could_be_mask(tensor) and bool(tensor.any()) and not (tensor.all() or one_hot)
    if not names_lengths(name) or tensor.ndim != 1 or tensor.dtype == torch.bool:
        return False
    if _certain(offered, x) is not None:
        return True
    # In an optional place there may be labels instead. Lengths reach the end of an axis.
    reaches_end = tensor.max() == 1 if tensor.is_floating_point() else int(tensor.max()) in x.shape[1:]
    return bool(tensor.min() != tensor.max() and (not optional or (tensor.min() > 0 and reaches_end)))


def _certain(offered: Offered, x: Tensor) -> Tensor | None:
    """Return the real positions, if the name fixes the convention or the input is blank beyond the lengths."""
    name, tensor, _ = offered
    if name in (*MASK_KEYS, *_TORCH_MASKS):
        return tensor.bool() if name in MASK_KEYS else ~tensor.bool()
    relative = are_relative_lengths(tensor)
    if tensor.ndim != 1 or len(tensor) != len(x) or (tensor.is_floating_point() and not relative):
        return None
    axes = [axis for axis in range(1, x.ndim) if relative or x.shape[axis] >= tensor.max()]
    axes = [axis for axis in axes if not relative and x.shape[axis] == tensor.max()] or axes
    masks = {axis: _up_to(tensor, x.shape[axis]) for axis in axes}
    blank = [mask for axis, mask in masks.items() if mask.any() and not mask.all() and is_blank(x, (axis,), mask)]
    return blank[0] if len(blank) == 1 else None


def _up_to(lengths: Tensor, size: int) -> Tensor:
    ends = (lengths * size).round() if are_relative_lengths(lengths) else lengths
    return torch.arange(size, device=lengths.device) < ends[:, None]


def agrees(mark: Tensor, mask: Tensor) -> bool:
    """Return whether lengths, or a mask in either convention, say the same as the mask."""
    mark = mark.to(mask.device)
    if mark.ndim < 2:
        return mark.ndim == 1 and mask.ndim == 2 and _up_to(mark, mask.shape[1]).equal(mask)
    return any(mark.bool().flatten().equal(each.flatten()) for each in (mask, ~mask))


def _could_be_mask(t: Tensor) -> bool:
    dense = t.layout == torch.strided and not t.is_nested
    return dense and t.ndim > 1 and (t.dtype == torch.bool or bool(((t == 0) | (t == 1)).all()))
