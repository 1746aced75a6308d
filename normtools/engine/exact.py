"""Measure all the data: by streaming alone, or exactly.

A result is exact if each site has acted on just what the finished model gives it. Only a plain pass over the user's
own batches can show that, so nothing is called exact without one.
"""

import math

import torch

from normtools.engine.engine import Engine
from normtools.engine.moments import Moments
from normtools.engine.observers import Observer, Observers
from normtools.engine.sites import Site
from normtools.engine.streaming import Measurement, stream
from normtools.reports.statistics import DEFAULT_EPS
from normtools.running.devices import float_bytes, uses_tf32

_ROUNDS = 2  # So many rounds of corrections may gain nothing. In a cycle or after QAT, more need not help.
# Each site that is off costs a pass, and each batch a forward in it. For more of either, only `exact` is worth that.
_MOST_UNASKED = 16


def measure_all(engine: Engine, observers: Observers[Observer], title: str, *, exact: bool = False) -> Measurement:
    """Stream the engine's data. Make the result exact if that is asked for, or if it took one step and costs little."""
    if exact:
        engine.source.undo_reordering()  # A model that mixes its samples is exact only for one grouping of them.
    found = stream(engine, observers, engine.steps(joined=math.inf if exact else 0), title)
    if found.tallies and (exact or (found.steps == 1 and engine.totals()[1] <= _MOST_UNASKED)):
        _settle(engine, observers, found, exact)
    return found


def _settle(engine: Engine, observers: Observers[Observer], found: Measurement, asked: bool) -> None:
    """Make plain passes, and after each correct the next site that is off, until none is or rounds stop helping.

    A round corrects each site at most once. Unless exactness was `asked` for, there is only one. Otherwise more may
    follow, since shared layers and branches are not always first called in the order of their dependence.
    """
    device = engine.runner.device
    # Kernels round differently for other batch sizes and layouts.
    tolerance = 1e-4 if float_bytes(engine.runner.model, device) > 2 and not uses_tf32(device) else 1e-2
    rounds, fewest = (_ROUNDS, math.inf) if asked else (1, 0)
    corrected: set[Site] = set()
    while True:
        seen = stream(engine, observers, engine.source, "Checking", acting=False, plain=True)
        found.passes, found.resized = found.passes + 1, seen.resized
        gaps = {
            site: _gap(found.tallies[site].total, tally.total) if site in found.tallies else math.inf
            for site, tally in seen.tallies.items()
        }
        found.gaps = {site: gap for site, gap in gaps.items() if gap > tolerance}
        if len(found.gaps) > _MOST_UNASKED and not (asked or corrected):
            found.gaps = None
            return
        if found.gaps and found.gaps.keys() <= corrected:
            rounds -= len(found.gaps) >= fewest
            fewest, corrected = min(fewest, len(found.gaps)), set()
        if not (found.gaps and rounds):
            break
        site = next(site for site in found.gaps if site not in corrected)
        corrected.add(site)
        found.tallies[site] = seen.tallies[site]
        observers[site].act(seen.tallies[site])
    layers = {site.layer for site in seen.tallies}
    for site in found.tallies.keys() - seen.tallies.keys():  # The finished model takes another branch.
        del found.tallies[site]
        if site.layer in layers:  # It chose its channels by statistics that will not stay.
            found.gaps[site] = math.inf


def _gap(acted_on: Moments, received: Moments) -> float:
    """Return the worst channel's difference: of means in deviations, or of variances relatively."""
    var = received.var + DEFAULT_EPS
    gaps = torch.maximum((acted_on.mean - received.mean).abs() / var.sqrt(), (acted_on.var - received.var).abs() / var)
    return float(gaps.max())
