"""Tell whether data comes in random order, and shuffle or draw from data that can be indexed."""

import itertools
import math
import random
from collections.abc import Sized
from typing import Any, NamedTuple

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from normtools.data.batches import Batch
from normtools.data.samples import Samples
from normtools.errors import DataError
from normtools.running.process import same_random_state

_ENDLESS = 10**7  # A loader that claims more batches than this is as good as endless.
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
            "give a Dataset, a tensor, DataLoader(samples, batch_size, shuffle=True), or a number for max_samples"
        )


def distinct_samples(data: object) -> float:
    """Return the most samples that can differ, however many a sampler draws with replacement."""
    if isinstance(data, DataLoader) and data.batch_size and getattr(data.sampler, "replacement", False):
        return len(data.dataset) if isinstance(data.dataset, Sized) else math.inf
    return math.inf


class Resampled(NamedTuple):
    """A loader that reads other indices than the user's does.

    Attributes:
        origins: For each batch, the numbers of the batches that its samples had in the user's loader.
        shuffled: Single samples were shuffled, and not only whole batches.
    """

    loader: DataLoader[Any]
    origins: list[list[int]]
    shuffled: bool


def resampled(loader: object, limit: int | None, shuffle: bool, whole: bool = False) -> Resampled | None:
    """Draw `limit` samples from across a plain DataLoader, and shuffle them. Return None if it stays as it is.

    Under the user's own `collate_fn` or batch sampler, which may rely on neighbours of one size, samples are never
    moved to another batch. With `whole`, such batches also keep their size.
    """
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    # Another sampler may draw random numbers or never end, so it is asked only where a part must stand for all.
    in_order = loader.batch_size and type(loader.sampler) in (SequentialSampler, DistributedSampler)
    if isinstance(loader.dataset, IterableDataset) or not (in_order or (limit and finite_length(loader))):
        return None
    with same_random_state():
        indices = loader.batch_sampler or ([index] for index in loader.sampler)
        batches = [[(number, i) for i in batch] for number, batch in enumerate(itertools.islice(indices, len(loader)))]
    samples, generator = [sample for batch in batches for sample in batch], random.Random(0)
    size = loader.batch_size if loader.collate_fn is default_collate else None
    if limit and limit < len(samples):
        if size or not whole:
            samples = [samples[i] for i in sorted(generator.sample(range(len(samples)), limit))]
        else:  # The reader stops at the limit, so whole batches are drawn by shuffling them.
            shuffle = True
    elif not shuffle:
        return None
    if size:
        samples = generator.sample(samples, len(samples)) if shuffle else samples
        batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    else:
        batches = [list(own) for _, own in itertools.groupby(samples, lambda sample: sample[0])]
    if shuffle or not loader.batch_sampler:
        generator.shuffle(batches)
    origins = [[number for number, _ in batch] for batch in batches]
    return Resampled(_reading(loader, [[i for _, i in batch] for batch in batches]), origins, bool(shuffle and size))


def drawn(batches: list[Batch], limit: int, whole: bool) -> list[Batch]:
    """Return `limit` random samples, each in a part of its own batch. Or else all the batches, in random order."""
    generator, starts = random.Random(0), [0, *itertools.accumulate(batch.samples for batch in batches)]
    if starts[-1] <= limit:
        return batches
    if whole or not all(batch.sliceable for batch in batches):
        return generator.sample(batches, len(batches))
    chosen = set(generator.sample(range(starts[-1]), limit))
    rows = ([i - start for i in range(start, end) if i in chosen] for start, end in itertools.pairwise(starts))
    return [batch.take(own) for batch, own in zip(batches, rows, strict=True) if own]


def _reading(loader: DataLoader[Any], batches: list[list[int]]) -> DataLoader[Any]:
    """Return a loader like this one that reads these indices."""
    workers = ("num_workers", "collate_fn", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    options = {name: getattr(loader, name) for name in workers}
    if loader.batch_sampler is None:  # Each item of its dataset is a batch.
        return DataLoader(loader.dataset, None, sampler=[index for (index,) in batches], **options)
    return DataLoader(loader.dataset, batch_sampler=batches, **options)


def finite_length(loader: Any) -> int | None:
    """Return the number of batches, if the data has one."""
    try:
        length = len(loader)
    except (TypeError, NotImplementedError, OverflowError):
        return None
    return length if length < _ENDLESS else None


def _shuffles(sampler: object) -> bool:
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    # Batch samplers hold the one that decides the order. Those that regroup its samples have other classes.
    if type(sampler).__name__ in ("BatchSampler", "BatchSamplerShard"):
        return _shuffles(getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None)))
    return isinstance(sampler, _RANDOM)
