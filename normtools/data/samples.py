"""The base of the datasets that normtools opens itself."""

import random
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from normtools.data.labels import match_labels
from normtools.data.survey import Survey
from normtools.errors import ArgumentError, DataError, capitalised, some, warn

BATCH_SIZE = 32
_ANNOTATIONS = re.compile(r"(masks|labels|annotations|segmentations)(tr|ts)?", re.IGNORECASE)


class Samples(Dataset[Any]):
    """A dataset that knows more about itself than its items.

    Attributes:
        batch_size: The size of the batches that operations read.
        notes: What a report should say about the data.
        identities: Equal for the same sample in two datasets.
        label_note: How the labels were understood.
        label_problem: Why there are no labels.
        survey: The files met so far, if they were not checked beforehand.
    """

    decodes_ahead = False
    survey: Survey | None = None

    def __init__(self, seed: int, batch_size: int) -> None:
        require_positive("batch_size", batch_size)
        self._seed, self.batch_size = seed, batch_size
        self.notes: list[str] = []
        self.identities: set[Hashable] = set()
        self.label_note: str | None = None
        self.label_problem: str | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def batches(self, ahead: int = 0, limit: int | None = None) -> Iterable[Any]:
        """In random order, up to `limit` samples. Those that are decoded early may take `ahead` bytes."""
        return DataLoader(self, self.batch_size, sampler=self.shuffled(len(self))[:limit], collate_fn=self.collate)

    def check_now(self) -> None:
        """Check the files that would otherwise be checked as they are met."""

    def conclude(self, others: Iterable[Survey] = ()) -> None:
        """Judge the files that have been met, here and on other ranks, and say what is wrong with them."""

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)

    def caution(self, text: str) -> None:
        """Warn now, and say it again in the report."""
        warn(text)
        self.notes.append(f"{capitalised(text)}.")

    def label(
        self,
        files: Sequence[tuple[str, tuple[str, ...]]],
        model: nn.Module,
        by_folder: bool,
        problem: str | None = None,
    ) -> list[int] | None:
        """From each file's name and the texts that may be its label. `problem` is why a listing had none."""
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
