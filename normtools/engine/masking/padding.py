"""What is known about the padding in one activation, and how that follows a change of size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from normtools.engine.masking.moves import LINEAR, Move, Size

_WINDOW_ARGUMENTS = {
    f"{kind}{n}d": names
    for n in (1, 2, 3)
    for kind, names in (
        ("conv", ("input", "weight", "bias", "stride", "padding", "dilation")),
        ("max_pool", ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode")),
        ("avg_pool", ("input", "kernel_size", "stride", "padding", "ceil_mode")),
    )
}


class Match(NamedTuple):
    """`axes` are those of the spatial axes that the mask covers."""

    mask: Tensor
    axes: Size
    guessed: bool


class Window(NamedTuple):
    """A convolution or pooling. Each setting has one entry for each axis, or one for all."""

    kernel_size: Size
    stride: Size
    padding: Size
    dilation: Size
    ceil_mode: bool

    def geometry(self, axis: int, before: int, after: int) -> tuple[int, int]:
        """The stride, and how far beyond its start an output needs real input."""
        kernel, stride, padding, dilation = (value[axis % len(value)] for value in self[:4])
        overhang = dilation * (kernel - 1) - 2 * padding
        if self.ceil_mode:
            overhang = max(overhang - stride + 1, -padding)
        return stride, overhang if (before - overhang - 1) // stride + 1 == after else 0


def window_of(operator: str, args: Any, kwargs: dict[str, Any]) -> Window | None:
    if (names := _WINDOW_ARGUMENTS.get(operator.removesuffix("_with_indices"))) is None:
        return None
    given = dict(zip(names, args, strict=False)) | kwargs

    def setting(name: str, default: Size) -> Size:
        value = given.get(name)
        return tuple(map(int, np.ravel(value))) if value and not isinstance(value, str) else default

    kernel = tuple(given["weight"].shape[2:]) if "weight" in given else setting("kernel_size", (1,))
    stride = setting("stride", (1,) if "weight" in given else kernel)
    return Window(kernel, stride, setting("padding", (0,)), setting("dilation", (1,)), bool(given.get("ceil_mode")))


@dataclass(frozen=True, eq=False)
class Padding:
    """With no masks, the activation comes from other inputs alone.

    Attributes:
        masks: At each spatial size that they have been carried to, the latest last.
        names: Of the batch's masks that they come from.
        steps: How many changes lie behind it. Where two meet, the later one counts.
        resampled: Lengths that came from a known one by a stride or by upsampling.
        pooled: The positions are gone, as after a mean over them.
        joined: An input that no mask describes has gone into it. `mixed`: one that has positions of its own.
        guessed: Two axes, or two masks, had the same length, and one was taken.
        doubtful: Its positions are those of such a `Described` input. `perhaps`: it comes from such a one.
        time_first: It was last flattened from (T, N). None if T and N were equal.
        axis: The one that a mask of fewer axes covered at the last window.
        narrow: The size that the latest mask had before F.pad, if that made it.
        fixed: The masks fit no input, so they may or may not have the order of some later layer already.
        packed: The input has no axis of samples, so they get their order only when they are unpacked.
        moves: What lies behind it that the masks have not followed. Most of it concerns the channels only.
        order: A new object whenever the masks are rearranged.
    """

    masks: dict[Size, Tensor] = field(default_factory=dict)
    names: frozenset[str] = frozenset()
    steps: int = 0
    resampled: frozenset[int] = frozenset()
    pooled: bool = False
    joined: bool = False
    mixed: bool = False
    guessed: bool = False
    doubtful: bool = False
    perhaps: bool = False
    time_first: bool | None = False
    axis: int | None = None
    narrow: Size | None = None
    fixed: bool = False
    packed: bool = False
    moves: frozenset[Move] = frozenset()
    order: object = None

    @property
    def samples(self) -> int:
        return len(next(iter(self.masks.values())))

    @property
    def lengths(self) -> frozenset[int]:
        return self.resampled.union(*self.masks)

    def settles(self, t: Tensor, result: Tensor) -> bool:
        """Whether the operand t has all of the result's positions, and a mask describes them beyond doubt."""
        if self.doubtful or self.pooled or t.is_nested or result.is_nested:
            return False
        sizes = (size for size in self.masks if max(size) > 1)
        return any(all(t.shape.count(n) >= max(result.shape.count(n), 1) for n in size) for size in sizes)

    def with_mask(self, mask: Tensor, guessed: bool) -> "Padding":
        size = tuple(mask.shape[1:])
        masks = {other: known for other, known in self.masks.items() if other != size} | {size: mask}
        return replace(self, masks=masks, steps=self.steps + 1, guessed=self.guessed or guessed, narrow=None)

    def rearranged(self, function: Callable[[Tensor], Tensor], guessed: bool = False) -> "Padding":
        masks = {size: function(mask) for size, mask in self.masks.items()}
        if self.fixed:
            moved = not self.packed and (guessed or _differ(self, replace(self, masks=masks)))
            return replace(self, guessed=self.guessed or moved)
        return replace(self, masks=masks, steps=self.steps + 1, guessed=self.guessed or guessed, order=object())

    def after(self, moves: set[Move], earlier: "Padding") -> "Padding":
        """With the moves of an operation, but for those by which it has rearranged the masks since `earlier`."""
        if self.order is not earlier.order:
            followed = {self.samples}.union(*self.masks)
            moves = {move for move in moves if not followed.issuperset(move.sizes)}
        moves = {move for move in moves if move.operator != LINEAR or move.sizes[0] in self.lengths}
        return self if moves <= self.moves else replace(self, moves=self.moves | moves)

    def through(self, window: Window, old: Size, new: Size) -> "Padding":
        """Each sample keeps the length that it would have had alone."""
        before, after = tuple(old[2:]), tuple(new[2:])
        found = self._at(before) if before and old[0] == self.samples else None
        if found is None or (self.pooled and not self.regains(before)):
            return self
        known = replace(self, pooled=False, axis=found.axes[0] if len(found.axes) < len(before) else self.axis)
        # A guess is made afresh at each layer, since a later size may be a known one again.
        if before == after or (found.guessed and len(found.axes) == len(before)):
            return replace(known, guessed=self.guessed or (found.guessed and len(found.axes) < len(before)))
        mask = found.mask
        for position, axis in enumerate(found.axes, 1):
            mask = _sample(mask, position, after[axis], *window.geometry(axis, before[axis], after[axis]))
        if self.narrow is not None and mask.shape[1:] == self.narrow and max(window.stride) == 1:
            mask = self.masks[self.narrow]  # Widening and narrowing it would fill its holes.
        return known.with_mask(mask, found.guessed)

    def widened(self, amounts: Sequence[int], old: Size, new: Size) -> "Padding":
        """By F.pad. More on the right than on the left may depend on the length, so that is not followed."""
        sides = list(zip(amounts[::2], amounts[1::2], strict=True))
        if old[:2] == new[:2] and all(left >= right >= 0 for left, right in sides):
            totals = [0] * len(old) + [left + right for left, right in reversed(sides)]
            kernel = tuple(1 - total for total in totals[2 - len(old) :])  # Such a window gives that many more outputs.
            wider, found = self.through(Window(kernel, (1,), (0,), (1,), False), old, new), self._at(old[2:])
            size = tuple(found.mask.shape[1:]) if found else None
            return replace(wider, narrow=size) if wider.steps > self.steps and size in wider.masks else wider
        return self

    def regains(self, size: Size) -> bool:
        """Pooled values may be spread over the positions again, as when a loop's steps are stacked."""
        return size in self.masks and not self.mixed

    def match(self, x: Tensor) -> Match | None:
        """With x's shape but for its channels, which are on axis 1."""
        size, samples = tuple(x.shape[2:]), self.samples
        if len(x) != samples and (size or len(x) % samples):
            return None
        flat = [mask for mask in reversed(self.masks.values()) if mask.numel() == len(x) > samples]
        if x[0, 0].numel() * len(x) == samples or (self.pooled and len(x) == samples and not self.regains(size)):
            real = torch.stack([mask.flatten(1).any(1) for mask in self.masks.values()]).any(0)
            real |= self.joined and self.lengths != {1}  # An empty history is a sample, if there is more to it.
            return Match(real.view(-1, *[1] * len(size)).expand(-1, *size), (), False)
        if self.pooled and not size and (self.mixed or not flat):
            return None
        if (found := Match(flat[0], (0,), False) if flat else self._at(size or (len(x) // samples,))) is None:
            return None
        if size:
            shape = [length if axis in found.axes else 1 for axis, length in enumerate(size)]
            mask = found.mask.reshape(-1, *shape).expand(-1, *size)
        else:
            mask = (found.mask.transpose(0, 1) if self.time_first else found.mask).flatten()
        return Match(mask, found.axes, found.guessed or self.guessed)

    def _at(self, size: Size) -> Match | None:
        every = tuple(range(len(size)))
        if size in self.masks:
            return Match(self.masks[size], every, False)
        if self.axis is not None and len(size) > max(self.axis, 1):
            found = self._at((size[self.axis],))
            if found and not found.guessed:
                return found._replace(axes=(self.axis,))
        if axes := [axis for axis in every if (size[axis],) in self.masks]:  # Time beside frequency, say.
            return Match(self.masks[size[axes[0]],], (axes[0],), len(axes) > 1)
        for mask in reversed(self.masks.values()) if len(size) == 1 and size[0] not in self.resampled else ():
            # Cut to the longest sample, as pad_packed_sequence does.
            if mask.ndim == 2 and mask[:, size[0] - 1 :].any(0).tolist()[:2] == [True, False]:
                return Match(mask[:, : size[0]], every, False)
        for known, mask in reversed(self.masks.items()):
            if (resized := _resize(mask, size)) is not None:
                explained = all(new == old or new in self.resampled for old, new in zip(known, size, strict=True))
                return Match(resized, every, not explained)
        return None


def combined(parts: Sequence[Padding], terms: Sequence[Padding]) -> Padding:
    """Of an operation's result, from those of its operands.

    If it is a sum of `terms`, one that has stayed in place keeps the positions, whatever the others mix into them.
    """
    if all(part is parts[0] for part in parts):
        return parts[0]
    *earlier, last = sorted(parts, key=lambda part: (bool(part.masks), not part.pooled, part.steps))
    earlier = [part for part in earlier if part.pooled == last.pooled]
    masks = {size: mask for part in earlier for size, mask in part.masks.items() if size not in last.masks}
    clash = any(part.names.isdisjoint(last.names) and part.masks.keys() & last.masks.keys() for part in earlier)
    moves = last.moves.union(*(part.moves for part in earlier if part.masks))
    moves = moves.intersection(*(term.moves for term in terms if term.masks and not term.pooled))
    if any(part.order is not last.order and _differ(part, last) for part in earlier):
        moves |= {Move("two orders", ())}
    return replace(
        last,
        moves=moves,
        masks=masks | last.masks,
        names=last.names.union(*(part.names for part in earlier)),
        resampled=last.resampled.union(*(part.resampled for part in earlier)),
        perhaps=any(part.perhaps for part in parts),
        joined=any(part.joined for part in parts),
        mixed=any(part.mixed for part in parts),
        guessed=clash or last.guessed or any(part.guessed for part in earlier),
    )


def _differ(one: Padding, other: Padding) -> bool:
    return any(not mask.equal(other.masks[size]) for size, mask in one.masks.items() if size in other.masks)


def _resize(mask: Tensor, size: tuple[int, ...]) -> Tensor | None:
    """For a stride without a known window, as in slicing, and for whole-number upsampling."""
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
    """An output is real if both ends of its window are, not counting the layer's own padding.

    If that padding exceeds the window, each run of real positions grows by the excess.
    """
    starts, length = torch.arange(size, device=mask.device) * stride, mask.shape[axis]
    first, last = ((starts + offset).clamp(0, length - 1) for offset in (0, overhang))
    if overhang >= 0:
        return mask.index_select(axis, first) & mask.index_select(axis, last)
    so_far = mask.cumsum(axis)
    return mask.index_select(axis, last) | (so_far.index_select(axis, first) > so_far.index_select(axis, last))
