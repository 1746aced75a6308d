"""The user's data as a stream of batches that can be read again."""

import os
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from normtools.data.batches import Batch, ModelRunner
from normtools.data.order import distinct_samples, in_random_order, require_random_order
from normtools.data.samples import BATCH_SIZE, Samples, require_positive
from normtools.data.sampling import Sample
from normtools.errors import DataError
from normtools.layers.devices import float64
from normtools.layers.process import RandomState, same_random_state
from normtools.layers.trees import tensors

MaxSamples = int | Literal["auto"] | None
_END = object()
_FIRST_PART = (
    "max_samples took the first samples of data that is not known to be shuffled. If it is sorted, they do not "
    "stand for the rest, and the real error is larger than any estimate here."
)
_UNAPPLIED = (
    "The batches hold a mask, {}, that was not applied. If it marks padding that reaches a layer, that counted. "
    "To leave that out, give it as mask=, with layers= if it is for some layers only."
)


class BatchSource:
    """Reads the data, up to a cap, as often as an operation needs.

    Attributes:
        ahead: Our own datasets may decode so many bytes ahead of the work.
        cache_limit: Keep the batches for later readings if they fit in this many bytes.
        cached: The bytes kept so far.
        aside: The bytes that a reader holds on to, such as those held out of a fit.
        samples: How many samples the latest reading has given; `batches` likewise.
        expected: The number of samples, if it is known beforehand.
        masks: The names of the masks seen.
        note_if_cut: For the report, if a reading ends at the cap.
        repeatable: No reading has differed from the first.
        first: The first batch, once it has been read.
        sample: Is offered each batch once.
    """

    def __init__(self, data: Any, runner: ModelRunner, max_samples: MaxSamples = None) -> None:
        self._data, self._source, self._runner = data, as_batches(data), runner
        self._readings = ExitStack()
        self._cache: list[Batch] | None = None
        self._random: RandomState | None = None
        self._checksum: float | None = None
        self._max_samples: int | None = None
        self.expected: int | None = None
        self.own, self.in_random_order = own_dataset(data), in_random_order(data)
        self.sample: Sample | None = None
        self.first: Batch | None = None
        self.ahead = self.cache_limit = self.cached = self.aside = self.samples = self.batches = self._sampled = 0
        self.masks: set[str] = set()
        self._other_masks: set[str] = set()
        self.repeatable, self.note_if_cut = True, "" if self.in_random_order else _FIRST_PART
        if max_samples == "auto":
            require_random_order(data)
        else:
            require_positive("max_samples", max_samples)
        self.stop_at(None if max_samples == "auto" else max_samples)

    def stop_at(self, samples: int | None) -> None:
        """Cap the readings to come. They are not compared with earlier ones."""
        self.expected = min(filter(None, (_size(self._data), samples)), default=None)
        self._max_samples, self._cache, self.cached, self._checksum = samples, None, 0, None

    def close(self) -> None:
        """Stop the threads of any reading that was left unfinished."""
        self._readings.close()

    def release(self) -> None:
        """Let go of the batches too, once no reading is to come."""
        self.close()
        self._cache, self.cached, self.sample, self.first = None, 0, None, None

    @property
    def kept(self) -> int:
        """The bytes that stay between readings. What is set aside is part of the cache, if there is one."""
        return (self.cached or self.aside) + (self.sample.nbytes + self.sample.scores if self.sample else 0)

    @property
    def is_empty(self) -> bool:
        """As far as is known without reading it."""
        return _size(self._data) == 0 or (isinstance(self._data, (list, tuple)) and not self._data)

    @property
    def notes(self) -> list[str]:
        return [*(self.own.notes if self.own is not None else ()), *self.notes_on_cut, *self.notes_on_masks]

    @property
    def notes_on_masks(self) -> list[str]:
        return [_UNAPPLIED.format(name) for name in sorted(self._other_masks)]

    @property
    def notes_on_cut(self) -> list[str]:
        cut = self.note_if_cut and self._max_samples and self._max_samples <= self.samples != _size(self._data)
        return [self.note_if_cut] if cut else []

    @property
    def distinct(self) -> float:
        """At most so many of the samples read differ."""
        return min(self.samples, distinct_samples(self._data))

    def __iter__(self) -> Iterator[Batch]:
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
        kept: list[Batch] = []
        size, checksum = 0, 0.0
        for batch in self._read(self._random):
            size += batch.nbytes
            self.cached = size if size <= self.cache_limit else 0
            if self.cached:
                kept.append(batch)
            else:
                kept.clear()
            if self.cache_limit:
                checksum += _checksum(batch)
            yield batch
        self._cache = kept if size <= self.cache_limit else None
        if self._checksum is None:
            self._checksum = checksum
        self.repeatable &= abs(checksum - self._checksum) <= 1e-9 * self._checksum
        self.expected = self.samples

    def _read(self, random: RandomState) -> Iterator[Batch]:
        self.samples = self.batches = 0
        stays = isinstance(self._source, (list, tuple)) or isinstance(self._data, Samples)
        for index, raw in enumerate(self._raw_batches(random)):
            batch = self._runner.adapt(index, raw)
            if self._max_samples and batch.sliceable:
                batch = batch.slice(0, self._max_samples - self.samples)
            if not batch.samples:
                continue
            # A loader may refill one buffer, and a batch from its workers holds a file descriptor until it is freed.
            batch = replace(batch if stays else batch.copied(), start=self.samples)
            if self.sample and self.samples >= self._sampled:
                self.sample.add(batch)
                self._sampled = self.samples + batch.samples
            self.samples, self.batches = self.samples + batch.samples, self.batches + 1
            self.masks.update(batch.masks)
            self._other_masks |= batch.other_masks
            self.first = self.first or batch
            yield batch
            if self._max_samples and self.samples >= self._max_samples:
                return

    def _raw_batches(self, random: RandomState) -> Iterator[Any]:
        if not isinstance(self._data, Samples):
            return _with_own_random_state(self._source, random)
        reading = iter(self._data.batches(self.ahead, self._max_samples))
        return self._readings.enter_context(closing(reading)) if isinstance(reading, Generator) else reading


