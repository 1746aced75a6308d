"""The user's data as a stream of batches that can be looked into, and read again."""

import itertools
import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from normtools.data.batches import Batch
from normtools.data.order import distinct_samples, drawn, in_random_order, require_random_order, resampled
from normtools.data.runner import ModelRunner
from normtools.data.samples import BATCH_SIZE, Guess, Samples, require_positive
from normtools.errors import DataError
from normtools.running.devices import float64
from normtools.running.process import RandomState, same_random_state
from normtools.running.trees import tensors

MaxSamples = int | Literal["auto"] | None
_END = object()
_FIRST_PART = (
    "max_samples took the first samples of data that is not known to be shuffled. If it is sorted, they do not "
    "stand for the rest, and the real error is larger than any estimate here."
)


class BatchSource:
    """Reads the data, up to a cap, as often as an operation needs.

    Args:
        reorder: Read a Dataset or a plain DataLoader in random order. Otherwise batches keep their order and size.

    Attributes:
        dataset: The data's Dataset, if normtools opened it.
        shuffled: The samples come in random order.
        in_memory: The user holds all the batches anyway, so holding them here costs nothing.
        ahead: Our own datasets may decode so many bytes ahead of the work.
        cache_limit: Keep the batches for later readings if they fit in this many bytes.
        samples: How many samples the latest reading has given; `batches` likewise.
        expected: The number of samples, if it is known beforehand.
        masks: The names of the masks seen.
        repeatable: No reading has differed from the first.
    """

    def __init__(self, data: Any, runner: ModelRunner, max_samples: MaxSamples = None, reorder: bool = True) -> None:
        self._data, self._runner, self._reorder = data, runner, reorder
        self.dataset, self._max_samples = own_dataset(data), max_samples
        self._cap = None if max_samples == "auto" else max_samples
        require_positive("max_samples", self._cap)
        self._choose_order(shuffle=reorder or max_samples == "auto")
        self.in_memory = isinstance(self._source, (list, tuple))
        if max_samples == "auto" and not self.shuffled:
            require_random_order(data)
        self._note_if_cut = "" if self.shuffled or self.in_memory or self._origins else _FIRST_PART
        self.expected = min(filter(None, (_size(data), self._cap)), default=None)
        self.ahead = self.cache_limit = self.samples = self.batches = 0
        self.masks: set[str] = set()
        self.repeatable = True
        self._readings = ExitStack()
        self._head: deque[Batch] = deque()
        self._rest: Iterator[Batch] | None = None
        self._cache: list[Batch] | None = None
        self._random: RandomState | None = None
        self._checksum: float | None = None

    def head(self, samples: float, most_bytes: float = math.inf) -> list[Batch]:
        """Return the first batches, until they hold this many samples or bytes. The next reading goes on from them."""
        if self._rest is None:
            self._rest = self._reading()
        found: list[Batch] = []
        number = nbytes = 0
        for batch in itertools.chain(list(self._head), self._rest):
            found.append(batch)
            number, nbytes = number + batch.samples, nbytes + batch.nbytes
            if number >= samples or (nbytes >= most_bytes and not self.in_memory):
                break
        self._head.extend(found[len(self._head) :])
        return found

    def __iter__(self) -> Iterator[Batch]:
        rest, self._rest = self._rest or self._reading(), None
        while self._head:
            yield self._head.popleft()
        yield from rest

    def stop_at(self, samples: int, note: str) -> None:
        """Cap the readings from now on. The report gets the note if they end at the cap."""
        self._cap, self._note_if_cut = max(samples, self.samples), note
        self.expected = min(self.expected or self._cap, self._cap)

    def undo_reordering(self) -> None:
        """Read the user's own batches from now on, if their loader had been put into random order."""
        if self._origins is not None and self._max_samples != "auto":
            self.close()
            self._choose_order(shuffle=False)
            self._checksum = None

    def close(self) -> None:
        """Stop the threads of any unfinished reading, and let go of the batches."""
        self._readings.close()
        self._head.clear()
        self._rest = self._cache = None

    @property
    def notes(self) -> list[str]:
        """What a report should say about the data."""
        cut = self._note_if_cut and self._cap and self._cap <= self.samples != _size(self._data)
        return [
            *(note for dataset in _opened_inside(self._data) for note in dataset.notes),
            *([self._note_if_cut] if cut else ()),
            *sorted(self._runner.notes),
        ]

    @property
    def guesses(self) -> list[Guess]:
        """What normtools has guessed in opening the data, also if the user has wrapped its dataset."""
        return [guess for dataset in _opened_inside(self._data) for guess in dataset.guesses]

    @property
    def distinct(self) -> float:
        """At most so many of the samples read differ."""
        return min(self.samples, distinct_samples(self._data))

    def _choose_order(self, shuffle: bool) -> None:
        """Read by index where the data allows it, to shuffle or to draw `max_samples` from across it."""
        self._source, self.shuffled = as_batches(self._data), in_random_order(self._data)
        self._origins: list[list[int]] | None = None
        loader = by_index(self._data) if self._max_samples else self._source
        if not self.shuffled and (found := resampled(loader, self._cap, shuffle, whole=not self._reorder)):
            self._source, self._origins, self.shuffled = found

    def _reading(self) -> Iterator[Batch]:
        if self._cache is not None:
            yield from self._cache
            return
        if self._random is None:
            self._random = RandomState()
        elif isinstance(self._source, Iterator):
            raise DataError(
                "this needs several passes, but the data can be read only once and does not fit in memory; "
                "pass a list or a DataLoader, raise memory, or lower max_samples"
            )
        kept: list[Batch] | None = []
        nbytes, checksum = 0, 0.0
        for batch in self._read(self._random):
            nbytes, checksum = nbytes + batch.nbytes, checksum + _checksum(batch)
            if kept is not None and (nbytes <= self.cache_limit or self.in_memory or not kept):
                kept.append(batch)
            else:
                kept = None
            yield batch
        self._cache, self.expected = kept, self.samples
        if self._checksum is None:
            self._checksum = checksum
        self.repeatable &= abs(checksum - self._checksum) <= 1e-9 * self._checksum

    def _read(self, random: RandomState) -> Iterator[Batch]:
        self.samples = self.batches = 0
        batches: Iterable[Batch] = itertools.starmap(self._adapt, enumerate(self._raw_batches(random)))
        if self.in_memory and self._cap:
            batches = drawn(list(batches), self._cap, whole=not self._reorder)
        for batch in batches:
            if self._cap and batch.sliceable:
                batch = batch.slice(0, self._cap - self.samples)
            if not batch.samples:
                continue
            if not (self.in_memory or isinstance(self._data, Samples)):
                # A loader may refill one buffer, and a batch from its workers holds a file descriptor.
                batch = batch.map(lambda t: t.detach().clone())
            self.samples, self.batches = self.samples + batch.samples, self.batches + 1
            self.masks.update(batch.masks)
            yield batch
            if self._cap and self.samples >= self._cap:
                return

    def _adapt(self, index: int, raw: Any) -> Batch:
        batch = self._runner.adapt(index, raw)
        known = self._origins and len(self._origins[index]) == batch.samples
        return replace(batch, origins=self._origins[index]) if self._origins and known else batch

    def _raw_batches(self, random: RandomState) -> Iterator[Any]:
        if isinstance(self._data, Samples):
            reading = iter(self._data.batches(self.ahead, self._cap))
        else:
            reading = iter(self._source) if self.in_memory else _with_own_random_state(self._source, random)
        return self._readings.enter_context(closing(reading)) if isinstance(reading, Generator) else reading


