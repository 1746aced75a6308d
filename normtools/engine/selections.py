"""Follow the copies that a supernet makes when it picks some of a layer's statistics by a mask or an index."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from normtools.layers.operators import BatchNormCall, storage_of

_SELECTING = {"__getitem__", "index", "index_select", "masked_select", "gather", "take"}
_COPYING = {"clone", "contiguous", "to", "float", "type_as"}


class _Copy(NamedTuple):
    source: Tensor
    entries: Tensor


class Selections:
    """Remembers which channels each copy of these statistics holds."""

    def __init__(self, statistics: Sequence[Tensor]) -> None:
        self._statistics = {storage_of(t): t for t in reversed(statistics)}
        self._copies: WeakKeyDictionary[Any, _Copy] = WeakKeyDictionary()

    def source(self, tensor: Tensor) -> Tensor | None:
        """Return the statistic that this tensor is a copy from."""
        storage = storage_of(tensor) if self._copies else None
        return self._copies[storage].source if storage is not None and storage in self._copies else None

    def follow(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: object) -> None:
        """Record the result of an operation if it copies watched statistics, and forget a copy that it changes."""
        changes = name.endswith("_") and not name.endswith("__")
        if not (changes or name in _SELECTING or name in _COPYING) or not args or not isinstance(args[0], Tensor):
            return
        if changes:
            if self.source(args[0]) is not None:
                del self._copies[storage_of(args[0])]
            return
        source = self._statistics.get(storage_of(args[0]), self.source(args[0]))
        if source is None or not isinstance(result, Tensor) or result.ndim != 1:
            return
        if (storage := storage_of(result)) is not None and storage is not storage_of(args[0]):
            entries = self._entries(args[0], source)
            self._copies[storage] = _Copy(source, func(entries, *args[1:], **kwargs) if name in _SELECTING else entries)

    def channels(self, call: BatchNormCall, statistics: Sequence[Tensor]) -> Sequence[int] | None:
        """Return the channels, if the call's mean and variance are copies of the same ones of these statistics."""
        pairs = list(zip((call.mean, call.var), statistics, strict=True))
        if not all(self.source(part) is whole for part, whole in pairs):
            return None
        ours, others = (self._entries(part, whole).flatten().tolist() for part, whole in pairs)
        if not ours or ours != others or len(set(ours)) < len(ours):
            return None
        run = range(ours[0], ours[0] + len(ours))
        return run if ours == list(run) else tuple(ours)

    def _entries(self, part: Tensor, source: Tensor) -> Tensor:
        if self.source(part) is None:
            known, start = torch.arange(source.numel(), device=source.device), source.storage_offset()
        else:
            known, start = self._copies[storage_of(part)].entries, 0
        return known.clone(memory_format=torch.contiguous_format).as_strided(
            part.shape, part.stride(), part.storage_offset() - start
        )
