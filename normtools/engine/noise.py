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
from normtools.engine.moments import Moments, merge, per_sample, widened
from normtools.reports.statistics import DEFAULT_EPS

_GOLDEN = (math.sqrt(5) - 1) / 2
_MOST_WAITING = 64
_LEAST_FOR_KERNEL = 32  # From so many positions on, a call of the CPU kernel for each sample is the quickest way.


class SampleNoise:
    """How the samples at one site differ from each other.

    Args:
        dense: Look at the first so many samples, and then at the k-th with a chance of `dense` / k. Each stands for
            those that were passed over, so sorted data gives the same estimate as shuffled data.

    Attributes:
        samples: How many have reached the site.
    """

    def __init__(self, eps: float | None, dense: float = math.inf) -> None:
        self._eps, self._dense = eps or DEFAULT_EPS, dense
        self.samples = self._committed_samples = 0
        self._centre: Tensor | None = None
        self._waiting: list[tuple[Tensor, Tensor]] = []  # Means and variances, with a row for each of `_weights`.
        self._weights: list[float] = []
        self._spread: Moments | None = None
        self._committed: Moments | None = None

    def add(self, x: Tensor, mask: Tensor | None, samples: int) -> None:
        # The nodes of a batch of graphs do not divide evenly; equal runs of them stand in for the graphs.
        samples = min(samples, len(x))
        run, chosen = len(x) // samples, self._choose(samples)
        parts = [slice(row * run, (row + 1) * run) for row in chosen]
        self._weights += chosen.values()
        if x.is_cpu and mask is None and run * x[0, 0].numel() >= _LEAST_FOR_KERNEL:
            self._waiting += [torch.batch_norm_update_stats(widened(x[part]), None, None, 0.0) for part in parts]
        elif parts:
            real = None if mask is None else _rows(mask, parts)
            self._waiting.append(per_sample(_rows(x, parts), real, len(parts)))
        if len(self._weights) > _MOST_WAITING:
            self._sum_up()

    def commit(self) -> None:
        self._sum_up()
        self._committed, self._committed_samples = self._spread, self.samples

    def reset(self) -> None:
        """Forget what has been added since `commit`."""
        self._waiting, self._weights = [], []
        self._spread, self.samples = self._committed, self._committed_samples
        if self._spread is None:
            self._centre = None

    def of_one_sample(self, total: Moments) -> float:
        """The noise, given the moments of all the data."""
        return _noise([self._squares(total)])

    def pooled(self, total: Moments, communicator: Communicator) -> tuple[float, int]:
        """The noise and the number of samples over all ranks."""
        shares = communicator.exchange(self._squares(total))
        return _noise(shares), sum(samples for _, samples in shares)

    def _choose(self, samples: int) -> dict[int, float]:
        """The rows to look at, with their weights. Steps of the golden ratio fall in with no period of the data."""
        first, self.samples = self.samples + 1, self.samples + samples
        weights = {row: max((first + row) / self._dense, 1.0) for row in range(samples)}
        return {row: weight for row, weight in weights.items() if (first + row) * _GOLDEN % 1 * weight < 1}

    def _sum_up(self) -> None:
        """μ is not known yet, so this sums about a centre c: d = m − c, s = v + d², and s + d for their covariance."""
        if not self._waiting:
            return
        mean, var = (torch.vstack(column).double() for column in zip(*self._waiting, strict=True))
        weights, self._weights = self._weights, []
        if self._centre is None:
            self._centre = mean.mean(0)
        offset = mean - self._centre
        square = var + offset.square()
        values = torch.cat([offset, square, square + offset], 1)
        shares = values.new_tensor(weights)[:, None] / sum(weights)
        average = (shares * values).sum(0)
        spread = Moments(sum(weights), average, (shares * (values - average).square()).sum(0))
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


def _rows(tensor: Tensor, parts: Sequence[slice]) -> Tensor:
    """Not by a list of indices, whose copy to a GPU would make the host wait."""
    whole = tensor[parts[0].start : parts[-1].stop]
    adjacent = len(whole) == len(parts) * (parts[0].stop - parts[0].start)
    return whole if adjacent else torch.cat([tensor[part] for part in parts])


def _noise(shares: Sequence[tuple[float, int]]) -> float:
    """With Bessel's correction."""
    return math.sqrt(sum(square * n for square, n in shares) / max(sum(n for _, n in shares) - 1, 1))
