"""Per-channel moments: measured in float32, piece by piece, and merged in float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normtools.layers.devices import float64, float64_device
from normtools.reports.statistics import Statistics

_LANES = 1024
_SHORTEST_ROW, _LONGEST_ROW = 32, 2**14
# A call of the CPU kernel for each sample pays from so many values in a sample, once a batch outgrows the caches.
_LARGE_SAMPLE, _LARGE_BATCH = 2**15, 2**20
_OFF_CENTRE = 64  # The largest squared mean, in variances, that float32 sums handle well.


class Moments(NamedTuple):
    """Count, mean and biased variance.

    `mean` and `var` are (C,), or (rows, C) for several sets of `size` values each. `size` is a tensor
    under a mask, so that a GPU need not report it to the host.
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
        return _measure_on_cpu(x)
    var, mean = torch.var_mean(x, axes, correction=0)
    return Moments(x.numel() // x.shape[1], mean, var).to(float64_device(x.device))


def _measure_on_cpu(x: Tensor) -> Moments:
    """var_mean is some twenty times slower than these kernels. They sum naively, so their sums are kept short."""
    channels, lanes = x.shape[1], 1
    last, positions = x.movedim(1, -1), math.prod(x.shape[2:])
    if last.is_contiguous():
        lanes = _lanes(x.numel() // channels, channels)
        x = last.view(-1, lanes * channels)
    if x.ndim > 2 and x.is_contiguous() and _SHORTEST_ROW <= positions <= _LONGEST_ROW:
        maps, size = x.view(len(x), channels, positions), len(x) * positions
        mean = maps.sum(2).double().sum(0) / size
        var = torch.linalg.vector_norm(maps, dim=2).double().square().sum(0) / size - mean.square()
        var = var.nan_to_num(-1, -1)  # Squares can overflow where deviations do not.
    else:
        mean, var = torch.batch_norm_update_stats(x, None, None, 0.0)
    mean, var = _refined(x, mean, var)
    return Moments(x.numel() // (lanes * channels), mean.view(lanes, channels), var.view(lanes, channels))


def _lanes(rows: int, channels: int) -> int:
    """With channels last, so many neighbouring positions are treated as further channels."""
    lanes = 1
    while rows % 2 == 0 and rows > 1024 and 2 * lanes * channels <= _LANES:
        rows, lanes = rows // 2, lanes * 2
    return lanes


def _refined(x: Tensor, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    """Channels that lie far from 0 are measured again in float64."""
    margin = var.addcmul(mean, mean, value=-1 / _OFF_CENTRE)
    if float(margin.min()) >= 0:
        return mean, var
    risky, mean, var = (margin < 0).nonzero()[:, 0], mean.double(), var.double()
    if len(risky):
        mean[risky], var[risky] = torch.batch_norm_update_stats(x.index_select(1, risky).double(), None, None, 0.0)
    return mean, var


def per_sample(x: Tensor, mask: Tensor | None, samples: int) -> tuple[Tensor, Tensor]:
    """Means and variances shaped (samples, C). Each sample is an equal run of the rows on axis 0."""
    x = widened(x)
    if x.is_cpu and mask is None and x.numel() >= max(_LARGE_BATCH, samples * _LARGE_SAMPLE):
        return _per_sample_on_cpu(x, samples)
    x = x.movedim(1, -1).reshape(samples, -1, x.shape[1])
    if mask is None:
        mean = x.mean(1, keepdim=True)
        return mean.squeeze(1), (x - mean).square_().mean(1)
    real = mask.reshape(samples, -1, 1)
    size = real.sum(1, keepdim=True).clamp_min(1)
    mean = x.where(real, 0).sum(1, keepdim=True) / size
    return mean.squeeze(1), (x - mean).where(real, 0).square_().sum(1) / size.squeeze(1)


def _per_sample_on_cpu(x: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    channels, last = x.shape[1], x.movedim(1, -1)
    if len(x) == samples and x.is_contiguous() and not last.is_contiguous():
        _, mean, var = _measure_on_cpu(x.view(1, samples * channels, -1))
        return mean.view(samples, channels), var.view(samples, channels)
    lanes = _lanes(x.numel() // (samples * channels), channels)
    each = [torch.batch_norm_update_stats(one, None, None, 0.0) for one in last.reshape(samples, -1, lanes * channels)]
    mean, var = (torch.stack(column) for column in zip(*each, strict=True))
    return (mean, var) if lanes == 1 else _pooled(mean.view(samples, lanes, -1), var.view(samples, lanes, -1), 1)


def of_samples(x: Tensor, mean: Tensor, var: Tensor) -> Moments:
    """The moments of x on a CPU, from those of its samples, without reading it again."""
    return Moments(x.numel() // x.shape[1], *_refined(x, *_pooled(mean, var, 0)))


def _pooled(mean: Tensor, var: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """`merge`, for sets of equal size along one axis."""
    centre = mean.mean(axis, keepdim=True)
    offset = mean - centre
    return centre.squeeze(axis), var.addcmul(offset, offset).mean(axis)


def merge(parts: Sequence[Moments]) -> Moments:
    """The variance within the sets plus the variance between them (Chan, Golub and LeVeque, 1979).

    With shares wᵢ = nᵢ / Σ nᵢ:  m = Σ wᵢ mᵢ,  and  v = Σ wᵢ (vᵢ + (mᵢ − m)²).  No squared means are subtracted.
    """
    channels = parts[0].mean.shape[-1]
    means = [part.mean.reshape(-1, channels) for part in parts]
    mean = float64(torch.cat(means))
    var = float64(torch.cat([part.var.reshape(-1, channels) for part in parts]))
    if any(isinstance(part.size, Tensor) for part in parts) or not mean.is_cpu:
        weights = torch.cat([mean.new_ones(len(rows)) * part.size for rows, part in zip(means, parts, strict=True)])
    else:
        weights = mean.new_tensor(
            [part.size for rows, part in zip(means, parts, strict=True) for _ in range(len(rows))]
        )
    weights = weights / weights.sum().clamp_min(1)
    centre = (weights[:, None] * mean).sum(0)
    size: float | Tensor = sum(len(rows) * part.size for rows, part in zip(means, parts, strict=True))
    return Moments(size, centre, (weights[:, None] * (var + (mean - centre).square())).sum(0))
