"""A batch as the model takes it, which can be sliced and joined with others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from normtools.running.trees import leaves, map_tensors, named_tensors, tensors


@dataclass(frozen=True, eq=False)
class Batch:
    """Some samples, ready for one forward.

    Attributes:
        payload: What the user's `forward` takes, or else the model's (args, kwargs).
        origins: For each sample, the number of the user's batch that it came in.
        masks: Real positions, by where the mask came from.
        sliceable: Every tensor has one entry per sample on axis 0.
        lengths: How many rows each sample has, in a batch of graphs or packed sequences.
    """

    payload: Any
    origins: Sequence[int]
    masks: dict[str, Tensor]
    labels: Tensor | None
    sliceable: bool
    lengths: Tensor | None = None

    @property
    def samples(self) -> int:
        return len(self.origins)

    @property
    def contents(self) -> tuple[Any, ...]:
        return self.payload, self.masks, self.labels

    @cached_property
    def nbytes(self) -> int:
        return sum(map(_bytes, leaves(self.contents))) or self.samples

    @cached_property
    def columns(self) -> list[Tensor]:
        return tensors(self.contents)

    @property
    def layout(self) -> object:
        """Equal for batches whose samples can be joined."""
        return tuple((name, t.shape[1:], t.dtype, t.device) for name, t in named_tensors(self.contents))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        payload, masks, labels = map_tensors(function, self.contents)
        return replace(self, payload=payload, masks=masks, labels=labels)

    def slice(self, start: int, stop: int) -> "Batch":
        return replace(self.map(lambda t: t[start:stop]), origins=self.origins[start:stop])

    def take(self, rows: list[int]) -> "Batch":
        return replace(self.map(lambda t: t[rows]), origins=[self.origins[row] for row in rows])

    def split(self, size: int | None) -> list["Batch"]:
        if size is None or not self.sliceable or self.samples <= size:
            return [self]
        return [self.slice(start, start + size) for start in range(0, self.samples, size)]


def gather(rows: Sequence[tuple[Batch, int]]) -> Batch:
    """Join single samples from sliceable batches of one layout."""
    first = rows[0][0]
    columns = (torch.stack([batch.columns[i][row] for batch, row in rows]) for i in range(len(first.columns)))
    return replace(first.map(lambda _: next(columns)), origins=[batch.origins[row] for batch, row in rows])


def count_samples(batches: Iterable[Batch]) -> int:
    return sum(batch.samples for batch in batches)


def _bytes(leaf: Any) -> int:
    if isinstance(leaf, Tensor):
        return leaf.numel() * leaf.element_size()
    if hasattr(leaf, "getbands"):  # A PIL image.
        return int(leaf.width * leaf.height * len(leaf.getbands()))
    return len(leaf) if isinstance(leaf, (str, bytes)) else int(isinstance(leaf, (int, float)))
