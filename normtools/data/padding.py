"""Keep padding out of statistics: cut samples to their real length, or else resize the mask to a layer."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from normtools.data.batches import Batch, gather
from normtools.data.signature import LABEL_KEYS
from normtools.errors import DataError
from normtools.running.trees import map_tensors, named_tensors

_Span = tuple[int, int]  # Start and length.


def is_padded(batch: Batch) -> bool:
    """Return whether any of the batch's masks leaves out a position."""
    return not all(mask.all() for mask in batch.masks.values())


def has_samples_first(batch: Batch) -> bool:
    """Return whether shapes rule out that time is on axis 0. They do not if a batch is as large as it is long."""
    return all(mask.shape[1] != batch.samples for mask in batch.masks.values())


def are_relative_lengths(tensor: Tensor) -> bool:
    """Return True for one share of the padded length for each sample, as SpeechBrain has them."""
    return tensor.ndim == 1 and tensor.is_floating_point() and bool(((tensor > 0) & (tensor <= 1)).all())


def cut(batch: Batch) -> list[Batch] | None:
    """Return the samples without their padding, joined by length. Samples with no real position are left out.

    Returns None if the batch cannot be sliced, a mask has holes, or shapes do not show which inputs and axes it
    describes.
    """
    if not batch.sliceable:
        return None
    inputs = list(named_tensors(batch.payload))
    plans: list[tuple[dict[int, tuple[int, ...]], list[list[_Span]]]] = []  # For each mask, its inputs and spans.
    for name, mask in batch.masks.items():
        if not mask.all():
            axes, spans = _described(name, mask, inputs), _spans(mask)
            if axes is None or spans is None or any(axes.keys() & others.keys() for others, _ in plans):
                return None
            plans.append((axes, spans))
    batch = _with_whole_shares(batch)
    groups: dict[object, list[tuple[Batch, int]]] = {}
    for row in range(batch.samples):
        if any(length for _, spans in plans for _, length in spans[row]):
            sample = _cut_sample(batch, row, {i: (own, spans[row]) for axes, spans in plans for i, own in axes.items()})
            groups.setdefault(sample.layout, []).append((sample, 0))
    return [gather(rows) for rows in groups.values()]


def _with_whole_shares(batch: Batch) -> Batch:
    """Set relative lengths that match a mask to 1, since a cut sample is real to its end."""
    masks = [mask for mask in batch.masks.values() if mask.ndim == 2]

    def whole(t: Tensor) -> Tensor:
        gaps = (t.cpu() * mask.shape[1] - mask.sum(1).cpu() for mask in masks if are_relative_lengths(t))
        return torch.ones_like(t) if any(gap.abs().max() <= 1 for gap in gaps) else t

    return replace(batch, payload=map_tensors(whole, batch.payload))


def _cut_sample(batch: Batch, row: int, cuts: dict[int, tuple[tuple[int, ...], list[_Span]]]) -> Batch:
    """Cut one sample. `cuts` has the axes and spans for each described input, by its id."""

    def of_sample(tensor: Tensor) -> Tensor:
        part = tensor[row : row + 1]
        for axis, span in zip(*cuts.get(id(tensor), ((), [])), strict=True):
            part = part.narrow(axis, *span)
        return part

    payload = map_tensors(of_sample, batch.payload)
    return replace(batch, payload=payload, origins=batch.origins[row : row + 1], masks={}, labels=None)


def _spans(mask: Tensor) -> list[list[_Span]] | None:
    """Return each sample's real span on each axis, or None unless those spans hold just its real positions."""
    axes = range(1, mask.ndim)
    lines = [mask.movedim(axis, 1).reshape(len(mask), mask.shape[axis], -1).any(2).int() for axis in axes]
    if any((line.diff(prepend=torch.zeros_like(line[:, :1])).eq(1).sum(1) > 1).any() for line in lines):
        return None
    if not torch.stack([line.sum(1) for line in lines]).prod(0).equal(mask.flatten(1).sum(1)):
        return None
    spans = [zip(line.argmax(1).tolist(), line.sum(1).tolist(), strict=True) for line in lines]
    return [list(own) for own in zip(*spans, strict=True)]


def _described(name: str, mask: Tensor, inputs: list[tuple[str, Tensor]]) -> dict[int, tuple[int, ...]] | None:
    """Return the position axes of each input that the mask describes, by its id, or None if they are ambiguous.

    Those inputs have the mask's shape, give or take a channel axis. Failing any, they have its length on some axis.
    """
    if name != "mask":  # By the names of transformers, which makes a decoder's input from the labels.
        inputs = [(key, t) for key, t in inputs if _of_decoder(key) == _of_decoder(name)]
    found = [(t, axes) for _, t in inputs if (axes := _position_axes(t, mask))]
    copies = [(t, axes) for t, axes in found if t.shape == mask.shape and t.equal(mask.to(t))]
    others = [(t, axes) for t, axes in found if not any(t is copy for copy, _ in copies)]
    others = [(t, axes) for t, axes in others if t.ndim <= mask.ndim + 1] or others
    if not others or any(len(axes) > 1 for _, axes in others):
        return None
    if len(others) > 1 and not all(is_blank(t, axes[0], mask) for t, axes in others):
        return None  # One may be a second sequence, with lengths of its own.
    return {id(t): axes[0] for t, axes in (*copies, *others)}


def _of_decoder(key: str) -> bool:
    return key.startswith("decoder_") or key in LABEL_KEYS


def _position_axes(tensor: Tensor, mask: Tensor) -> list[tuple[int, ...]]:
    """Return each run of axes, behind the samples', that has the mask's lengths."""
    rank = mask.ndim - 1
    starts = (i for i in range(1, tensor.ndim) if tensor.shape[i : i + rank] == mask.shape[1:])
    return [tuple(range(start, start + rank)) for start in starts]


def is_blank(tensor: Tensor, axes: tuple[int, ...], mask: Tensor) -> bool:
    """Return whether the tensor holds one and the same filler wherever the mask has padding."""
    padding = tensor.movedim(axes, tuple(range(1, mask.ndim)))[~mask.to(tensor.device)].nan_to_num()
    return bool((padding == padding[:1]).all())


def resized(masks: dict[str, Tensor], x: Tensor, layer: str) -> Tensor | None:
    """Return a mask of the shape of x without its axis 1, or None if x has no positions that a mask could describe."""
    shape = x.shape[:1] + x.shape[2:]
    for mask in sorted(masks.values(), key=lambda mask: mask.numel() != math.prod(shape)):
        if mask.shape == shape or (mask.numel() == math.prod(shape) and len(shape) < mask.ndim):
            return mask.reshape(shape)
        if len(mask) == len(x) and mask.ndim == len(shape):
            return F.interpolate(mask[:, None].float(), shape[1:])[:, 0].bool()
        if len(mask) == len(x) and mask.ndim == 2 and shape[1:].count(mask.shape[1]) == 1:  # Time beside frequency.
            return mask.view(len(mask), *(size if size == mask.shape[1] else 1 for size in shape[1:])).expand(shape)
    if "mask" in masks and x.ndim > 2 and (len(masks["mask"]) != len(x) or masks["mask"].ndim > len(shape)):
        raise DataError(
            f"the mask has shape {tuple(masks['mask'].shape)}, which fits neither the model's input nor that of "
            f"layer {layer}, {tuple(x.shape)}; correct it, or leave that layer out with layers="
        )
    return None
