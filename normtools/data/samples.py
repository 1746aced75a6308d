"""The base of the datasets that normtools opens itself."""

import random
from collections.abc import Hashable
from typing import Any

from torch.utils.data import Dataset, default_collate

from normtools.errors import ArgumentError

BATCH_SIZE = 32


class Samples(Dataset[Any]):
    """A dataset that knows more about itself than its items.

    Attributes:
        batch_size: The size of the batches that operations read.
        notes: What a report should say about the data.
        identities: Equal for the same sample in two datasets.
        label_note: How the labels were understood.
        label_problem: Why there are no labels.
    """

    def __init__(self, seed: int, batch_size: int) -> None:
        require_positive("batch_size", batch_size)
        self._seed, self.batch_size = seed, batch_size
        self.notes: list[str] = []
        self.identities: set[Hashable] = set()
        self.label_note: str | None = None
        self.label_problem: str | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)

    def shuffled(self, size: int) -> list[int]:
        """Operations read in this order, so that any first part of the data is a fair sample."""
        return random.Random(self._seed).sample(range(size), size)

    @staticmethod
    def share(indices: list[int], shard: tuple[int, int]) -> list[int]:
        rank, ranks = shard
        if not 0 <= rank < ranks:
            raise ArgumentError(f"shard is {shard}; give (rank, ranks) with the rank counted from 0")
        return sorted(indices)[rank::ranks]


def require_positive(name: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < 1):
        raise ArgumentError(f"{name} is {value!r}; give a whole number of at least 1")
