"""Per-channel moments: measured in float32, piece by piece, and merged in float64."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.layers.devices import float64, float64_device
from normtools.reports.statistics import Statistics

_CHUNK = 2**21  # Values that a CPU works on at once, so that their deviations stay in its cache.
_OFF_CENTRE = 64  # The largest squared mean, in variances, that float32 sums handle well.


class Moments(NamedTuple):
    """Count, mean and biased variance.

    `mean` and `var` are (C,). `size` is a tensor under a mask, so that a GPU need not report it to the host.
    """

    size: float | Tensor
    mean: Tensor
    var: Tensor

    @property
    def unbiased_var(self) -> Tensor:
        others = (self.size - 1).clamp_min(1) if isinstance(self.size, Tensor) else max(self.size - 1, 1)
        return self.var * (self.size / others)

    def finite(self) -> Tensor:
        return (self.mean + self.var).isfinite().all()

    def to(self, device: torch.device | str) -> "Moments":
        size = self.size.to(device) if isinstance(self.size, Tensor) else self.size
        return Moments(size, self.mean.to(device), self.var.to(device))


def as_statistics(mean: Tensor, var: Tensor) -> Statistics:
    return Statistics(mean.detach().flatten().tolist(), var.detach().flatten().tolist())


def widened(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def measure(x: Tensor, mask: Tensor | None = None) -> Moments:
    """The moments of each channel on axis 1. `mask` has x's shape without that axis."""
    x = widened(x)
    axes = (0, *range(2, x.ndim))
    if mask is not None:
        x = float64(x)
        real = mask.to(x.device).unsqueeze(1)
        size = real.sum(dtype=torch.float64)
        mean = x.where(real, 0).sum(axes, keepdim=True) / size.clamp_min(1)
        return Moments(size, mean.flatten(), (x - mean).where(real, 0).square_().sum(axes) / size.clamp_min(1))
    if x.is_cpu:
        return of_samples(x, *per_sample(x, None, len(x) if x.ndim > 2 else 1))  # var_mean is twenty times slower.
    var, mean = torch.var_mean(x, axes, correction=0)
    return Moments(x.numel() // x.shape[1], mean, var).to(float64_device(x.device))


def per_sample(x: Tensor, mask: Tensor | None, samples: int) -> tuple[Tensor, Tensor]:
    """Means and variances shaped (samples, C). Each sample is an equal run of the rows on axis 0.

    `mean` adds in a cascade. The CPU kernels of batch_norm and vector_norm add naively, and drift on flat pictures.
    """
    x = widened(x).movedim(1, -1).reshape(samples, -1, x.shape[1])
    if mask is not None:
        real = mask.reshape(samples, -1, 1)
        size = real.sum(1, keepdim=True).clamp_min(1)
        mean = x.where(real, 0).sum(1, keepdim=True) / size
        return mean.squeeze(1), (x - mean).where(real, 0).square_().sum(1) / size.squeeze(1)
    if x.is_cpu and x.numel() > _CHUNK and samples > 2:  # Two at least, since threads share out the samples.
        parts = map(_centred, x.split(max(_CHUNK // x[0].numel() // 2, 1) * 2))
        mean, var = (torch.cat(column) for column in zip(*parts, strict=True))
        return mean, var
    return _centred(x)


def _centred(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.mean(1, keepdim=True)
    return mean.squeeze(1), (x - mean).square_().mean(1)


def of_samples(x: Tensor, means: Tensor, variances: Tensor) -> Moments:
    """The moments of x on a CPU, from those of its samples. Channels far from 0 are measured again in float64."""
    mean, between = _centred(means[None])
    mean, var = mean[0], between[0] + variances.mean(0)
    if len(risky := (mean.square() > _OFF_CENTRE * var).nonzero()[:, 0]):
        mean, var = mean.double(), var.double()
        mean[risky], var[risky] = torch.batch_norm_update_stats(x.index_select(1, risky).double(), None, None, 0.0)
    return Moments(x.numel() // x.shape[1], mean, var)


def merge(parts: Sequence[Moments]) -> Moments:
    """The variance within the sets plus the variance between them (Chan, Golub and LeVeque, 1979).

    With shares wᵢ = nᵢ / Σ nᵢ:  m = Σ wᵢ mᵢ,  and  v = Σ wᵢ (vᵢ + (mᵢ − m)²).  No squared means are subtracted.
    """
    mean, var = (float64(torch.stack(rows)) for rows in ([p.mean for p in parts], [p.var for p in parts]))
    sizes = [part.size for part in parts]
    if any(isinstance(size, Tensor) for size in sizes) or not mean.is_cpu:
        weights = torch.stack([mean.new_ones(()) * size for size in sizes])
    else:
        weights = mean.new_tensor(sizes)
    weights = (weights / weights.sum().clamp_min(1))[:, None]
    centre = (weights * mean).sum(0)
    return Moments(sum(sizes), centre, (weights * (var + (mean - centre).square())).sum(0))
