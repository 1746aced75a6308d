"""The batch-by-batch estimators, which reproduce what training, `update_bn` and PreciseBN compute."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normtools.calibration.guard import Blender, Rule
from normtools.calibration.stored import StoredStatistics
from normtools.engine.communicator import Communicator
from normtools.engine.moments import Moments, SampleMoments, merge
from normtools.engine.tally import Tally
from normtools.formats.keys import COUNTER
from normtools.layers.catalog import own_tensor

_DEFAULT_MOMENTUM = 0.1  # For frozen layers, which have none.


class AsInTraining(Blender):
    """Makes a site normalise each batch by that batch's own statistics, and keeps a running estimate of them.

    Each batch sets  value = (1 − rate) · value + rate · batch.  The rate is the momentum for `ema`, and 1 / k at the
    k-th batch for `average`. `pooled` takes the tally instead, as PreciseBN does (Wu and Johnson, 2021).

    Attributes:
        steps: The batches that the estimate has counted.
    """

    def __init__(self, layer: StoredStatistics, channels: Sequence[int], rule: Rule, depth: float, method: str) -> None:
        super().__init__(layer, channels, rule, depth)
        self._method, self._value = method, torch.stack(self.stored)
        module = layer.norm.module
        counter = own_tensor(module, COUNTER)
        self._start = int(counter) if method == "ema" and counter is not None else 0
        self._momentum = getattr(module, "momentum", _DEFAULT_MOMENTUM) if method == "ema" else None
        self._seen: Moments | None = None
        self.steps: Tensor = self._value.new_zeros(())
        # The sums of the batches' weights in the estimate, and of their squares.
        self._weight = self._squared_weight = self.steps

    def see(self, samples: SampleMoments) -> None:
        batch = samples.pooled()
        seen = self._seen = batch if self._seen is None else merge([self._seen, batch])
        # Training refuses a single value; here it is normalised with all that has been seen, and does not count.
        usable = samples.sizes.sum() > 1
        self.layer.write([batch.mean.where(usable, seen.mean), batch.var.where(usable, seen.var)], self.channels)
        self.steps = self.steps + usable
        rate = usable.double() * (
            1 / (self._start + self.steps).clamp_min(1) if self._momentum is None else self._momentum
        )
        new = torch.stack([batch.mean, batch.unbiased_var])
        self._value = torch.where(self._value.isfinite(), self._value * (1 - rate) + new * rate, new)
        self._weight = self._weight * (1 - rate) + rate
        self._squared_weight = self._squared_weight * (1 - rate) ** 2 + rate**2

    @property
    def effective_share(self) -> float:
        """The share of the data that counts, by Kish's (Σw)² / Σw². A running average forgets its early batches."""
        if self._method != "ema" or not self._squared_weight:
            return 1.0
        return float(self._weight**2 / self._squared_weight / self.steps)

    def estimate(self, tally: Tally, communicator: Communicator) -> list[Tensor] | None:
        """Return the mean and the variance over all ranks, or None without enough values."""
        if self._method == "pooled":
            return [tally.total.mean, tally.total.unbiased_var] if tally.total.size > 1 else None
        shares = communicator.exchange((float(self.steps), self._value.cpu()))
        if not (steps := sum(steps for steps, _ in shares)):
            return None
        return list(torch.stack([value * own / steps for own, value in shares if own]).sum(0).to(self._value.device))
