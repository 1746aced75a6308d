"""Find norms that keep one set of statistics for calls whose inputs have different distributions."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from normtools.engine.moments import SampleMoments, concatenate, per_sample
from normtools.engine.sites import Site, Sites
from normtools.layers.catalog import running_statistics
from normtools.layers.walk import Norm

_LEAST_DISTANCE = 0.1  # In standard deviations, as for drift.
_FALSE_ALARM = 1e-4  # For one layer, and a model has many.
_ROUNDING = 1e-10


def shared_statistics(
    model: nn.Module, run: Callable[[], object], samples: int, norms: Sequence[Norm]
) -> dict[nn.Module, str]:
    """Return a message for each norm whose calls differ by more than sampling explains. Call this inside a sandbox.

    Args:
        run: Runs the model on an example with so many `samples`.
    """
    norms = [norm for norm in norms if norm.entry.kind == "batch" and running_statistics(norm.module)]
    if not norms:
        return {}
    calls: dict[Site, list[SampleMoments]] = {}

    def visit(site: Site, x: Tensor) -> None:
        # The rows of one sample, such as its tokens, are not independent, so they count as one.
        runs = min(len(x), samples)
        moments = per_sample(x[: len(x) // runs * runs], None, runs)
        calls.setdefault(site, []).append(SampleMoments(*(t.cpu() for t in moments)))

    sites = Sites(norms)
    with sites.attached(model), sites.watching(visit):
        run()
    found = {}
    for site, moments in calls.items():
        features = _features(moments, norms[site.layer].eps or _ROUNDING)
        distance = _largest_distance(features)
        if distance > _LEAST_DISTANCE and _chance_if_alike(features) < _FALSE_ALARM:
            found[norms[site.layer].module] = (
                f"Its {len(moments)} calls see different distributions, up to {distance:.2g} standard deviations from "
                "their average. Training normalises each by itself, but eval has one mean and variance for all, so it "
                "can be far worse. Give each call its own copy of the layer and then recalibrate, or swap it and "
                "fine-tune."
            )
    return found


def _features(calls: Sequence[SampleMoments], eps: float) -> list[Tensor]:
    """Return for each call a row for each sample, with its part in the shift and the change of scale of each channel.

    These are the a and b of the distance between statistics, to first order about the moments of all the calls.
    """
    every = concatenate(calls)
    _, mean, var = every._replace(sizes=torch.ones_like(every.sizes)).pooled()
    rows = []
    for call in calls:
        shift = (call.mean - mean) / (var + eps).sqrt()
        scale = (call.var / (var + eps) + shift.square()) / 2
        rows.append(torch.cat([shift, scale], 1) / math.sqrt(len(mean)))
    return rows


def _largest_distance(features: Sequence[Tensor]) -> float:
    centres = torch.stack([rows.mean(0) for rows in features])
    return float((centres - centres.mean(0)).norm(dim=1).max())


def _chance_if_alike(features: Sequence[Tensor]) -> float:
    """Return roughly how likely calls on one distribution are to differ so much, by an analysis of variance.

    Channels are correlated, so they count as (Σλ)² / Σλ² independent ones, where λ are the eigenvalues of their
    covariance (Box's correction). The tail of the F distribution is taken from Chernoff's bound.
    """
    residuals = torch.cat([rows - rows.mean(0) for rows in features])
    within = float(residuals.square().sum())
    if within < _ROUNDING:  # One sample in each call, or copies of one, show nothing of the noise.
        return 1.0
    centre = torch.cat(list(features)).mean(0)
    between = sum(len(rows) * float((rows.mean(0) - centre).square().sum()) for rows in features)
    independent = within**2 / float(torch.linalg.svdvals(residuals).pow(4).sum())
    df_between, df_within = independent * (len(features) - 1), independent * (len(residuals) - len(features))
    f = max((between / df_between) / (within / df_within), 1)
    df = df_between + df_within
    return math.exp((df_between * math.log(f) - df * math.log((df_between * f + df_within) / df)) / 2)
