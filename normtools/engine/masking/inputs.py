"""Which of a batch's inputs each mask describes."""

import itertools
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.data.signature import LABEL_KEYS, MASK_KEYS
from normtools.layers.operators import storage_of
from normtools.layers.trees import map_tensors, named_tensors


class Described(NamedTuple):
    """An input that may have positions.

    Attributes:
        names: Of the masks that describe it.
        doubtful: It has their shape, but another input agrees with them better, so it may have lengths of its own.
        perhaps: None describes it, but one of its axes is as long as one.
    """

    tensor: Tensor
    names: frozenset[str]
    doubtful: bool
    perhaps: bool


class _Agreement(IntEnum):
    """Of an input's values with a mask."""

    NONE = 0
    CONSTANT = 1  # Wherever the mask has padding.
    SAME_EDGE = 2  # And in most samples no sooner.


def described_inputs(masks: dict[str, Tensor], payload: object) -> list[Described]:
    """Shapes and keys decide, unless the padding that the values show says otherwise."""
    inputs = [(key, t) for key, t in named_tensors(payload) if t.ndim and not t.is_nested and storage_of(t) is not None]
    inputs = [(key, t) for key, t in inputs if not any(is_mask(t, mask) for mask in masks.values())]
    found = {name: _described(name, mask, inputs) for name, mask in masks.items()}
    described = []
    for i, (_, t) in enumerate(inputs):
        own = {name: each[i] for name, each in found.items() if i in each}
        names = frozenset(name for name in own if own[name] == max(own.values()))
        doubtful = len({masks[name].shape for name in names}) < len(names) and own[min(names)] < _Agreement.SAME_EDGE
        for name in names:
            best = max(found[name].values())
            others = (other for other in inputs if other[0] not in MASK_KEYS)  # The user's own mask overrules those.
            unsettled = best < _Agreement.SAME_EDGE and any(_is_rival(*other, masks[name]) for other in others)
            pairwise = len(position_axes(t, masks[name])) > 1  # As an adjacency matrix, which is padded otherwise.
            doubtful |= (own[name] < best and not pairwise) or unsettled
        perhaps = not names and any(_has_length(t, mask) for mask in masks.values())
        described.append(Described(t, names, doubtful, perhaps))
    return described


def sample_axis(t: Tensor, samples: int) -> int | None:
    """Axis 1 if time comes first."""
    dense = t.layout == torch.strided and not t.is_nested
    shared = dense and t.ndim == 2 and len(t) == 1 < samples  # As position ids.
    return t.shape.index(samples) if dense and not shared and samples in t.shape[:2] else None


def position_axes(t: Tensor, mask: Tensor) -> list[tuple[int, ...]]:
    """Each choice of axes that have the mask's lengths."""
    first = sample_axis(t, len(mask))
    choices = itertools.combinations((axis for axis in range(t.ndim) if axis != first), mask.ndim - 1)
    return [] if first is None else [axes for axes in choices if tuple(t.shape[a] for a in axes) == mask.shape[1:]]


def seems_time_first(t: Tensor, mask: Tensor) -> bool:
    """By where its padding is, if its shape fits either way."""
    square = t.shape[:2] == mask.shape == (len(mask), len(mask))
    return square and _agreement(t.transpose(0, 1), mask) > _agreement(t, mask)


def is_mask(tensor: Tensor, mask: Tensor) -> bool:
    """Or the lengths that it gives."""
    if tensor.is_nested or tensor.shape not in (mask.shape, mask.shape[:1]):
        return False
    return tensor.equal((mask if tensor.ndim > 1 else mask.flatten(1).sum(1)).to(tensor))


def select(batch: Batch, rows: list[int], cut: Callable[[Tensor], Tensor] = lambda t: t) -> Batch:
    """Some samples of a batch with masks, wherever its tensors and lists hold them. Each tensor is `cut` first."""
    samples = len(next(iter(batch.masks.values())))

    def of_tensor(t: Tensor) -> Tensor:
        axis, t = sample_axis(t, samples), cut(t)
        return t if axis is None else t.index_select(axis, torch.tensor(rows, device=t.device))

    payload, masks = map_tensors(of_tensor, (batch.payload, batch.masks))
    payload = _entries(payload, samples, rows)
    return replace(batch, payload=payload, samples=len(rows), masks=masks, labels=None, lengths=None)


