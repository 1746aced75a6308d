"""The swap without data: the stored statistics say what the new norm will see.

Let BatchNorm compute y = s·x + t, and let channel c have the stored mean μᶜ and variance σ²ᶜ. A norm over a group of
channels subtracts about m and divides by about √v, so its weight and bias can undo that:

    m = mean of μᶜ        v = mean of (σ²ᶜ + (μᶜ − m)²) + eps        γ' = s·√v        β' = t + s·m
"""

from torch import Tensor

from normtools.errors import ModelError
from normtools.layers.catalog import own_tensor, running_statistics
from normtools.layers.walk import Norm
from normtools.reports.base import label
from normtools.reports.statistics import DEFAULT_EPS
from normtools.running.devices import float64
from normtools.surgery.absorbing import scale_and_shift
from normtools.surgery.balancing import balance
from normtools.surgery.planning import Step
from normtools.surgery.stand_in import Fitted


def has_seen_data(norm: Norm) -> bool:
    """Return whether the layer has statistics, and other ones than it was initialised with."""
    pair = running_statistics(norm.module)
    return pair is not None and bool(pair[0].any() or (pair[1] != 1).any())


def derive(step: Step, rebalance: bool) -> Fitted:
    """Return the new values for a layer that has seen data."""
    norm, eps = step.norm, step.norm.eps or DEFAULT_EPS
    mean, var = (float64(t).flatten() for t in norm.statistics)
    if not ((mean + var).isfinite() & (var >= 0)).all():
        raise ModelError(
            f"the statistics of {label(norm.name)} are NaN, infinite or negative, so nothing can be derived from "
            "them; recalibrate the model first"
        )
    scale, shift = scale_and_shift(norm)
    balanced = balance(step.producer, mean, var, eps, None) if rebalance and step.producer is not None else None
    if balanced:
        scale, shift = scale / balanced[0], shift + scale * mean
        mean, var = mean * 0, var * balanced[0].square()
    centre, spread = centre_and_spread(step, mean, var)
    weight, bias = (own_tensor(norm.module, name) for name in ("weight", "bias"))
    return Fitted(
        None if weight is None else scale * spread, None if bias is None else shift + scale * centre, balanced
    )


def centre_and_spread(step: Step, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    """Return m and √v for each channel of an input with these moments."""
    size = step.norm.size
    groups = size if step.edit.to == "instance" else step.edit.groups or 1

    def over_groups(values: Tensor) -> Tensor:
        return values.view(groups, -1).mean(1).repeat_interleave(size // groups)

    centre = mean * 0 if step.edit.to == "rms" else over_groups(mean)
    return centre, (over_groups(var + (mean - centre).square()) + (step.norm.eps or DEFAULT_EPS)).sqrt()
