"""The base of the datasets that normtools opens itself."""

import copy
import random
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, get_args

from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from normtools.data.labels import FaultyLabels, LabelOrder, OwnClasses, are_splits, match_labels, several_labels
from normtools.errors import ArgumentError, DataError, capitalised, warn

BATCH_SIZE = 32


class Guess(NamedTuple):
    """Something about reading the data that nobody has stated, and how the user can settle it.

    Attributes:
        of_size: It includes the size of the images.
        doubt: Why no statistics could confirm it.
        is_users_word: It leaves the user's floats as they are, so only statistics that speak against it stop the work.
    """

    what: str
    remedy: str
    of_size: bool = False
    doubt: str | None = None
    is_users_word: bool = False


class Samples(Dataset[Any]):
    """A Dataset that also gives shuffled batches, and notes on its files and labels for reports.

    Attributes:
        batch_size: The size of the batches that operations read.
        identities: A value for each sample read, which is equal for the same sample in two datasets.
        label_note: How the labels were understood.
        label_problem: Why there are no labels.
        labels: Each file's output index or target, if it has one.
        named_labels: Names have shown that the labels are the model's own classes.
        classes: Each file's class, numbered without regard to the model.
        has_own_classes: None of those is a class of the model's.
        decodes_ahead: Whether `batches` uses its `ahead_bytes`.
    """

    decodes_ahead = False

    def __init__(self, seed: int, batch_size: int) -> None:
        require_positive("batch_size", batch_size)
        self._seed, self.batch_size = seed, batch_size
        self._notes: list[str] = []
        self._guesses: list[Guess] = []
        self.identities: set[Hashable] = set()
        self.label_note: str | None = None
        self.label_problem: str | None = None
        self.labels: Sequence[Any] | None = None
        self.classes: list[int] | None = None
        self.named_labels = self.has_own_classes = False

    @property
    def notes(self) -> list[str]:
        """What a report should say about the data, as far as it has been read."""
        return list(self._notes)

    @property
    def guesses(self) -> list[Guess]:
        """What an operation must confirm before it uses the data, as far as that has been read."""
        return list(self._guesses)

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
        order: LabelOrder | None,
        problem: str | None = None,
    ) -> None:
        """Set `labels`, or else `label_problem`.

        Args:
            files: Each file's name, with the texts that may be its label.
            by_folder: Those texts are names of folders.
            order: How the user wants numbers to be read.
            problem: Why a listing gave no labels.
        """
        if order not in (None, *get_args(LabelOrder)):
            raise ArgumentError(f"label_order is {order!r}; choose from {', '.join(get_args(LabelOrder))}")
        if problem and not by_folder:
            self.labels = several_labels([cells for _, cells in files], model)
            self.label_problem = None if self.labels else problem
            return
        if loose := [name for name, classes in files if not classes]:
            problem = f"{loose[0]} is in no class folder; use class folders, or a CSV of paths and labels"
        # The top folder, then the one around the file.
        levels = [] if loose else [[classes[level] for _, classes in files] for level in (0, -1)]
        for names in levels[1:] if levels and by_folder and are_splits(levels[0]) else levels:
            try:
                self.labels, how, self.named_labels = match_labels(names, model, by_folder, order)
            except DataError as error:
                problem = problem or str(error)
                numbers = {name: number for number, name in enumerate(sorted(set(names)))}
                if not self.classes and len(numbers) > 1 and not isinstance(error, FaultyLabels):
                    self.classes, self.has_own_classes = [numbers[x] for x in names], isinstance(error, OwnClasses)
            else:
                self.label_note = f"Labels were read as {how}."
                return
        self.label_problem = problem

    def by_own_classes(self) -> "Samples":
        """Return the same samples with their `classes` as labels."""
        twin = copy.copy(self)
        twin.labels, twin.label_problem = self.classes, None
        twin.label_note = "The classes are not the model's, so it was scored on its features."
        return twin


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
