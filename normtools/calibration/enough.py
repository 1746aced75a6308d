"""Decide how many samples are enough, from the noise in the first few."""

import math
from collections.abc import Sequence

from normtools.engine.engine import Engine
from normtools.engine.observers import Observers, SamplingObserver, StoredStatistics
from normtools.engine.plan import Task
from normtools.engine.sites import ObserverHooks
from normtools.layers.walk import Norm
from normtools.reports.calibration import SMALL_ERROR

_PILOT_SAMPLES = 256


def stop_when_enough(engine: Engine, norms: Sequence[Norm]) -> None:
    """Cap the engine's data where the sampling error of every layer is about `SMALL_ERROR`.

    This is a two-stage design (Stein, 1945). A pilot gives the noise, and so the size of the one measurement that
    counts. That one can then be exact, which it could not be if it grew wave by wave.
    """
    source, communicator = engine.source, engine.communicator
    sizes = communicator.exchange(0 if source.is_empty else source.expected)
    own, total = source.expected, None if None in sizes else sum(filter(None, sizes))
    if total is not None and total <= 2 * _PILOT_SAMPLES:
        return
    source.stop_at(math.ceil(_PILOT_SAMPLES / max(sum(size != 0 for size in sizes), 1)))
    needed = max(_samples_needed(engine, norms), _PILOT_SAMPLES)
    if total is not None and total <= needed:
        source.stop_at(None)
        return
    ranks = sum(communicator.exchange(source.samples > 0))
    source.stop_at(math.ceil(needed * own / total if own and total else needed / ranks))
    source.note_if_cut = (
        f"Reading stopped early: by the noise in the first samples, {needed:,} distinct ones give a sampling error "
        f"near {SMALL_ERROR} at the layers that those reached."
    )
    if total is None and ranks > 1:
        source.note_if_cut += " The ranks' sizes are not known, so each gave an equal share, however large it is."


def _samples_needed(engine: Engine, norms: Sequence[Norm]) -> int:
    communicator, layers = engine.communicator, [StoredStatistics(norm) for norm in norms]
    observers = Observers(ObserverHooks(norms), lambda site: SamplingObserver(layers[site.layer], site.channels))
    for layer in layers:
        layer.restore_valid()
    engine.sweep(Task(observers), "Estimating the noise")
    for layer in layers:
        layer.restore()
    read = engine.totals()[0]
    sites = [site for site in communicator.union(observers.made) if (total := observers[site].total) and total.size]
    errors = (observers[site].sampling_error(communicator, read) for site in sites)
    worst = max((1.0 if error is None else error for error in errors), default=0.0)  # One sample is about so far off.
    return math.ceil(read * (worst / SMALL_ERROR) ** 2)
