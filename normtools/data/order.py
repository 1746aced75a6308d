"""Tell whether data comes in random order, and put a loader that reads by index into one."""

import itertools
import math
import random
from collections.abc import Sized
from typing import Any, NamedTuple

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from normtools.data.samples import Samples
from normtools.errors import DataError

_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def in_random_order(data: object) -> bool:
    """Return whether any first part of the data is a fair sample. A stream says so by an attribute of this name."""
    if isinstance(data, Samples) or getattr(data, "in_random_order", None) is True:
        return True
    if not isinstance(data, DataLoader):
        return False
    # A loader that does no batching of its own shuffles whole batches, and those may be runs of sorted data.
    batches = data.sampler if data.batch_sampler is None else data.batch_sampler
    return not isinstance(batches, (*_RANDOM, DistributedSampler)) and _shuffles(batches)


def require_random_order(data: object) -> None:
    if not (in_random_order(data) or (isinstance(data, (list, tuple)) and not data)):
        raise DataError(
            "max_samples auto reads only the first part of the data, which is not known to be in random order; "
            "give DataLoader(samples, batch_size, shuffle=True), nt.images or nt.arrays, or a number for max_samples"
        )


def distinct_samples(data: object) -> float:
    """Return the most samples that can differ, however many a sampler draws with replacement."""
    if isinstance(data, DataLoader) and data.batch_size and getattr(data.sampler, "replacement", False):
        return len(data.dataset) if isinstance(data.dataset, Sized) else math.inf
    return math.inf


class Reordered(NamedTuple):
    """A loader in seeded random order.

    Attributes:
        origins: For each batch, the numbers of the batches that its samples had in the user's loader.
        by_sample: Single samples were shuffled, and not only whole batches.
    """

    loader: DataLoader[Any]
    origins: list[list[int]]
    by_sample: bool


def reordered(loader: object, limit: int | None) -> Reordered | None:
    """Shuffle the first `limit` samples of a plain DataLoader that reads in order. Return None for any other data.

    Batches stay whole under the user's own `collate_fn`, which may rely on neighbours of one size.
    """
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__ or not loader.batch_size:
        return None
    if type(loader.sampler) not in (SequentialSampler, DistributedSampler) or in_random_order(loader):
        return None
    numbered = ((number, index) for number, batch in enumerate(loader.batch_sampler or ()) for index in batch)
    samples, size = list(itertools.islice(numbered, limit)), loader.batch_size
    generator, by_sample = random.Random(0), loader.collate_fn is default_collate
    if by_sample:
        generator.shuffle(samples)
    batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    generator.shuffle(batches)
    workers = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    indices = [[index for _, index in batch] for batch in batches]
    shuffled = DataLoader(loader.dataset, batch_sampler=indices, **{name: getattr(loader, name) for name in workers})
    return Reordered(shuffled, [[number for number, _ in batch] for batch in batches], by_sample)


def _shuffles(sampler: object) -> bool:
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    # Batch samplers hold the one that decides the order. Those that regroup its samples have other classes.
    if type(sampler).__name__ in ("BatchSampler", "BatchSamplerShard"):
        return _shuffles(getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None)))
    return isinstance(sampler, _RANDOM)
