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

_ROUNDS = 3  # Shared layers may be called out of order. In a cycle or after QAT, more rounds need not help.


def measure_all(engine: Engine, observers: Observers[Observer], title: str, *, exact: bool = False) -> Measurement:
    """Stream the engine's data. Make the result exact if that is asked for, or if the data took only one step."""
    found = stream(engine, observers, engine.steps(joined=exact), title)
    if found.tallies and (exact or found.steps == 1):
        _settle(engine, observers, found, _ROUNDS if exact else 1)
    return found


def _settle(engine: Engine, observers: Observers[Observer], found: Measurement, rounds: int) -> None:
    """Make plain passes, and after each correct the next site that is off, until none is or the rounds are used up."""
    device = engine.runner.device
    # Kernels round differently for other batch sizes and layouts.
    tolerance = 1e-4 if float_bytes(engine.runner.model, device) > 2 and not uses_tf32(device) else 1e-2
    corrected: set[Site] = set()
    while True:
        seen = stream(engine, observers, engine.source, "Checking", acting=False, plain=True)
        found.passes, found.resized = found.passes + 1, seen.resized
        gaps = {
            site: _gap(found.tallies[site].total, tally.total) if site in found.tallies else math.inf
            for site, tally in seen.tallies.items()
        }
        found.gaps = {site: gap for site, gap in gaps.items() if gap > tolerance}
        if found.gaps and found.gaps.keys() <= corrected:
            rounds, corrected = rounds - 1, set()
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
