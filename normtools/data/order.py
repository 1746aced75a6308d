"""Tell whether data comes in random order, so that any first part of it is a fair sample."""

import math
from collections.abc import Iterator, Sized

from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from normtools.data.samples import Samples
from normtools.errors import DataError

_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def in_random_order(data: object) -> bool:
    """Other iterables can vouch for themselves, with an attribute of this name."""
    if isinstance(data, Samples) or getattr(data, "in_random_order", None) is True:
        return True
    if not isinstance(data, DataLoader):
        return False
    # A loader that does no batching of its own shuffles whole batches, and those may be runs of sorted data.
    batches = data.sampler if data.batch_sampler is None else data.batch_sampler
    return not isinstance(batches, (*_RANDOM, DistributedSampler)) and _shuffles(batches)


def require_random_order(data: object) -> None:
    if isinstance(data, Iterator):
        raise DataError(
            "max_samples auto reads the first samples twice, and this data can be read only once; "
            "give a DataLoader that shuffles, or a number for max_samples"
        )
    if not (in_random_order(data) or (isinstance(data, (list, tuple)) and not data)):
        raise DataError(
            "max_samples auto reads only the first part of the data, which is not known to be in random order; "
            "give DataLoader(samples, batch_size, shuffle=True), nt.images or nt.arrays, or a number for max_samples"
        )


def distinct_samples(data: object) -> float:
    """At most, however many a sampler draws with replacement."""
    if isinstance(data, DataLoader) and data.batch_size and getattr(data.sampler, "replacement", False):
        return len(data.dataset) if isinstance(data.dataset, Sized) else math.inf
    return math.inf


def _shuffles(sampler: object) -> bool:
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    # Batch samplers hold the one that decides the order. Those that regroup its samples have other classes.
    if type(sampler).__name__ in ("BatchSampler", "BatchSamplerShard"):
        return _shuffles(getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None)))
    return isinstance(sampler, _RANDOM)
