"""Shuffle samples through a buffer, and deal them out in batches of the size that suits the model."""

import math
import random
from collections.abc import Callable, Iterable, Iterator

from normtools.data.batches import Batch, gather

StepSize = Callable[[Batch], int | None]  # Samples like this batch's for one forward, or None if it must stay whole.


def mixed(batches: Iterable[Batch], step_size: StepSize, buffer_bytes: float, seed: int = 0) -> Iterator[Batch]:
    """Yield the samples in seeded random order. The buffer holds at least one step, so tiny batches are joined."""
    generator, buffer = random.Random(seed), list[Batch]()
    nbytes, steps = 0, 0.0
    for batch in batches:
        buffer.append(batch)
        nbytes, steps = nbytes + batch.nbytes, steps + batch.samples / (step_size(batch) or batch.samples)
        if nbytes >= buffer_bytes and steps > 1 - 1e-9:
            yield from _dealt(buffer, step_size, generator)
            buffer, nbytes, steps = [], 0, 0.0
    yield from _dealt(buffer, step_size, generator)


def _dealt(buffer: list[Batch], step_size: StepSize, generator: random.Random) -> Iterator[Batch]:
    steps: list[Batch | list[tuple[Batch, int]]] = []
    alike: dict[tuple[object, int], list[tuple[Batch, int]]] = {}
    for batch in buffer:
        if size := step_size(batch):
            alike.setdefault((batch.layout, size), []).extend((batch, row) for row in range(batch.samples))
        else:
            steps.append(batch)
    for (_, size), rows in alike.items():
        generator.shuffle(rows)
        parts = math.ceil(len(rows) / size)
        steps += [rows[part::parts] for part in range(parts)]
    generator.shuffle(steps)
    for step in steps:
        yield step if isinstance(step, Batch) else gather(step)
