"""Read a trainer's data without changing the order in which the trainer reads it."""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from normtools.data.order import finite_length, in_random_order, resampled
from normtools.data.source import MaxSamples, as_batches, by_index

Original = TypeVar("Original")


class Batches:
    """Data that can be read while the trainer is in the middle of it. Each batch goes through `prepare`.

    With `max_samples`, the first samples come from across any data that can be indexed.
    """

    def __init__(
        self, data: Any, prepare: Callable[[Any], Any] = lambda batch: batch, max_samples: MaxSamples = None
    ) -> None:
        self.dataset, self.in_random_order = getattr(data, "dataset", None), in_random_order(_without_accelerate(data))
        if max_samples and not self.in_random_order:
            limit = None if max_samples == "auto" else max_samples
            if found := resampled(by_index(data), limit, shuffle=True):
                data, self.in_random_order = found.loader, found.shuffled
            elif isinstance(data, (list, tuple)):
                data = random.Random(0).sample(data, len(data))
        self._data, self._prepare = data, prepare
        self.length = finite_length(as_batches(data))

    def __iter__(self) -> Iterator[Any]:
        # Some samplers have a length and yet never end.
        return map(self._prepare, itertools.islice(unshared(as_batches(self._data)), self.length))


def is_indexed(loader: Any) -> bool:
    """Return True for a finite DataLoader that fetches samples by index, which a second reader cannot disturb."""
    loader = _without_accelerate(loader)
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and bool(finite_length(loader))
    )


def unshared(loader: Any) -> Any:
    """Return a copy of a loader with workers, samplers and a random generator of its own."""
    loader = _without_accelerate(loader)
    if not isinstance(loader, DataLoader):  # It may wrap one, as a prefetcher does.
        inner = {name: unshared(v) for name, v in getattr(loader, "__dict__", {}).items() if isinstance(v, DataLoader)}
        return _copy_with(loader, inner) if inner else loader
    own: dict[str, Any] = {"persistent_workers": False, "_iterator": None}
    parts = {name: vars(loader).get(name) for name in ("sampler", "batch_sampler", "generator")}
    with suppress(TypeError, RuntimeError):  # One that cannot be copied has to be shared.
        own |= copy.deepcopy(parts, {id(loader.dataset): loader.dataset})
        if getattr(own["batch_sampler"], "even_batches", False):  # accelerate would pad the ranks with repeats.
            vars(own["batch_sampler"])["even_batches"] = False
    twin = _copy_with(loader, own)
    # Some loaders keep one endless iterator, to spare starting their workers in each epoch.
    kept = [name for name, value in vars(twin).items() if isinstance(value, Iterator)]
    vars(twin).update({name: DataLoader.__iter__(twin) for name in kept})
    return twin


def _without_accelerate(loader: Any) -> Any:
    """Return the loader inside accelerate's wrapper, which tells the trainer when a reading ends."""
    return getattr(loader, "base_dataloader", loader)


def _copy_with(original: Original, changes: dict[str, Any]) -> Original:
    # Not copy.copy, since a DataLoader refuses some assignments, and a wrapper may forward its lookups.
    twin = object.__new__(type(original))
    vars(twin).update(vars(original) | changes)
    return twin
