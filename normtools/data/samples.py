"""The base of the datasets that normtools opens itself."""

import random
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from normtools.data.labels import match_labels
from normtools.errors import ArgumentError, DataError, capitalised, some, warn

BATCH_SIZE = 32
_ANNOTATIONS = re.compile(r"(masks|labels|annotations|segmentations)(tr|ts)?", re.IGNORECASE)


class Samples(Dataset[Any]):
    """A Dataset that also gives shuffled batches, and notes on its files and labels for reports.

    Attributes:
        batch_size: The size of the batches that operations read.
        identities: A value for each sample read, which is equal for the same sample in two datasets.
        label_note: How the labels were understood.
        label_problem: Why there are no labels.
        decodes_ahead: Whether `batches` uses its `ahead_bytes`.
    """

    decodes_ahead = False

    def __init__(self, seed: int, batch_size: int) -> None:
        require_positive("batch_size", batch_size)
        self._seed, self.batch_size = seed, batch_size
        self._notes: list[str] = []
        self.identities: set[Hashable] = set()
        self.label_note: str | None = None
        self.label_problem: str | None = None

    @property
    def notes(self) -> list[str]:
        """What a report should say about the data, as far as it has been read."""
        return list(self._notes)

    def __len__(self) -> int:
        raise NotImplementedError

    def batches(self, ahead_bytes: int = 0, limit: int | None = None) -> Iterable[Any]:
        """Return batches of up to `limit` samples in seeded random order. Decoding early may take `ahead_bytes`."""
        order = shuffled(len(self), self._seed)[:limit]
        return DataLoader(self, self.batch_size, sampler=order, collate_fn=self.collate)

    def check_now(self) -> None:
        """Check the files that would otherwise be checked as they are met."""

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)

    def caution(self, text: str) -> None:
        """Warn now, and say it again in the report."""
        warn(text)
        self._notes.append(f"{capitalised(text)}.")

    def match_labels(
        self,
        files: Sequence[tuple[str, tuple[str, ...]]],
        model: nn.Module,
        by_folder: bool,
        problem: str | None = None,
    ) -> list[int] | None:
        """Return each file's class index, or None after setting `label_problem`.

        Args:
            files: Each file's name, with the texts that may be its label.
            by_folder: Those texts are names of folders.
            problem: Why a listing gave no labels.
        """
        folders = {folder for _, classes in files for folder in classes} if by_folder else set()
        if len(folders) > 1 and (masks := sorted(filter(_ANNOTATIONS.fullmatch, folders))):
            self.caution(
                f"the files in {some(masks)} are read as samples too; if they are not, name the samples' folder"
            )
        if loose := [name for name, classes in files if not classes]:
            problem = f"{loose[0]} is in no class folder; use class folders, or a CSV of paths and labels"
        for level in () if loose else (0, -1):  # The top folder, then the one around the file.
            try:
                labels, how, doubt = match_labels([classes[level] for _, classes in files], model, by_folder)
            except DataError as error:
                problem = problem or str(error)
            else:
                self.label_note = f"Labels were read as {how}."
                if doubt:
                    self.caution(doubt)
                return labels
        self.label_problem = problem
        return None


def shuffled(size: int, seed: int) -> list[int]:
    """Return the indices in the seeded order in which operations read, so that any first part is a fair sample."""
    return random.Random(seed).sample(range(size), size)


def shard_of(indices: list[int], shard: tuple[int, int]) -> list[int]:
    """Return one rank's share of the indices, sorted. `shard` is (rank, ranks)."""
    rank, ranks = shard
    if not 0 <= rank < ranks:
        raise ArgumentError(f"shard is {shard}; give (rank, ranks) with the rank counted from 0")
    return sorted(indices)[rank::ranks]


def require_positive(name: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < 1):
        raise ArgumentError(f"{name} is {value!r}; give a whole number of at least 1")
