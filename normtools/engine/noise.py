"""Sampling error: how far statistics measured on n samples lie from those of endless data.

The positions within a sample are not independent, so the unit is the whole sample. Let a channel have the mean μ and
the variance σ² over all the data, and the mean m and variance v within one sample. That sample's own estimates are
m and q = v + (m − μ)². Distances are in deviations for means, and in log deviations for variances, so by the delta
method (d log σ = dσ² / 2σ²) one sample lies at

    noise² = the mean over channels of  Var(m) / σ² + Var(q) / 4σ⁴,

and the mean of n independent samples at noise / √n.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from normtools.engine.communicator import Communicator
from normtools.engine.moments import Moments, merge, per_sample
from normtools.layers.devices import float64
from normtools.reports.statistics import DEFAULT_EPS

_MOST_WAITING = 128


class SampleNoise:
    """How the samples at one site differ from each other.

    Attributes:
        samples: How many have reached the site.
    """

    def __init__(self, eps: float | None) -> None:
        self._eps = eps or DEFAULT_EPS
        self.samples = 0
        self._centre: Tensor | None = None
        self._waiting: list[tuple[Tensor, Tensor]] = []
        self._spread: Moments | None = None
        self._committed: Moments | None = None

    def add(self, mean: Tensor, var: Tensor) -> None:
        """With a row for each sample."""
        self._waiting.append((mean, var))
        self.samples += len(mean)
        if self.samples - (self._spread.size if self._spread else 0) >= _MOST_WAITING:
            self._sum_up()

    def commit(self) -> None:
        self._sum_up()
        self._committed = self._spread

    def reset(self) -> None:
        """Forget what has been added since `commit`."""
        self._waiting = []
        self._spread, self.samples = self._committed, int(self._committed.size) if self._committed else 0
        if self._spread is None:
            self._centre = None

    def of_one_sample(self, total: Moments) -> float:
        """The noise, given the moments of all the data."""
        return _noise([self._squares(total)])

    def pooled(self, total: Moments, communicator: Communicator) -> tuple[float, int]:
        """The noise and the number of samples over all ranks."""
        shares = communicator.exchange(self._squares(total))
        return _noise(shares), sum(samples for _, samples in shares)

    def _sum_up(self) -> None:
        """μ is not known yet, so this sums about a centre c: d = m − c, s = v + d², and s + d for their covariance."""
        if not self._waiting:
            return
        mean, var = (float64(torch.cat(column)) for column in zip(*self._waiting, strict=True))
        if self._centre is None:
            self._centre = mean.mean(0)
        offset = mean - self._centre
        square = var + offset.square()
        values = torch.cat([offset, square, square + offset], 1)
        average = values.mean(0)
        spread = Moments(len(values), average, values.sub_(average).square_().mean(0))
        self._waiting, self._spread = [], merge([spread, self._spread]) if self._spread else spread

    def _squares(self, total: Moments) -> tuple[float, int]:
        """The mean of the samples' squared distances from `total`, and their number."""
        self._sum_up()
        if self._spread is None or self._centre is None:
            return 0.0, 0
        (mean_d, mean_s, _), (var_d, var_s, var_sum) = self._spread.mean.chunk(3), self._spread.var.chunk(3)
        gap, covariance = total.mean - self._centre, (var_sum - var_d - var_s) / 2
        # With g = μ − c:  m − μ = d − g,  and  q = s − 2gd + g².
        mean_q = mean_s - 2 * gap * mean_d + gap.square()
        var_q = (var_s - 4 * gap * covariance + 4 * gap.square() * var_d).clamp_min(0)
        of_mean, of_var = var_d + (mean_d - gap).square(), var_q + (mean_q - total.var).square()
        var = total.var + self._eps
        return float((of_mean / var + of_var / (4 * var.square())).mean()), self.samples


def sample_moments(x: Tensor, mask: Tensor | None, samples: int) -> tuple[Tensor, Tensor]:
    """The mean and variance within each sample, also where steps or nodes have been flattened into axis 0."""
    samples = min(samples, len(x))
    if spare := len(x) % samples:  # The nodes of graphs do not divide evenly; equal runs of them stand in.
        return per_sample(x[:-spare], None if mask is None else mask[:-spare], samples)
    mean, var = per_sample(x, mask, samples)
    if mask is not None or samples in (1, len(x)):
        return mean, var
    # The steps may have come first, as in (T, N). Rows of one sample are alike, so the true grouping varies more.
    other_mean, other_var = per_sample(x.unflatten(0, (-1, samples)).transpose(0, 1).flatten(0, 1), None, samples)
    time_first = _between(other_mean, other_var) > _between(mean, var)
    return torch.where(time_first, other_mean, mean), torch.where(time_first, other_var, var)


def _between(mean: Tensor, var: Tensor) -> Tensor:
    """The share of the variance that lies between the samples, summed over the channels."""
    between = (mean - mean.mean(0)).square().mean(0)
    return (between / (between + var.mean(0) + DEFAULT_EPS)).sum()


def _noise(shares: Sequence[tuple[float, int]]) -> float:
    """With Bessel's correction."""
    return math.sqrt(sum(square * n for square, n in shares) / max(sum(n for _, n in shares) - 1, 1))