class BatchQueue:
    """Batches that have not been worked on yet.

    Attributes:
        shapes: How many of the batches read so far have each set of input shapes.
        drained: The weight and number of all batches, after `drain`.
    """

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._rest, self._held = iter(batches), deque[Batch]()
        self.shapes: Counter[object] = Counter()
        self.drained: tuple[int, int] | None = None

    def __bool__(self) -> bool:
        return bool(self._held) or next(self.peek(), None) is not None

    def peek(self) -> Iterator[Batch]:
        yield from list(self._held)
        for batch in self._rest:
            self._held.append(batch)
            self.shapes[batch.shapes] += 1
            yield batch

    def take(self, fits: Callable[[int, int], bool], weigh: Callable[[Batch], int]) -> list[Batch]:
        """As many as fit, given their weight and number, but at least one."""
        taken: list[Batch] = []
        size = 0
        while self and (not taken or fits(size + weigh(self._held[0]), len(taken) + 1)):
            taken.append(self._held.popleft())
            size += weigh(taken[-1])
        return taken

    def put_back(self, batches: list[Batch]) -> None:
        self._held.extendleft(reversed(batches))

    def drain(self, taken: list[Batch], weigh: Callable[[Batch], int]) -> tuple[int, int]:
        """Read to the end without keeping anything."""
        if self.drained is None:
            sizes = list(map(weigh, taken))
            while self:
                sizes.append(weigh(self._held.popleft()))
            self.drained = sum(sizes), len(sizes)
        return self.drained


def _size(data: object) -> int | None:
    """A sampler may give only a part of its dataset."""
    if not isinstance(data, DataLoader):
        return len(data) if isinstance(data, (Dataset, Tensor)) and isinstance(data, Sized) else None
    return len(data.sampler) if data.batch_size and isinstance(data.sampler, Sized) else _size(data.dataset)


def _with_own_random_state(source: Iterable[Any], state: RandomState) -> Iterator[Any]:
    """Every reading shuffles and augments alike, whatever numbers the model draws between batches."""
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
    """Of a few values from each sample of the first input, whatever their order."""
    x = next((t for t in tensors(batch.payload) if t.layout == torch.strided and t.ndim and t.numel()), None)
    return 0.0 if x is None else float(float64(x.reshape(len(x), -1)[:, ::97]).abs().nan_to_num(0, 0, 0).sum())


def own_dataset(data: object) -> Samples | None:
    dataset = data.dataset if isinstance(data, DataLoader) else data
    return dataset if isinstance(dataset, Samples) else None


def as_batches(data: Any) -> Iterable[Any]:
    if isinstance(data, (str, os.PathLike)):
        raise DataError(f"the data is the path {data}; open it with nt.images(path, model) or nt.arrays(path, model)")
    if isinstance(data, Samples):
        return data.batches()
    if isinstance(data, (Tensor, np.ndarray)) and data.ndim:  # Iterating would strip the batch axis.
        return [data[start : start + BATCH_SIZE] for start in range(0, len(data), BATCH_SIZE)]
    if isinstance(data, Mapping) or (not isinstance(data, Dataset) and hasattr(data, "edge_index")):
        return [data]
    if isinstance(data, Dataset) or (hasattr(data, "__getitem__") and not isinstance(data, Iterable)):
        return DataLoader(data, BATCH_SIZE)
    if not isinstance(data, Iterable):
        raise DataError(f"the data is a {type(data).__name__}; give a Dataset or an iterable of batches")
    return data
