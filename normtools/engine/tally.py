"""What a site has received: the moments of all its values, and how whole samples differ from them.

The positions within a sample are not independent, so the unit is the whole sample. Let a channel have the mean μ and
the variance σ² over all the data, and the mean m and variance v within one sample. That sample's own estimates are
m and q = v + (m − μ)². Distances are in deviations for means, and in log deviations for variances, so by the delta
method (d log σ = dσ² / 2σ²) one sample lies at

    noise² = the mean over channels of  Var(m) / σ² + Var(q) / 4σ⁴,

and the mean of n independent samples at noise / √n. A sample of w positions has that weight in the statistics, so it
has the weight w² in these variances, and n is the effective number (Σw)² / Σw² (Kish, 1965).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.engine.moments import Moments, SampleMoments, concatenate, merge, per_sample
from normtools.reports.statistics import DEFAULT_EPS
from normtools.running.devices import float64


class Tally(NamedTuple):
    """Sums over samples, which can be merged across steps and ranks.

    Attributes:
        total: The moments of all values.
        spread: The moments over samples, with the weights w², of m, of r = v + m², and of r + m for their covariance.
    """

    total: Moments
    spread: Moments

    @classmethod
    def of(cls, samples: SampleMoments) -> "Tally":
        raw = samples.var.addcmul(samples.mean, samples.mean)
        values = torch.cat([samples.mean, raw, raw + samples.mean], 1)
        return cls(samples.pooled(), SampleMoments(samples.sizes.square(), values, values.new_zeros(())).pooled())

    @classmethod
    def merged(cls, parts: Sequence["Tally"]) -> "Tally":
        return parts[0] if len(parts) == 1 else cls(*map(merge, zip(*parts, strict=True)))

    def to(self, device: torch.device | str) -> "Tally":
        return Tally(self.total.to(device), self.spread.to(device))

    @property
    def samples(self) -> Tensor:
        """The effective number of samples."""
        return torch.as_tensor(self.total.size**2 / self.spread.size, device=self.total.mean.device)

    def squared_noise(self, var: Tensor) -> Tensor:
        """Return the squared distance of one sample from the whole, for channels of the variance `var`."""
        (mean_m, mean_r, _), (var_m, var_r, var_sum) = self.spread.mean.chunk(3), self.spread.var.chunk(3)
        mu, covariance = self.total.mean, (var_sum - var_m - var_r) / 2
        mean_q = mean_r - 2 * mu * mean_m + mu.square()  # q = r − 2μm + μ²
        var_q = (var_r - 4 * mu * covariance + 4 * mu.square() * var_m).clamp_min(0)
        of_mean, of_var = var_m + (mean_m - mu).square(), var_q + (mean_q - self.total.var).square()
        bessel = self.samples / (self.samples - 1).clamp_min(1)
        return (of_mean / var + of_var / (4 * var.square())).mean() * bessel

    def noise(self, eps: float | None) -> float:
        return math.sqrt(self.squared_noise(self.total.var + (eps or DEFAULT_EPS)))

    def sampling_error(self, eps: float | None, distinct: float) -> float | None:
        """Return how far `total` is likely to be from the moments of endless data, or None below two samples.

        `distinct` is how many samples the data is worth, which a layer that is called twice does not exceed.
        """
        samples = min(float(self.samples), distinct)
        return self.noise(eps) / math.sqrt(samples) if samples > 1 else None


def sample_moments(x: Tensor, mask: Tensor | None, samples: int, lengths: Tensor | None) -> SampleMoments:
    """Return each sample's moments, also where time steps or a graph's nodes have been flattened into axis 0.

    Time may have come first, as in (T, N). Rows of one sample are alike, so the true grouping is the one whose
    samples differ most. The grouping changes only the noise, and never the total.
    """
    samples = min(samples, len(x))
    if samples in (1, len(x)):
        return per_sample(x, mask, samples)
    if lengths is not None and mask is None and x.ndim == 2 and lengths.sum() == len(x):
        groupings = [_by_owner(x, owners, len(lengths)) for owners in _owners(lengths, len(x))]
    elif spare := len(x) % samples:  # The edges of graphs do not divide evenly; equal runs of them stand in.
        runs = ((slice(-spare), samples), (slice(-spare, None), 1))
        return concatenate([per_sample(x[rows], None if mask is None else mask[rows], n) for rows, n in runs])
    else:
        turned = _samples_first(x, samples), None if mask is None else _samples_first(mask, samples)
        groupings = [per_sample(x, mask, samples), per_sample(*turned, samples)]
    best = torch.stack([_share_between(grouping) for grouping in groupings]).argmax()[None]
    return SampleMoments(*(torch.stack(column).index_select(0, best)[0] for column in zip(*groupings, strict=True)))


def _samples_first(time_first: Tensor, samples: int) -> Tensor:
    return torch.unflatten(time_first, 0, (-1, samples)).transpose(0, 1).flatten(0, 1)


def _owners(lengths: Tensor, rows: int) -> list[Tensor]:
    """Return the sample of each row: if samples follow each other, if time comes first, and if they are sorted too."""

    def in_turn(lengths: Tensor) -> tuple[Tensor, Tensor]:
        owners = torch.repeat_interleave(lengths, output_size=rows)
        steps = torch.arange(rows, device=lengths.device) - (lengths.cumsum(0) - lengths)[owners]
        return owners, owners[steps.argsort(stable=True)]

    return [*in_turn(lengths), in_turn(lengths.sort(descending=True).values)[1]]


def _by_owner(x: Tensor, owners: Tensor, samples: int) -> SampleMoments:
    x = float64(x)
    owners = owners.to(x.device)
    sizes = x.new_zeros(samples).index_add_(0, owners, x.new_ones(len(x)))

    def averaged(values: Tensor) -> Tensor:
        return x.new_zeros(samples, x.shape[1]).index_add_(0, owners, values) / sizes.clamp_min(1)[:, None]

    mean = averaged(x)
    return SampleMoments(sizes, mean, averaged((x - mean[owners]).square_()))


def _share_between(samples: SampleMoments) -> Tensor:
    """Return the share of the variance that lies between the samples, summed over the channels."""
    between = samples._replace(var=samples.var.new_zeros(())).pooled().var
    return (between / (samples.pooled().var + DEFAULT_EPS)).sum()
