"""Decide how many samples are enough, from the noise in the first few."""

import math

from normtools.calibration.candidates import Calibrator
from normtools.data.batches import count_samples
from normtools.engine.engine import Engine
from normtools.reports.calibration import SMALL_ERROR

_PILOT_SAMPLES = 256


def stop_when_enough(engine: Engine, calibrator: Calibrator) -> None:
    """Cap the engine's data where the sampling error of every layer is about `SMALL_ERROR`.

    This is a two-stage design (Stein, 1945): a pilot gives the noise, and so the size of the measurement that counts.
    """
    source, communicator = engine.source, engine.communicator
    own = source.expected if engine.example else 0
    sizes = communicator.exchange(own)
    total, ranks = None if None in sizes else sum(filter(None, sizes)), sum(size != 0 for size in sizes)
    if total is not None and total <= 2 * _PILOT_SAMPLES:
        return
    pilot = engine.sample(_PILOT_SAMPLES)
    errors = (layer.error for layer in calibrator.try_on(0.0, pilot).layers.values())
    worst = max((1.0 if error is None else error for error in errors), default=0.0)  # One sample is about so far off.
    needed = sum(communicator.exchange(count_samples(pilot))) * (worst / SMALL_ERROR) ** 2
    needed = max(math.ceil(needed), _PILOT_SAMPLES)
    if total is not None and total <= needed:
        return
    note = (
        f"Reading stopped early: by the noise in the first samples, {needed:,} distinct ones give a sampling error "
        f"near {SMALL_ERROR} at the layers that those reached."
    )
    if total is None and ranks > 1:
        note += " The ranks' sizes are not known, so each gave an equal share, however large it is."
    source.stop_at(math.ceil(needed * own / total if own and total else needed / ranks), note)
