"""Recognise the operators that pool, resample or reorder positions."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normtools.engine.masking.moves import Move, Size
from normtools.engine.masking.padding import Padding
from normtools.layers.operators import REDUCTIONS, storage_of

_RESAMPLING = ("conv", "max_pool", "avg_pool", "lp_pool", "interpolate", "upsample", "pixel_")
ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_POOLING = {  # If a result of these has no axis of a known length, the positions are gone.
    *REDUCTIONS,
    *(f"adaptive_{kind}_pool{n}d" for kind in ("avg", "max") for n in (1, 2, 3)),
    *("topk", "select", "unbind", "matmul", "bmm", "einsum", *ATTENTION),
}
_INDEXING, _SCATTERING = ("__getitem__", "__setitem__"), ("scatter", "index_copy")
_KEEP_AXES = (slice, type(None), type(...))  # Other indices pick positions out.


def after_operator(
    padding: Padding, name: str, arguments: tuple[Any, ...], given: list[Tensor], result: Tensor
) -> Padding:
    """What one operation does to the positions. Most do nothing."""
    old, new, samples, lengths = tuple(given[0].shape), tuple(result.shape), padding.samples, padding.lengths
    index = () if name not in _INDEXING else arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
    if name in ("view", "reshape", "flatten") and len(old) > max(len(new), 1) and new[:1] == (old[0] * old[1],):
        return replace(padding, time_first=None if old[0] == old[1] == samples > 1 else old[0] != samples == old[1])
    if name == "cat" and padding.pooled and old[:1] == (samples,) and new[:1] == (samples * len(given),):
        return replace(padding, time_first=True)
    if old == new and (order := _row_order(name, arguments, index, new, padding)) is not None:
        return padding.rearranged(lambda mask: mask[order.to(mask.device)])
    if padding.pooled:
        return padding
    if padding.fixed and name in ("stack", "cat") and old[:1] != new[:1] == (samples,) == (len(given),):
        return padding.rearranged(lambda mask: mask, guessed=True)  # Sample by sample, in any order.
    if name in _POOLING or (any(not isinstance(part, _KEEP_AXES) for part in index) and old != new):
        had = any(not lengths.isdisjoint(_besides_samples(tuple(t.shape), samples)) for t in given)
        return replace(padding, pooled=True) if had and lengths.isdisjoint(_besides_samples(new, samples)) else padding
    strided = [part for part in index if isinstance(part, slice) and part.step not in (None, 1)]
    if (strided or name.startswith(_RESAMPLING)) and len(old) == len(new):
        pairs = list(zip(old, new, strict=True))[1 if strided else 2 :]
        changed = [(before,) for before, after in pairs if before != after]
        if len(strided) == len(changed) == 1 and changed[0] in padding.masks and strided[0].stop is None:
            return padding.with_mask(padding.masks[changed[0]][:, strided[0]], False)
        return replace(padding, resampled=padding.resampled | {after for before, after in pairs if before in lengths})
    if name == "pad" and old != new:
        return padding.widened(arguments[1], old, new)
    if any(_transposes(size, given[0], result) for size in padding.masks if len(size) > 1):
        return replace(padding, moves=padding.moves | {Move("transpose", ())})
    if name == "flip" and old:
        axes = [a for value in arguments[1:] for a in (value if isinstance(value, (list, tuple)) else [value])]
        flipped = {old[axis] for axis in axes}
        # A longer axis may hold a signal that is yet to be cut into the mask's frames.
        unclear = any(n > max(lengths) if padding.fixed else old.count(n) > 1 for n in flipped)
        return padding.rearranged(lambda m: m.flip([a for a, n in enumerate(m.shape) if n in flipped]), unclear)
    return padding


def _row_order(
    name: str, arguments: tuple[Any, ...], index: tuple[Any, ...], shape: Size, padding: Padding
) -> Tensor | None:
    """If the operation reorders the samples, as a sort by length and its undoing do, where each row comes from."""
    picks: list[tuple[int, Any]] = [
        (axis, part) for axis, part in enumerate(index) if isinstance(part, (Tensor, list, np.ndarray))
    ]
    if name.rstrip("_") in ("index_select", "gather", *_SCATTERING):
        axes = (a % len(shape) for a in arguments if type(a) is int and shape)
        picks = list(zip(axes, (t for t in arguments[1:] if isinstance(t, Tensor)), strict=False))[:1]
    samples = padding.samples
    if len(picks) != 1 or any(part is None or part is ... for part in index[: picks[0][0]]):
        return None
    axis, rows = picks[0][0], torch.as_tensor(picks[0][1])
    # Axis 1 holds the samples only if time comes first.
    if axis > 1 or shape[axis] != samples or (axis and shape[0] not in padding.lengths) or rows.dtype != torch.long:
        return None
    if not index and rows.ndim > 1 and rows.numel() and not (axis and shape[0] == samples):
        rows = rows.movedim(axis, 0).flatten(1)[:, 0]
    if rows.shape != (samples,):
        return None
    return rows.argsort() if name == "__setitem__" or name.rstrip("_") in _SCATTERING else rows


def _transposes(size: Size, old: Tensor, new: Tensor) -> bool:
    """Whether a view swaps two axes of a mask that are equally long. With other lengths, the size shows it."""
    if storage_of(old) is None or storage_of(old) is not storage_of(new):
        return False
    for length in {length for length in size if length > 1 and size.count(length) > 1}:
        before, after = ([t.stride(axis) for axis in range(1, t.ndim) if t.shape[axis] == length] for t in (old, new))
        if before != after and len(before) == size.count(length) and sorted(before) == sorted(after):
            return True
    return False


def _besides_samples(shape: tuple[int, ...], samples: int) -> tuple[int, ...]:
    return shape[1:] if shape[:1] == (samples,) else shape
