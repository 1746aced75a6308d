"""Per-channel moments: measured in float32 for each sample, and merged in float64."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.reports.statistics import Statistics
from normtools.running.devices import float64

_CHUNK = 2**20  # Values that a CPU works on at once, so that their deviations stay in its cache.
_PIVOT_STRIDE = 37  # A prime, so that it does not keep meeting one column of a picture.


class Moments(NamedTuple):
    """Count, mean and biased variance.

    `mean` and `var` are (C,). `size` may be a tensor, so that a GPU need not report it to the host.
    """

    size: float | Tensor
    mean: Tensor
    var: Tensor

    @property
    def unbiased_var(self) -> Tensor:
        others = (self.size - 1).clamp_min(1) if isinstance(self.size, Tensor) else max(self.size - 1, 1)
        return self.var * (self.size / others)

    def to(self, device: torch.device | str) -> "Moments":
        size = self.size.to(device) if isinstance(self.size, Tensor) else self.size
        return Moments(size, self.mean.to(device), self.var.to(device))


class SampleMoments(NamedTuple):
    """The moments of single samples in float64, with a row for each."""

    sizes: Tensor
    mean: Tensor
    var: Tensor

    def pooled(self) -> Moments:
        """Return the moments of all the samples together (Chan, Golub and LeVeque, 1979).

        With shares wᵢ = nᵢ / Σ nᵢ:  m = Σ wᵢ mᵢ,  and  v = Σ wᵢ (vᵢ + (mᵢ − m)²).  No squared means are subtracted.
        """
        size = self.sizes.sum()
        shares = self.sizes / size.clamp_min(1)
        mean = shares @ self.mean
        return Moments(size, mean, shares @ (self.mean - mean).square_().add_(self.var))


def concatenate(parts: Sequence[SampleMoments]) -> SampleMoments:
    return parts[0] if len(parts) == 1 else SampleMoments(*map(torch.cat, zip(*parts, strict=True)))


def merge(parts: Sequence[Moments]) -> Moments:
    """Return the moments of several sets of values together."""
    mean, var = (float64(torch.stack(rows)) for rows in ([p.mean for p in parts], [p.var for p in parts]))
    sizes = torch.stack([p.size if isinstance(p.size, Tensor) else mean.new_full((), p.size) for p in parts])
    return SampleMoments(sizes, mean, var).pooled()


def measure(x: Tensor, mask: Tensor | None = None) -> Moments:
    """Return the moments of each channel on axis 1. `mask` has x's shape without that axis."""
    return per_sample(x, mask, len(x)).pooled()


def per_sample(x: Tensor, mask: Tensor | None, samples: int) -> SampleMoments:
    """Return each sample's moments. A sample is an equal run of the rows on axis 0."""
    x = x.movedim(1, -1).reshape(samples, -1, x.shape[1])
    if mask is not None:
        x = float64(x)
        real = mask.reshape(samples, -1, 1).to(x.device)
        sizes = real.sum(1, dtype=torch.float64)
        mean = x.where(real, 0).sum(1) / sizes.clamp_min(1)
        var = (x - mean[:, None]).where(real, 0).square_().sum(1) / sizes.clamp_min(1)
        return SampleMoments(sizes[:, 0], mean, var)
    # Summing about a rough mean keeps float32 accurate far from 0. Tensor.mean adds in a cascade, whereas the CPU
    # kernels of batch_norm drift on flat pictures, and var_mean is twenty times slower.
    pivot = widened(x[:, ::_PIVOT_STRIDE]).mean(1, keepdim=True)
    chunk = max(_CHUNK // x[0].numel() // 2, 1) * 2 if x.is_cpu else samples  # Even, since threads share out samples.
    offset, square = float64(torch.cat(list(map(_about, x.split(chunk), pivot.split(chunk))), 1))
    var = square.addcmul(offset, offset, value=-1).clamp_min_(0)
    return SampleMoments(var.new_full((samples,), x.shape[1]), offset + float64(pivot[:, 0]), var)


def _about(x: Tensor, pivot: Tensor) -> Tensor:
    """Return the first and second moments about the pivot, stacked."""
    deviations = x - pivot
    return torch.stack([deviations.mean(1), deviations.square_().mean(1)])


def widened(x: Tensor) -> Tensor:
    """Return x in at least float32."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def as_statistics(mean: Tensor, var: Tensor) -> Statistics:
    return Statistics(mean.detach().flatten().tolist(), var.detach().flatten().tolist())