def _entries(tree: object, samples: int, rows: list[int]) -> object:
    """Of each list that has a number or a name for each sample. Mappings are changed, so they must be copies."""
    if isinstance(tree, MutableMapping):
        for key, value in list(tree.items()):
            tree[key] = _entries(value, samples, rows)
    elif isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(_entries(item, samples, rows) for item in tree)
    elif isinstance(tree, (list, tuple)) and type(tree) in (list, tuple):
        listed = len(tree) == samples and all(isinstance(item, (int, float, str)) for item in tree)
        return type(tree)([tree[row] for row in rows] if listed else [_entries(item, samples, rows) for item in tree])
    return tree


def _described(name: str, mask: Tensor, inputs: list[tuple[str, Tensor]]) -> dict[int, _Agreement]:
    """The inputs that have the mask's shape, give or take a channel axis, or else its length on one axis."""
    default, shapes = name in MASK_KEYS, {i: t.shape for i, (_, t) in enumerate(inputs) if t.ndim > 1}
    named = [i for i in shapes if not default or _of_decoder(inputs[i][0]) == _of_decoder(name)]
    fitting = {i for i, shape in shapes.items() if mask.shape in (shape, shape[:-1], shape[:1] + shape[2:])}
    possible = fitting | {i for i in shapes if _has_length(inputs[i][1], mask)}
    agreement = {i: _agreement(inputs[i][1], mask) for i in possible if len(shapes) > 1}
    expected = (fitting.intersection(named) if default else None) or possible.intersection(named)
    evident = {i for i in agreement if agreement[i] == _Agreement.SAME_EDGE and not _of_decoder(inputs[i][0])}
    chosen = (expected | evident) or set(named[:1]) or fitting
    return {i: agreement.get(i, _Agreement.NONE) for i in chosen}


def _has_length(t: Tensor, mask: Tensor) -> bool:
    return mask.ndim == 2 and (t.shape[1:].count(mask.shape[1]) == 1 or t.shape[:2] == mask.shape[::-1])


def _agreement(t: Tensor, mask: Tensor) -> _Agreement:
    best, first, mask = _Agreement.NONE, sample_axis(t, len(mask)), mask.to(t.device)
    edge = torch.zeros_like(mask)  # The real positions next to padding.
    for axis in range(1, mask.ndim):
        changes, end = mask.diff(dim=axis), torch.zeros_like(mask.narrow(axis, 0, 1))
        edge |= mask & (torch.cat([changes, end], axis) | torch.cat([end, changes], axis))
    if first is None or not edge.any() or (~mask).flatten(1).sum(1).max() < 2:
        return best
    for axes in position_axes(t, mask):
        rows = t.movedim((first, *axes), tuple(range(mask.ndim))).reshape(*mask.shape, -1)
        # Each sample has its own, if it was normalised after padding.
        at = (~mask).flatten(1).int().argmax(1)
        filler = rows.flatten(1, -2)[torch.arange(len(mask), device=at.device), at]
        filler = filler.view(len(mask), *[1] * (mask.ndim - 1), -1)
        blank = ((rows == filler) | (rows.isnan() & filler.isnan())).all(-1)
        if (blank | mask).all() and not blank.all():
            # Sparse data may end in a blank here and there.
            same = 2 * (edge & ~blank).flatten(1).any(1).sum() > edge.flatten(1).any(1).sum()
            best = max(best, _Agreement.SAME_EDGE if same else _Agreement.CONSTANT)
    return best


def _is_rival(key: str, tensor: Tensor, mask: Tensor) -> bool:
    """Whether this is another padding mask of the same shape, as for the second text of a pair."""
    if tensor.shape != mask.shape or is_mask(tensor, ~mask):
        return False
    binary = (tensor.eq(0) | tensor.eq(1)).all() and (tensor[:, 0].all() or tensor[:, -1].all())
    if "mask" not in key and (key or not binary):  # In a tuple it has no name.
        return False
    steps = tensor.bool().int().diff()
    return "attention_mask" in key or bool((steps <= 0).all() or (steps >= 0).all())


def _of_decoder(key: str) -> bool:
    """By the names of transformers, which makes a decoder's input from the labels."""
    return key.startswith("decoder_") or key in LABEL_KEYS
