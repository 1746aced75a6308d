"""Name the operations that move values about within a tensor, by the sizes of the axes that they move along.

A size does not tell which axis it is. But a move of channels is the same when a sample runs alone and unpadded,
and a move of samples or positions is not.
"""

import itertools
from collections.abc import Callable, Iterator
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normtools.layers.operators import LINEAR_OPERATORS, fills_its_storage, is_aten, operands, operator_name

Size = tuple[int, ...]
_RESHAPING = ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as", "unsafe_view")
_JOINING = ("cat", "concat", "concatenate", "stack")
_AXIS_ARGUMENT = {  # Its position, and its default. None stands for all axes.
    **dict.fromkeys(_JOINING, (1, 0)),
    **dict.fromkeys(("index_select", "gather", "index_copy", "index_add", "index_reduce", "flip"), (1, None)),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), (1, None)),
    **dict.fromkeys(("roll", "take_along_dim", "repeat_interleave", "select_scatter"), (2, None)),
    "slice_scatter": (2, 0),
    "sort": (1, -1),
    "topk": (2, -1),
}
_ALONG_ANY_AXIS = {
    *("take", "put", "masked_scatter", "msort", "rot90", "fliplr", "flipud", "as_strided", "grid_sample"),
    *("grid_sampler", "hstack", "vstack", "dstack", "column_stack", "pad_sequence"),
}
_INDEXING = ("getitem", "setitem", "index", "index_put")
LINEAR = "linear"  # Its sizes are those of weights, which matter only if the positions are as many.
PRODUCTS = ("matmul", "rmatmul", "mm", "bmm", "einsum", "tensordot")


class Move(NamedTuple):
    operator: str
    sizes: Size
    axis: int | None = None  # Counted from the end.


SPREAD = Move("spread", ())  # The positions may be new or shifted. A shorter sample shows whether they are its own.


class Moves(TorchFunctionMode):
    """Those of one forward. As a mode it collects them all in `seen`."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = {SPREAD}
        self._merged: set[Size] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.seen |= self.made_by(func, args, kwargs or {}, result, torch.is_tensor)
        return result

    def made_by(
        self, func: Any, args: Any, kwargs: Any, result: Any, from_batch: Callable[[Tensor], object]
    ) -> set[Move]:
        """To put one tensor that comes from the batch among constants is to pad it, which is no move."""
        name, given = operator_name(func).strip("_"), operands(args, kwargs)
        made = given[:1] if name == "setitem" else operands([result], {})
        if not (given and made) or any(t.is_nested for t in (*given, *made)):
            return set()
        old, new = tuple(given[0].shape), tuple(made[0].shape)
        if name in ("view", "reshape") and old == new and len(set(old[1:])) < len(old[1:]):
            return {Move(name, old)}  # It may be meant to swap two axes that are equally long.
        if name in _RESHAPING:
            return set(self._splits(old, new))
        if name in PRODUCTS:  # A matrix made for this length may put any position anywhere.
            matrices = {Move(name, tuple(t.shape)) for t in given if t.ndim == 2 and not isinstance(t, nn.Parameter)}
            return matrices | {Move(LINEAR, (n,)) for t in given if isinstance(t, nn.Parameter) for n in t.shape}
        if name in LINEAR_OPERATORS and len(given) > 1:
            return {Move(LINEAR, (n,)) for n in given[1].shape[:2]}
        if name in (*_JOINING, "copy") and sum(bool(from_batch(t)) for t in given) < 2:
            return {SPREAD}
        if name == "setitem" and not (isinstance(args[2], Tensor) and from_batch(args[2])):
            return set()
        shape = new if name in _JOINING else old
        if name in _INDEXING and len(args) > 1:
            axes = _indexed_axes(name, args, writes=name == "setitem" and bool(from_batch(given[0])))
        else:
            axes = _axes(func, name, args, kwargs, given, new)
        return {Move(name, (shape[axis],), axis % len(shape) - len(shape)) for axis in axes if shape}

    def _splits(self, old: Size, new: Size) -> Iterator[Move]:
        """Merging axes moves nothing, and neither does undoing that."""
        for before, after in _regrouped(old, new):
            if len(after) == 1:
                self._merged.add(before)
            elif len(before) == len(after):  # As in stacking frames. The outermost axis keeps its order.
                yield Move("reshape", before[1:] + after[1:])
            elif len(before) > 1 or after not in self._merged:
                yield Move("reshape", before + after)


def _axes(func: Any, name: str, args: Any, kwargs: dict[str, Any], given: list[Tensor], new: Size) -> list[int]:
    every = list(range(given[0].ndim))
    if name in _AXIS_ARGUMENT:
        position, default = _AXIS_ARGUMENT[name]
        named = [kwargs[key] for key in ("dim", "dims", "axis") if key in kwargs]
        values = named or args[position : None if name == "flip" else position + 1]
        axes = [a for value in values for a in (value if isinstance(value, (list, tuple)) else [value])]
        return [a for a in axes if type(a) is int] or (every if default is None else [default])
    if name in ("repeat", "tile"):
        return [axis for axis in every if given[0].shape[axis] not in (1, new[axis - len(every)])]
    if name == "copy":  # Into a part of another tensor.
        return [] if fills_its_storage(given[0]) else every
    foreign = str(getattr(func, "__module__", "")).startswith("torch._ops.") and not is_aten(func)
    return every if foreign or name in _ALONG_ANY_AXIS or name.startswith("fft_") else []


def _indexed_axes(name: str, args: Any, writes: bool) -> list[int]:
    """Reading a slice keeps the order. Writing to one puts the values beside others."""
    ndim, index = args[0].ndim, args[1]
    if name.startswith("index"):  # In a graph, None stands for a whole axis.
        index = tuple(slice(None) if part is None else part for part in index)
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
    spans = [part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1 for part in parts]
    spans = [ndim - sum(spans) + 1 if part is ... else span for part, span in zip(parts, spans, strict=True)]
    axes: list[int] = []
    for part, span, end in zip(parts, spans, itertools.accumulate(spans), strict=True):
        whole = part is ... or (isinstance(part, slice) and part == slice(None))
        if isinstance(part, (Tensor, list, range, np.ndarray)) or (writes and not whole):
            axes += range(end - span, min(end, ndim))
    return axes


def _regrouped(old: Size, new: Size) -> Iterator[tuple[Size, Size]]:
    """The shortest runs of axes that hold the same values before a reshape and after it, where they differ."""
    ends = [list(itertools.accumulate((n for n in shape if n > 1), mul, initial=1)) for shape in (old, new)]
    for low, high in itertools.pairwise(sorted({*ends[0]} & {*ends[1]})):
        before, after = (tuple(b // a for a, b in itertools.pairwise(each) if low < b <= high) for each in ends)
        if before != after:
            yield before, after
