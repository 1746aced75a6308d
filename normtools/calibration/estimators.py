"""The batch-by-batch estimators, which reproduce what training, `update_bn` and PreciseBN compute."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from normtools.engine.moments import Moments, merge
from normtools.engine.passes import Engine, Sweep
from normtools.engine.stations import Writer
from normtools.engine.wave import leading
from normtools.formats.keys import COUNTER
from normtools.layers.catalog import own_tensor

_DEFAULT_MOMENTUM = 0.1  # For frozen layers, which have none.


class Estimate:
    """One layer's running estimate, as a float64 stack of mean and variance."""

    def __init__(self, writer: Writer, method: str) -> None:
        self.writer, self._method = writer, method
        self._value = torch.stack(writer.stored)
        counter = own_tensor(writer.module, COUNTER)
        self._start = int(counter) if method == "ema" and counter is not None else 0
        self._momentum = getattr(writer.module, "momentum", _DEFAULT_MOMENTUM) if method == "ema" else None
        self.steps: Tensor = self._value.new_zeros(())

    def add(self, moments: Moments) -> None:
        moments = self.writer.use_batch(moments)
        # A single value has no variance. Arithmetic rather than a branch, which would make a GPU wait.
        usable = (self.steps.new_ones(()) * moments.size > 1).double()
        self.steps = self.steps + usable
        rate = usable / (self._start + self.steps).clamp_min(1) if self._momentum is None else usable * self._momentum
        new = torch.stack([moments.mean, moments.unbiased_var])
        self._value = torch.where(self._value.isfinite(), self._value * (1 - rate) + new * rate, new)

    def result(self, engine: Engine) -> list[Tensor] | None:
        """The estimate over all ranks, or None without enough values."""
        device = self._value.device
        total = self.writer.total = engine.peers.merged(self.writer.total, device)
        if self._method == "pooled":
            return [total.mean, total.unbiased_var] if total is not None and total.size > 1 else None
        shares = engine.peers.exchange((float(self.steps), self._value.cpu()))
        if not (used := [Moments(steps, value.flatten(), value.flatten()) for steps, value in shares if steps]):
            return None
        return list(merge(used).mean.to(device).view(2, -1))


def estimate(engine: Engine, writers: Sequence[Writer], method: str, sweep: Sweep) -> list[Estimate]:
    """Run all the data once, noting in `sweep` what the first batches gave beforehand."""
    estimates = [Estimate(writer, method) for writer in writers]
    rest = iter(engine.feed)
    sweep.preview = leading(rest)
    sweep.before = engine.predict(sweep.preview)
    batches = itertools.chain(sweep.preview, rest)
    for _ in engine.each_batch(writers, batches, lambda i, moments: estimates[i].add(moments), "Recalibrating"):
        pass
    engine.require_data(bool(sweep.preview))
    return estimates
