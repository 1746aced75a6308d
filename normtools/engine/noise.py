"""Sampling error: how far statistics measured on n samples lie from those of endless data.

The positions within a sample are not independent, so the unit is the whole sample. Let a channel have the mean μ and
the variance σ² over all the data, and the mean m and variance v within one sample. That sample's own estimates are
m and q = v + (m − μ)². Distances are in deviations for means, and in log deviations for variances, so by the delta
method (d log σ = dσ² / 2σ²) one sample lies at

    noise² = the mean over channels of  Var(m) / σ² + Var(q) / 4σ⁴,

and the mean of n independent samples at noise / √n. A sample of w positions has that weight in the statistics, so it
has the weight w² in these variances, and n is the effective number (Σw)² / Σw² (Kish, 1965).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.engine.communicator import Communicator
from normtools.engine.moments import Moments, merge, per_sample, widened
from normtools.layers.devices import float64
from normtools.reports.statistics import DEFAULT_EPS

_MOST_WAITING = 128
_PerSample = tuple[Tensor, Tensor, Tensor]


class _Sums(NamedTuple):
    """`spread` has the size Σw², and `positions` is Σw."""

    spread: Moments
    positions: Tensor


class SampleNoise:
    """How the samples at one site differ from each other."""

    def __init__(self, eps: float | None) -> None:
        self._eps = eps or DEFAULT_EPS
        self._centre: Tensor | None = None
        self._waiting: list[_PerSample] = []
        self._sums: _Sums | None = None
        self._committed: _Sums | None = None

    def add(self, mean: Tensor, var: Tensor, sizes: Tensor) -> None:
        """With a row for each sample."""
        self._waiting.append((mean, var, sizes))
        if len(self._waiting) * len(mean) >= _MOST_WAITING:
            self._sum_up()

    def commit(self) -> None:
        self._sum_up()
        self._committed = self._sums

    def reset(self) -> None:
        """Forget what has been added since `commit`."""
        self._waiting, self._sums = [], self._committed
        if self._sums is None:
            self._centre = None

    def pooled(self, total: Moments, communicator: Communicator) -> tuple[float, float]:
        """The noise and the effective number of samples over all ranks, given the moments of all the data."""
        squares, weight, positions = map(sum, zip(*communicator.exchange(self._squares(total)), strict=True))
        if not weight:
            return 0.0, 0.0
        samples = positions**2 / weight
        return math.sqrt(squares / weight * samples / max(samples - 1, 1)), samples  # With Bessel's correction.

    def _sum_up(self) -> None:
        """μ is not known yet, so this sums about a centre c: d = m − c, s = v + d², and s + d for their covariance."""
        if not self._waiting:
            return
        mean, var, sizes = (float64(torch.cat(column)) for column in zip(*self._waiting, strict=True))
        if self._centre is None:
            self._centre = mean.mean(0)
        offset = mean - self._centre
        square = var + offset.square()
        values = torch.cat([offset, square, square + offset], 1)
        weight = sizes.square().sum()
        shares = sizes.square() / weight.clamp_min(1)
        average = shares @ values
        new = _Sums(Moments(weight, average, shares @ values.sub_(average).square_()), sizes.sum())
        if old := self._sums:
            new = _Sums(merge([new.spread, old.spread]), new.positions + old.positions)
        self._waiting, self._sums = [], new

    def _squares(self, total: Moments) -> tuple[float, float, float]:
        """The weighted sum of the samples' squared distances from `total`, Σw² and Σw."""
        self._sum_up()
        if self._sums is None or self._centre is None:
            return 0.0, 0.0, 0.0
        spread, positions = self._sums
        (mean_d, mean_s, _), (var_d, var_s, var_sum) = spread.mean.chunk(3), spread.var.chunk(3)
        gap, covariance = total.mean - self._centre, (var_sum - var_d - var_s) / 2
        # With g = μ − c:  m − μ = d − g,  and  q = s − 2gd + g².
        mean_q = mean_s - 2 * gap * mean_d + gap.square()
        var_q = (var_s - 4 * gap * covariance + 4 * gap.square() * var_d).clamp_min(0)
        of_mean, of_var = var_d + (mean_d - gap).square(), var_q + (mean_q - total.var).square()
        var = total.var + self._eps
        square = (of_mean / var + of_var / (4 * var.square())).mean()
        return float(square * spread.size), float(spread.size), float(positions)


def sample_moments(x: Tensor, mask: Tensor | None, samples: int, lengths: Tensor | None) -> _PerSample:
    """The mean, variance and size of each sample, also where steps or nodes have been flattened into axis 0.

    The steps may then have come first, as in (T, N). Rows of one sample are alike, so the true grouping varies more.
    """
    samples = min(samples, len(x))
    if lengths is not None:
        groupings = [_by_owner(x, owners, len(lengths)) for owners in _owners(lengths, len(x))]
    elif spare := len(x) % samples:  # The edges of graphs do not divide evenly; equal runs of them stand in.
        return _in_runs(x[:-spare], None if mask is None else mask[:-spare], samples)
    elif samples in (1, len(x)):
        return _in_runs(x, mask, samples)
    else:
        turned = _by_sample(x, samples), None if mask is None else _by_sample(mask, samples)
        groupings = [_in_runs(x, mask, samples), _in_runs(*turned, samples)]
    best = torch.stack([_between(*grouping) for grouping in groupings]).argmax()[None]
    mean, var, sizes = (torch.stack(column).index_select(0, best)[0] for column in zip(*groupings, strict=True))
    return mean, var, sizes


def _in_runs(x: Tensor, mask: Tensor | None, samples: int) -> _PerSample:
    mean, var = per_sample(x, mask, samples)
    if mask is None:
        return mean, var, mean.new_full((samples,), x.numel() // x.shape[1] // samples)
    return mean, var, mask.reshape(samples, -1).sum(1).to(mean)


def _by_sample(time_first: Tensor, samples: int) -> Tensor:
    return torch.unflatten(time_first, 0, (-1, samples)).transpose(0, 1).flatten(0, 1)


def _owners(lengths: Tensor, rows: int) -> list[Tensor]:
    """The sample of each row: if they follow each other, if steps come first, and if they are sorted for that too."""

    def in_turn(lengths: Tensor) -> tuple[Tensor, Tensor]:
        owners = torch.repeat_interleave(lengths, output_size=rows)
        steps = torch.arange(rows, device=lengths.device) - (lengths.cumsum(0) - lengths)[owners]
        return owners, owners[steps.argsort(stable=True)]

    return [*in_turn(lengths), in_turn(lengths.sort(descending=True).values)[1]]


def _by_owner(x: Tensor, owners: Tensor, samples: int) -> _PerSample:
    x = widened(x)
    sizes = x.new_zeros(samples).index_add_(0, owners, x.new_ones(len(x)))

    def averaged(values: Tensor) -> Tensor:
        return x.new_zeros(samples, x.shape[1]).index_add_(0, owners, values) / sizes.clamp_min(1)[:, None]

    mean = averaged(x)
    return mean, averaged((x - mean[owners]).square_()), sizes


def _between(mean: Tensor, var: Tensor, sizes: Tensor) -> Tensor:
    """The share of the variance that lies between the samples, summed over the channels."""
    shares = (sizes / sizes.sum().clamp_min(1))[:, None]
    between = (shares * (mean - (shares * mean).sum(0)).square()).sum(0)
    return (between / (between + (shares * var).sum(0) + DEFAULT_EPS)).sum()