def _size(data: object) -> int | None:
    """Return the number of samples, if it is known without reading. A sampler may give only a part of its dataset."""
    if not isinstance(data, DataLoader):
        return len(data) if isinstance(data, (Dataset, Tensor, np.ndarray)) and isinstance(data, Sized) else None
    return len(data.sampler) if data.batch_size and isinstance(data.sampler, Sized) else _size(data.dataset)


def _with_own_random_state(source: Iterable[Any], state: RandomState) -> Iterator[Any]:
    """Make every reading shuffle and augment alike, whatever numbers the model draws between batches."""
    with same_random_state():
        state.restore()
        items = iter(source)
        state = RandomState()
    while True:
        with same_random_state():
            state.restore()
            item = next(items, _END)
            state = RandomState()
        if item is _END:
            return
        try:
            yield item
        except GeneratorExit:
            _leave_early(source)
            raise


def _leave_early(source: Any) -> None:
    """accelerate times gradient accumulation by the loader that began last, until that one has ended."""
    if hasattr(source, "gradient_state") and hasattr(source, "end"):
        source.end()


def _checksum(batch: Batch) -> float:
    """Sum a few values from each sample of the first input, whatever their order."""
    x = next((t for t in tensors(batch.payload) if t.layout == torch.strided and t.ndim and t.numel()), None)
    return 0.0 if x is None else float(float64(x.reshape(len(x), -1)[:, ::97]).abs().nan_to_num(0, 0, 0).sum())


def own_dataset(data: object) -> Samples | None:
    """Return the dataset behind the data, if normtools opened it."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    return dataset if isinstance(dataset, Samples) else None


def _opened_inside(data: object) -> list[Samples]:
    if isinstance(data, ConcatDataset):
        return [found for part in data.datasets for found in _opened_inside(part)]
    if isinstance(data, Samples):
        return [data]
    return _opened_inside(data.dataset) if hasattr(data, "dataset") else []


def by_index(data: Any) -> Iterable[Any]:
    """Return the data as `as_batches` does, but a tensor as a loader, whose samples can be drawn one by one."""
    return DataLoader(_Rows(data), BATCH_SIZE) if isinstance(data, Tensor) and data.ndim else as_batches(data)


def as_batches(data: Any) -> Iterable[Any]:
    """Return any supported form of data as an iterable of batches."""
    if isinstance(data, (str, os.PathLike)):
        raise DataError(f"the data is the path {data}; open it with nt.images(path, model) or nt.arrays(path, model)")
    if isinstance(data, Samples):
        return data.batches()
    if isinstance(data, Tensor) and data.ndim:  # Iterating would strip the batch axis.
        return [data[start : start + BATCH_SIZE] for start in range(0, len(data), BATCH_SIZE)]
    if isinstance(data, np.ndarray) and data.ndim:  # It may be a mapped file, so it is read piece by piece.
        return DataLoader(_Rows(data), BATCH_SIZE, collate_fn=None if data.dtype.kind in "fiub" else np.array)
    if isinstance(data, Mapping) or (not isinstance(data, Dataset) and hasattr(data, "edge_index")):
        return [data]
    if isinstance(data, Dataset) or (hasattr(data, "__getitem__") and not isinstance(data, Iterable)):
        return DataLoader(data, BATCH_SIZE)
    if not isinstance(data, Iterable):
        raise DataError(f"the data is a {type(data).__name__}; give a Dataset or an iterable of batches")
    return data


class _Rows(Dataset[Any]):
    def __init__(self, array: "np.ndarray[Any, Any] | Tensor") -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: int) -> Any:
        if isinstance(self._array, Tensor):
            return self._array[index].detach()
        return np.array(self._array[index], self._array.dtype.newbyteorder("="))
