"""The user's data as a stream of batches that can be read again."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from normtools.data.batches import Batch, Caller
from normtools.data.samples import BATCH_SIZE, Samples, require_positive
from normtools.errors import DataError
from normtools.layers.state import RandomState
from normtools.layers.trees import map_tensors, tensors


class Feed:
    """Reads the data, up to a cap, as often as an operation needs.

    Attributes:
        cache_limit: Keep the batches for later readings if they fit in this many bytes.
        samples: How many samples the latest reading has given; `batches` likewise.
        expected: The number of samples, if it is known beforehand.
        masks: The names of the masks seen.
        repeatable: No reading has differed from the first.
    """

    def __init__(self, data: Any, caller: Caller, max_samples: int | None = None) -> None:
        require_positive("max_samples", max_samples)
        self._source, self._caller, self._max_samples = _iterable(data), caller, max_samples
        self._stable = isinstance(self._source, (list, tuple, DataLoader))
        self._cache: list[Batch] | None = None
        self._random: RandomState | None = None
        self._checksum: float | None = None
        self.own = _own_dataset(data)
        self.cache_limit = self.samples = self.batches = 0
        self.masks: set[str] = set()
        self.repeatable = True
        sized = data.dataset if isinstance(data, DataLoader) else data
        size = len(sized) if isinstance(sized, (Dataset, Tensor)) and isinstance(sized, Sized) else None
        self.expected = min(filter(None, (size, max_samples)), default=None)

    @property
    def notes(self) -> list[str]:
        return self.own.notes if self.own is not None else []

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
        else:
            self._random.restore()  # The same shuffle and augmentation as before.
        kept: list[Batch] = []
        size, checksum = 0, 0.0
        for batch in self._read():
            size += batch.nbytes
            if size <= self.cache_limit:
                kept.append(batch)
            else:
                kept.clear()
            if self.cache_limit and (inputs := tensors(batch.payload)) and inputs[0].numel():
                corners = inputs[0].reshape(-1, inputs[0].numel() // max(len(inputs[0]), 1))[:, ::97]
                checksum += float(corners.double().abs().nan_to_num(0, 0, 0).sum())
            yield batch
        self._cache = kept if size <= self.cache_limit else None
        if self._checksum is None:
            self._checksum = checksum
        self.repeatable &= abs(checksum - self._checksum) <= 1e-9 * self._checksum
        self.expected = self.samples

    def _read(self) -> Iterator[Batch]:
        self.samples = self.batches = 0
        for index, raw in enumerate(self._source):
            batch = self._caller.adapt(index, raw)
            if self._max_samples and batch.sliceable:
                batch = batch.slice(0, self._max_samples - self.samples)
            if not batch.samples:
                continue
            if not self._stable:  # A generator may refill one buffer while we still hold it.
                payload, masks, labels = map_tensors(torch.clone, (batch.payload, batch.masks, batch.labels))
                batch = replace(batch, payload=payload, masks=masks, labels=labels)
            self.samples, self.batches = self.samples + batch.samples, self.batches + 1
            self.masks.update(batch.masks)
            yield batch
            if self._max_samples and self.samples >= self._max_samples:
                return


def _own_dataset(data: object) -> Samples | None:
    dataset = data.dataset if isinstance(data, DataLoader) else data
    return dataset if isinstance(dataset, Samples) else None


def _iterable(data: Any) -> Iterable[Any]:
    if isinstance(data, (str, os.PathLike)):
        raise DataError(f"the data is the path {data}; open it with nt.images(path, model) or nt.arrays(path, model)")
    if isinstance(data, Samples):
        return DataLoader(data, data.batch_size, sampler=data.shuffled(len(data)), collate_fn=data.collate)
    if isinstance(data, (Tensor, np.ndarray)) and data.ndim:  # Iterating would strip the batch axis.
        return [data[start : start + BATCH_SIZE] for start in range(0, len(data), BATCH_SIZE)]
    if isinstance(data, Mapping):
        return [data]
    if isinstance(data, Dataset) or (hasattr(data, "__getitem__") and not isinstance(data, Iterable)):
        return DataLoader(data, BATCH_SIZE)
    if not isinstance(data, Iterable):
        raise DataError(f"the data is a {type(data).__name__}; give a Dataset or an iterable of batches")
    return data
