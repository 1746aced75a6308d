"""Read a trainer's data without disturbing the trainer."""

import copy
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from normtools.data.source import as_batches, own_dataset

_ENDLESS = 10**7  # A loader that claims more batches than this is as good as endless.
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
Original = TypeVar("Original")


class Batches:
    """A loader that can be read again and again without disturbing the trainer, which may be in the middle of it."""

    def __init__(self, data: Any, prepare: Callable[[Any, int], Any] | None = None) -> None:
        self._data, self._prepare = data, prepare
        self.notes = own.notes if (own := own_dataset(data)) is not None else []
        self.length = length_of(as_batches(data))

    def __iter__(self) -> Iterator[Any]:
        # Some samplers have a length and yet never end.
        for number, batch in enumerate(itertools.islice(unshared(as_batches(self._data)), self.length)):
            yield self._prepare(batch, number) if self._prepare else batch


def length_of(loader: Any) -> int | None:
    try:
        length = len(loader)
    except (TypeError, NotImplementedError, OverflowError):
        return None
    return length if length < _ENDLESS else None


def unshared(loader: Iterable[Any]) -> Iterable[Any]:
    """With workers, samplers and random generators of its own."""
    loader = getattr(loader, "base_dataloader", loader)  # accelerate's wrapper tells the trainer when it ends.
    if not isinstance(loader, DataLoader):  # It may wrap one, as a prefetcher does.
        inner = {name: unshared(v) for name, v in getattr(loader, "__dict__", {}).items() if isinstance(v, DataLoader)}
        return _twin(loader, inner) if inner else loader
    own = {"persistent_workers": False, "_iterator": None, "dataset": _with_own_generators(loader.dataset)}
    parts = {name: vars(loader).get(name) for name in ("sampler", "batch_sampler", "generator")}
    with suppress(TypeError, RuntimeError):  # One that cannot be copied has to be shared.
        own |= copy.deepcopy(parts, {id(loader.dataset): loader.dataset})
        if getattr(own["batch_sampler"], "even_batches", False):  # accelerate would pad the ranks with repeats.
            vars(own["batch_sampler"])["even_batches"] = False
    twin = _twin(loader, own)
    # Some loaders keep one endless iterator, to spare starting their workers in each epoch.
    kept = [name for name, value in vars(twin).items() if isinstance(value, Iterator)]
    vars(twin).update({name: DataLoader.__iter__(twin) for name in kept})
    return twin


def _twin(original: Original, changes: dict[str, Any]) -> Original:
    """Not copy.copy, since a DataLoader refuses some assignments, and a wrapper may forward its lookups."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original) | changes)
    return twin


def _with_own_generators(dataset: Any) -> Any:
    """If it draws from random generators that it holds, a copy that leaves those as they are."""
    own = {}
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, _GENERATORS):
            own[name] = copy.deepcopy(value)
        elif isinstance(value, Dataset) and (inner := _with_own_generators(value)) is not value:
            own[name] = inner
    return _twin(dataset, own) if own else dataset
