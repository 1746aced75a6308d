"""The batch-by-batch estimators, which reproduce what training, `update_bn` and PreciseBN compute."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from normtools.data.batches import Batch
from normtools.engine.communicator import Communicator
from normtools.engine.engine import Engine
from normtools.engine.moments import Moments, merge
from normtools.engine.observers import Observers, SamplingObserver
from normtools.engine.sites import Site
from normtools.formats.keys import COUNTER
from normtools.layers.catalog import own_tensor

_DEFAULT_MOMENTUM = 0.1  # For frozen layers, which have none.


class Estimate:
    """One site's running estimate, as a float64 stack of mean and variance.

    Each batch sets  value = (1 − rate) · value + rate · batch.  The rate is the momentum for `ema`, and 1 / k at the
    k-th batch for `average`. `pooled` merges the moments instead, as PreciseBN does (Wu and Johnson, 2021).
    """

    def __init__(self, observer: SamplingObserver, method: str) -> None:
        self.observer, self._method = observer, method
        self._value = torch.stack(observer.stored)
        module = observer.layer.norm.module
        counter = own_tensor(module, COUNTER)
        self._start = int(counter) if method == "ema" and counter is not None else 0
        self._momentum = getattr(module, "momentum", _DEFAULT_MOMENTUM) if method == "ema" else None
        self.steps: Tensor = self._value.new_zeros(())
        # The sums of the batches' weights in the estimate, and of their squares.
        self._weight = self._squared_weight = self.steps

    def add(self, moments: Moments) -> None:
        moments = self.observer.use_batch(moments)
        # A single value has no variance. Arithmetic rather than a branch, which would make a GPU wait.
        usable = (self.steps.new_ones(()) * moments.size > 1).double()
        self.steps = self.steps + usable
        rate = usable / (self._start + self.steps).clamp_min(1) if self._momentum is None else usable * self._momentum
        new = torch.stack([moments.mean, moments.unbiased_var])
        self._value = torch.where(self._value.isfinite(), self._value * (1 - rate) + new * rate, new)
        self._weight = self._weight * (1 - rate) + rate
        self._squared_weight = self._squared_weight * (1 - rate) ** 2 + rate**2

    @property
    def effective_share(self) -> float:
        """Of the data, by Kish's formula (Σw)² / Σw². A running average forgets all but its last few batches."""
        if self._method != "ema" or not self._squared_weight:
            return 1.0
        return float(self._weight**2 / self._squared_weight / self.steps)

    def result(self, communicator: Communicator) -> list[Tensor] | None:
        """The estimate over all ranks, or None without enough values."""
        device = self._value.device
        total = self.observer.total = communicator.merged(self.observer.total)
        if self._method == "pooled":
            return [total.mean, total.unbiased_var] if total is not None and total.size > 1 else None
        shares = communicator.exchange((float(self.steps), self._value.cpu()))
        if not (used := [Moments(steps, value.flatten(), value.flatten()) for steps, value in shares if steps]):
            return None
        return list(merge(used).mean.to(device).view(2, -1))


def estimate(
    engine: Engine, observers: Observers[SamplingObserver], method: str, batches: Iterable[Batch]
) -> dict[Site, Estimate]:
    estimates: dict[Site, Estimate] = {}

    def at(site: Site) -> Estimate:
        if site not in estimates:
            estimates[site] = Estimate(observers[site], method)
        return estimates[site]

    rest = iter(batches)
    first = list(itertools.islice(rest, 1))  # Reading it may run the model, which a pass must not be watching.
    batches = itertools.chain(first, rest)
    engine.each_batch(observers, batches, lambda site, moments: at(site).add(moments), "Recalibrating")
    engine.require_data(bool(first))
    return {site: at(site) for site in engine.communicator.union(estimates)}
