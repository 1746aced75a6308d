"""Keep some samples out of a fit, so that its result can be judged fairly."""

import itertools
from collections.abc import Iterator

import torch

from normtools.data.batches import Batch
from normtools.engine.plan import Engine
from normtools.layers.devices import float64
from normtools.layers.trees import tensors

_ONE_IN = 5
_MOST_SAMPLES = 256


class Holdout:
    """Iterates over the batches to fit on. `held` collects the others during each reading."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._reading: Iterator[Batch] | None = iter(engine.source)
        self._head = list(itertools.islice(self._reading, _ONE_IN))
        engine.require_data(bool(self._head))
        self.first = self._head[0]
        # With only a few batches, a whole one would be too large a share.
        self._by_sample = len(self._head) < _ONE_IN and self.first.samples >= _ONE_IN and self._independent(self.first)
        self.held: list[Batch] = []
        self.samples = 0

    def __iter__(self) -> Iterator[Batch]:
        self.held, self.samples = [], 0
        batches = self._engine.source if self._reading is None else itertools.chain(self._head, self._reading)
        self._reading = None
        period = len(self._head) if len(self._head) > 1 else _ONE_IN
        for position, batch in enumerate(batches, 1):
            room = sum(held.samples for held in self.held) < _MOST_SAMPLES
            if (
                self._by_sample
                and batch.sliceable
                and (cut := batch.samples - batch.samples // _ONE_IN) < batch.samples
            ):
                self.held.append(batch.slice(cut, batch.samples))
                batch = batch.slice(0, cut)
            elif not self._by_sample and room and position % period == 0:
                self.held.append(batch)
                continue
            self.samples += batch.samples
            yield batch

    def _independent(self, batch: Batch) -> bool:
        """Whether axis 0 really holds samples: part of the batch gives part of the output."""
        if not batch.sliceable:
            return False
        whole = tensors(self._engine.runner(batch))
        try:
            part = tensors(self._engine.runner(batch.slice(0, 2)))
        except Exception:  # The whole batch ran, so it is the slicing that the model rejects.
            return False
        if not whole or not part or whole[0].ndim == 0 or whole[0][:2].shape != part[0].shape:
            return False
        expected, actual = float64(whole[0][:2]), float64(part[0])
        return bool(torch.dist(expected, actual) <= 1e-2 * expected.norm())
