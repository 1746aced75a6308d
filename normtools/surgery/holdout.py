"""Keep some samples out of a fit, so that its result can be judged fairly."""

from collections.abc import Iterator

from torch import Tensor

from normtools.data.batches import Batch, count_samples
from normtools.engine.engine import Engine

_ONE_IN = 5
_MOST_SAMPLES = 256
# Each layer's fit builds on all before it, so small steps cost accuracy: up to 5 points on resnet50 with steps of 8.
_STEP_SAMPLES = 256


class Holdout:
    """Iterates over the shuffled batches to fit on. `held` collects the other samples during each reading."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.held: list[Batch] = []
        self.samples = 0

    def __iter__(self) -> Iterator[Batch]:
        self.held, self.samples = [], 0
        for batch in self._engine.steps(joined=_STEP_SAMPLES):
            held = count_samples(self.held)
            due = min((self.samples + held + batch.samples) // _ONE_IN, _MOST_SAMPLES) - held
            if due > 0 and sum(each.nbytes for each in self.held) < self._engine.room:
                if due >= batch.samples:
                    self.held.append(batch)
                    continue
                if batch.sliceable and self._engine.shortcuts.separable:
                    self.held.append(batch.slice(0, due).map(Tensor.clone))
                    batch = batch.slice(due, batch.samples)
            self.samples += batch.samples
            yield batch

    def keep(self) -> list[Batch]:
        """Read the data once more, and return as many of the batches to fit on as there is room for."""
        kept: list[Batch] = []
        room = self._engine.room
        for batch in self:
            if not kept or batch.nbytes <= room:
                kept.append(batch)
                room -= batch.nbytes
        if count_samples(kept) < self.samples:
            self._engine.notes.append(f"Distilling used the {count_samples(kept):,} samples that fit within memory.")
        return kept
