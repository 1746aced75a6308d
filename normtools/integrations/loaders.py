"""Read a trainer's data without disturbing the trainer."""

import copy
import itertools
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from normtools.data.order import in_random_order
from normtools.data.samples import Samples
from normtools.data.source import as_batches, own_dataset
from normtools.layers.process import GENERATORS

_ENDLESS = 10**7  # A loader that claims more batches than this is as good as endless.
_DEEPEST, _LONGEST_PIPELINE = 5, 32  # How far to look for random generators.
_SHARED = (type, ModuleType, FunctionType, MethodType, partial, Tensor, Samples, Iterator, DataLoader)
Original = TypeVar("Original")


class Batches:
    """A loader that can be read again and again without disturbing the trainer, which may be in the middle of it."""

    def __init__(self, data: Any, prepare: Callable[[Any, int], Any] | None = None) -> None:
        self._data, self._prepare = data, prepare
        self.notes: list[str] = []
        if (own := own_dataset(data)) is not None:
            own.check_now()  # So that bad files show when training starts.
            self.notes = own.notes
        self.length = length_of(as_batches(data))
        self.in_random_order = in_random_order(getattr(data, "base_dataloader", data))

    def __iter__(self) -> Iterator[Any]:
        # Some samplers have a length and yet never end.
        for number, batch in enumerate(itertools.islice(unshared(as_batches(self._data)), self.length)):
            yield self._prepare(batch, number) if self._prepare else batch


def length_of(loader: Any) -> int | None:
    try:
        length = len(loader)
    except (TypeError, NotImplementedError, OverflowError):
        return None
    return length if length < _ENDLESS else None


def unshared(loader: Iterable[Any]) -> Iterable[Any]:
    """With workers, samplers and random generators of its own."""
    loader = getattr(loader, "base_dataloader", loader)  # accelerate's wrapper tells the trainer when it ends.
    if not isinstance(loader, DataLoader):  # It may wrap one, as a prefetcher does.
        inner = {name: unshared(v) for name, v in getattr(loader, "__dict__", {}).items() if isinstance(v, DataLoader)}
        if inner or isinstance(loader, (Iterator, list, tuple)):
            return _twin(loader, inner) if inner else loader
        return cast(Iterable[Any], _with_own_state(loader))
    own: dict[str, Any] = {"persistent_workers": False, "_iterator": None}
    own |= {name: _with_own_state(getattr(loader, name)) for name in ("dataset", "collate_fn")}
    parts = {name: vars(loader).get(name) for name in ("sampler", "batch_sampler", "generator")}
    with suppress(TypeError, RuntimeError):  # One that cannot be copied has to be shared.
        own |= copy.deepcopy(parts, {id(loader.dataset): loader.dataset})
        if getattr(own["batch_sampler"], "even_batches", False):  # accelerate would pad the ranks with repeats.
            vars(own["batch_sampler"])["even_batches"] = False
    twin = _twin(loader, own)
    # Some loaders keep one endless iterator, to spare starting their workers in each epoch.
    kept = [name for name, value in vars(twin).items() if isinstance(value, Iterator)]
    vars(twin).update({name: DataLoader.__iter__(twin) for name in kept})
    return twin


def _twin(original: Original, changes: dict[str, Any]) -> Original:
    """Not copy.copy, since a DataLoader refuses some assignments, and a wrapper may forward its lookups."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original) | changes)
    return twin


def _with_own_state(value: Any, depth: int = 0) -> Any:
    """If it holds random generators, as a dataset, transform or collator may, a copy that leaves those as they are."""
    if is_generator(value):
        return copy.deepcopy(value)
    # A copy's __del__ would close what the original still uses.
    if depth > _DEEPEST or isinstance(value, _SHARED) or hasattr(value, "__del__"):
        return value
    if type(value) in (list, tuple):
        items = [_with_own_state(item, depth + 1) for item in value[:_LONGEST_PIPELINE]]
        return type(value)([*items, *value[len(items) :]]) if any(map(operator.is_not, items, value)) else value
    held = getattr(value, "__dict__", {})
    own = {name: _with_own_state(part, depth + 1) for name, part in held.items()}
    if isinstance(value, IterableDataset):  # It may shuffle its order in place, under the trainer's own iterator.
        own |= {name: copy.copy(part) for name, part in own.items() if _may_be_an_order(part)}
    if all(own[name] is part for name, part in held.items()):
        return value
    try:
        return _twin(value, own)
    except TypeError:  # An extension's class.
        return value


def is_generator(value: object) -> bool:
    return isinstance(value, GENERATORS) or type(value) is random.Random


def _may_be_an_order(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)
