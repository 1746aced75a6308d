"""A random sample from across a stream of batches, which may be sorted by class."""

import heapq
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from normtools.data.batches import Batch
from normtools.layers.trees import tensors

_RUN = 8  # The last samples are kept in runs, since all samples pass through here.


class Sample:
    """Reservoir sampling: each sample draws a random key, and those with the largest keys stay.

    Args:
        separable: Whether single samples may be taken from batches like the first. If not, whole batches are.
        last: The data is in random order, so keep its last samples. The last wave gives their outputs for nothing.

    Attributes:
        complete: Nothing has been left out.
        nbytes: What it holds.
        scores: The bytes of the predictions that have been made on it.
    """

    def __init__(self, size: int, most_bytes: int, separable: Callable[[Batch], bool], last: bool = False) -> None:
        self._size, self._most_bytes, self._separable, self._last = size, most_bytes, separable, last
        self._random = np.random.default_rng(0)
        self._heap: list[tuple[float, int, Batch]] = []
        self._samples = self.nbytes = self.scores = self._batch_size = 0
        self._least_key = 0.0
        self._positions: list[int] | None = None
        self._batches: list[Batch] | None = None
        self.complete = True

    def add(self, batch: Batch) -> None:
        self._batch_size, self._positions, self._batches = max(self._batch_size, batch.samples), None, None
        separable = self._separable(batch) and batch.sliceable
        if self._last:
            for run in batch.split(_RUN if separable else None):
                self._offer(run.start, run)
            return
        if not separable:
            self._offer(self._random.random(), batch)
            return
        keys = self._random.random(batch.samples)
        self.complete &= batch.samples <= self._size
        for row in map(int, np.argsort(-keys)[: self._size]):
            if keys[row] < self._least_key:
                break
            self._offer(keys[row], batch.slice(row, row + 1).copied())

    def _offer(self, key: float, unit: Batch) -> None:
        if key < self._least_key:
            return
        heapq.heappush(self._heap, (key, unit.start, unit))
        self._samples, self.nbytes = self._samples + unit.samples, self.nbytes + unit.nbytes
        while len(self._heap) > 1 and (
            self._samples - self._heap[0][2].samples >= self._size or self.nbytes > self._most_bytes
        ):
            self._least_key, _, dropped = heapq.heappop(self._heap)
            self._samples, self.nbytes = self._samples - dropped.samples, self.nbytes - dropped.nbytes
            self.complete = False

    def positions(self) -> list[int]:
        """Where in the data each sample of `batches` came from."""
        if self._positions is None:
            units = (unit for group in self._groups() for unit in group)
            self._positions = [unit.start + row for unit in units for row in range(unit.samples)]
        return self._positions

    def batches(self) -> list[Batch]:
        """Samples of one shape, joined to batches no larger than the data's own."""
        if self._batches is None:
            self._batches, start = [], 0
            for index, group in enumerate(self._groups()):
                self._batches.append(replace(self._join(group), index=index, start=start))
                start += self._batches[-1].samples
        return self._batches

    def _join(self, units: list[Batch]) -> Batch:
        """The units become views of the result, so that no sample is held twice."""
        if len(units) == 1:
            return units[0]
        columns = iter(zip(*(tensors(unit.contents) for unit in units), strict=True))
        joined = replace(units[0].map(lambda _: torch.cat(next(columns))), samples=len(units))
        views = {unit.start: replace(joined.slice(row, row + 1), start=unit.start) for row, unit in enumerate(units)}
        self._heap = [(key, start, views.get(start, unit)) for key, start, unit in self._heap]
        units.clear()
        return joined

    def _groups(self) -> list[list[Batch]]:
        alike: dict[object, list[Batch]] = {}
        for _, start, unit in sorted(self._heap, key=lambda entry: entry[1]):
            layout = tuple((t.shape[1:], t.dtype, t.device) for t in tensors(unit.contents))
            single = unit.samples == 1 and unit.sliceable and self._separable(unit)
            alike.setdefault(layout if single else start, []).append(unit)
        size = self._batch_size
        return [units[i : i + size] for units in alike.values() for i in range(0, len(units), size)]
