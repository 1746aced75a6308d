"""Measure how far stored statistics are from what the data gives."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from normtools.calibration.candidates import Calibrator
from normtools.calibration.estimators import AsInTraining
from normtools.calibration.guard import Blender
from normtools.calibration.sample_size import stop_when_enough
from normtools.calibration.stored import StoredStatistics, as_stored
from normtools.data.batches import Batch
from normtools.data.runner import Forward, Mask
from normtools.data.source import MaxSamples
from normtools.engine.confirming import confirm_guesses
from normtools.engine.engine import Engine, engine_for
from normtools.engine.exact import measure_all
from normtools.engine.moments import Moments, SampleMoments, as_statistics, merge
from normtools.engine.observers import Observers
from normtools.engine.sites import Site
from normtools.engine.skipping import skipped_layers
from normtools.engine.streaming import RESIZED, Measurement, stream
from normtools.engine.tally import Tally
from normtools.errors import DataError, count
from normtools.layers.walk import FROZEN_HINT, Norm, Patterns, nothing_to_do, with_statistics
from normtools.reports.base import label
from normtools.reports.calibration import PADDING_LEFT_OUT
from normtools.reports.diagnosis import ChannelDrift, DriftReport, LayerDrift
from normtools.reports.statistics import Shift, rms
from normtools.reports.surgery import Agreement
from normtools.running.devices import Device
from normtools.running.modes import watch_mode_switch
from normtools.running.undo import interruptible
from normtools.scoring.comparison import Comparison

_SIGMAS = 3
_NEGLIGIBLE = 0.1
_STORED_SAMPLES = 100  # Stored statistics are a sample too, of unknown size; this one is on the small side.
_COMPARED_SAMPLES = 256


@interruptible
def drift(
    model: nn.Module,
    data: Any,
    *,
    forward: Forward | None = None,
    mask: Mask = None,
    layers: Patterns = None,
    max_samples: MaxSamples = None,
    device: Device = None,
    memory: float | None = None,
    progress: bool = False,
) -> DriftReport:
    """Compare each BatchNorm's stored statistics with those of `data`. Nothing is changed.

    Each layer is measured with the layers before it corrected, so a fault shows where it is and not in
    everything behind it. The options are those of `recalibrate`.

    Example:
        >>> report = nt.drift(model, loader)
        >>> worst = report.layers[0]
    """
    norms, skipped = with_statistics(model, layers, True, "measure")
    if not norms:
        raise nothing_to_do("measure", skipped)
    options: dict[str, Any] = {"forward": forward, "mask": mask, "max_samples": max_samples, "device": device}
    with engine_for(model, data, memory=memory, progress=progress, **options) as engine:
        engine.require_data()
        confirm_guesses(engine)
        switch = watch_mode_switch(model, norms)
        norms, calibrator = switch.usable, Calibrator(engine, switch.usable)
        if max_samples == "auto":
            stop_when_enough(engine, calibrator)
        stored = calibrator.stored
        with as_stored(stored):
            agreement, variations = _batch_statistics(engine, stored)
        for layer in stored:
            layer.restore_valid()
        observers = Observers(norms, lambda site: Blender(stored[site.layer], site.channels))
        found = measure_all(engine, observers, "Measuring")
        samples, batches = engine.totals()
        if samples < 2:
            raise DataError("one sample cannot tell drift from noise; give more, ideally a few hundred")
        left = [depth for depth in range(len(norms)) if not found.of_layer(depth)]
        skipped += [*switch.skipped, *skipped_layers(engine, observers.sites, left)]
    results = [
        _layer_drift(site, observers[site], tally, len(sites) > 1, engine.source.distinct, variations.get(site))
        for sites in map(found.of_layer, range(len(norms)))
        for site, tally in sites
    ]
    if not results:
        raise nothing_to_do("measure", skipped)
    ranked = sorted((layer for layer, _ in results), key=lambda layer: (not layer.drifted, -layer.distance))
    suggestion = _suggestion(norms) if ranked[0].drifted else {}
    return DriftReport(
        drifted=ranked[0].drifted,
        verdict=_verdict(ranked),
        command=_command(suggestion),
        samples=samples,
        batches=batches,
        layers=tuple(ranked),
        skipped=tuple(skipped),
        batch_agreement=agreement,
        notes=(*_notes(engine, found, observers), *([FROZEN_HINT] if "frozen" in suggestion else [])),
        suggestion=suggestion,
        _shifts=tuple(shift for _, shift in results),
    )


def _layer_drift(
    site: Site, observer: Blender, tally: Tally, sliced: bool, distinct: float, variation: float | None
) -> tuple[LayerDrift, Shift]:
    """Compare one site's statistics. Estimates on n and n' samples differ by chance by noise · √(1/n + 1/n')."""
    norm, total = observer.layer.norm, tally.total
    name = f"{norm.name}[{site.channels[0]}:{site.channels[-1] + 1}]" if sliced else norm.name
    before, after, _ = shift = Shift(
        as_statistics(*observer.stored), as_statistics(total.mean, total.unbiased_var), norm.eps
    )
    distance, mean_shift, scale_shift = shift.summary()
    noise, samples = tally.noise(norm.eps), max(min(distinct, float(tally.samples)), 1)
    threshold = max(_NEGLIGIBLE, _SIGMAS * noise * math.sqrt(1 / samples + 1 / _STORED_SAMPLES))
    moves = [math.hypot(*move) for move in shift.channels()]
    worst = tuple(
        ChannelDrift(site.channels[c], moves[c], before.mean[c], after.mean[c], before.var[c], after.var[c])
        for c in sorted(range(len(moves)), key=lambda c: -moves[c])[:3]
    )
    measures = distance, mean_shift, scale_shift, noise / math.sqrt(samples), threshold
    return LayerDrift(name, site.layer, *measures, distance > threshold, variation, worst), shift


def _notes(engine: Engine, found: Measurement, observers: Observers[Blender]) -> list[str]:
    notes = [*engine.source.notes, *engine.notes, *([RESIZED] if found.resized else [])]
    if found.gaps:
        notes.append(
            "The input of these layers depends on their own statistics, as in a cycle or after QAT, or is random, so "
            f"the figures for them and all that follows are approximate: {observers.names(found.gaps)}."
        )
    return notes + [PADDING_LEFT_OUT.format(name) for name in sorted(engine.source.masks)]


def _suggestion(norms: Sequence[Norm]) -> dict[str, str | int]:
    frozen = any(norm.entry.kind == "frozen_batch" for norm in norms)
    return {"keep": "auto", "frozen": True} if frozen else {"keep": "auto"}


def _command(suggestion: dict[str, str | int]) -> str:
    """Return the next command, for people to read. The CLI builds its own from the suggestion."""
    if not suggestion:
        return "normtools inspect MODEL --deep"
    frozen = " --frozen" if "frozen" in suggestion else ""
    return f"normtools recalibrate MODEL --data DATA -o recalibrated.safetensors{frozen}"


def _verdict(ranked: Sequence[LayerDrift]) -> str:
    worst = ranked[0]
    if not worst.drifted:
        return (
            f"No drift beyond sampling noise in {count(len(ranked), 'layer')}. If eval is still worse than "
            "training, look for another cause."
        )
    size = (
        f"{worst.distance:.2f} standard deviations" if math.isfinite(worst.distance) else "its statistics are invalid"
    )
    return (
        f"{sum(layer.drifted for layer in ranked)} of {count(len(ranked), 'layer')} drifted beyond sampling noise, "
        f"{label(worst.name)} most ({size})."
    )


class _BatchLog(AsInTraining):
    """Also keeps the moments of each batch."""

    def __init__(self, layer: StoredStatistics, channels: Sequence[int]) -> None:
        super().__init__(layer, channels, 0.0, 0.0, "pooled")
        self.batches: list[Moments] = []

    def see(self, samples: SampleMoments) -> None:
        super().see(samples)
        self.batches.append(samples.pooled())

    def variation(self) -> float:
        """Return the usual distance of one batch's statistics from those of all."""
        whole, eps = as_statistics(*merge(self.batches)[1:]), self.layer.norm.eps
        return rms([Shift(whole, as_statistics(p.mean, p.var), eps).summary()[0] for p in self.batches[:32]])


def _batch_statistics(engine: Engine, stored: Sequence[StoredStatistics]) -> tuple[Agreement, dict[Site, float]]:
    """Run the first batches with their own statistics, as training does. Return how outputs differ and batches vary."""
    logs = Observers([layer.norm for layer in stored], lambda site: _BatchLog(stored[site.layer], site.channels))
    comparison = Comparison()

    def compare(batch: Batch, output: object) -> None:
        for layer in stored:
            layer.restore()
        comparison.add(engine.runner(batch), output, batch.samples)

    batches = engine.source.head(_COMPARED_SAMPLES, engine.room)
    found = stream(engine, logs, batches, "Comparing", acting=False, plain=True, cut=False, done=compare)
    return comparison.result(), {site: logs[site].variation() for site in found.tallies if len(logs[site].batches) > 1}
