"""Measure how far stored statistics are from what the data gives."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from normtools.calibration.enough import stop_when_enough
from normtools.calibration.invalid import running_as_stored
from normtools.data.batches import Batch, Forward, Mask
from normtools.data.source import MaxSamples
from normtools.engine.communicator import Communicator
from normtools.engine.engine import Engine, engine_for
from normtools.engine.executors import Run
from normtools.engine.masking.log import MaskNotes
from normtools.engine.moments import Moments, as_statistics, merge
from normtools.engine.observers import Observers, RunningStatsObserver, SamplingObserver, StoredStatistics
from normtools.engine.plan import Sweep, Task
from normtools.engine.sites import ObserverHooks, Site
from normtools.errors import DataError, count
from normtools.layers.devices import Device
from normtools.layers.modes import watch_mode_switch
from normtools.layers.walk import FROZEN_HINT, Norm, Patterns, nothing_to_do, with_statistics
from normtools.reports.base import label
from normtools.reports.calibration import PADDING_LEFT_OUT
from normtools.reports.diagnosis import ChannelDrift, DriftReport, LayerDrift
from normtools.reports.statistics import Shift, rms
from normtools.reports.surgery import Agreement
from normtools.scoring.comparison import Comparison
from normtools.scoring.logits import gives_logits

_SIGMAS = 3
_NEGLIGIBLE = 0.1
_STORED_SAMPLES = 100  # Stored statistics are a sample too, of unknown size; this one is on the small side.
_COMPARED_SAMPLES = 256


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
        switch = watch_mode_switch(model, norms)
        norms, skipped = switch.usable, [*skipped, *switch.skipped]
        if max_samples == "auto":
            stop_when_enough(engine, norms)
        hooks, stored = ObserverHooks(norms), [StoredStatistics(norm) for norm in norms]
        gauges = Observers(hooks, lambda site: _DriftObserver(stored[site.layer], site.channels))
        first: list[Batch] = []
        with running_as_stored(engine.communicator, stored):
            sweep = engine.sweep(Task(gauges, _noting_first(engine, first), exact=True, prove=True))
            samples, batches = engine.totals()
            distinct, on_masks = engine.source.distinct, engine.mask_notes(hooks)
            if samples < 2:
                raise DataError("one sample cannot tell drift from noise; give more, ideally a few hundred")
            agreement, variations = _batch_statistics(engine, hooks, stored, first)
            scorable = gives_logits(engine.runner, engine.smallest(first[0]))
        first.clear()  # The engine gives free memory back as it ends.
        skipped += engine.skipped(hooks, [depth for depth in range(len(norms)) if not gauges.measured(depth)])
    results = _results(norms, gauges, distinct, variations)
    if not results:
        raise nothing_to_do("measure", skipped)
    ranked = sorted((layer for layer, _ in results), key=lambda layer: (not layer.drifted, -layer.distance))
    suggestion = _suggestion(norms, scorable) if ranked[0].drifted else {}
    return DriftReport(
        drifted=ranked[0].drifted,
        verdict=_verdict(ranked),
        command=_command(suggestion),
        samples=samples,
        batches=batches,
        layers=tuple(ranked),
        skipped=tuple(skipped),
        batch_agreement=agreement,
        notes=(*_notes(engine, sweep, gauges, on_masks), *([FROZEN_HINT] if "frozen" in suggestion else [])),
        suggestion=suggestion,
        _shifts=tuple(shift for _, shift in results),
    )


def _results(
    norms: Sequence[Norm], gauges: "Observers[_DriftObserver]", samples: float, variations: dict[Site, float]
) -> list[tuple[LayerDrift, Shift]]:
    """A layer that is used in slices has one for each."""
    results = []
    for depth, norm in enumerate(norms):
        sites = gauges.measured(depth)
        for site, gauge, total in sites:
            name = norm.name if len(sites) == 1 else f"{norm.name}[{site.channels[0]}:{site.channels[-1] + 1}]"
            results.append(gauge.result(name, total, depth, samples, variations.get(site)))
    return results


def _notes(engine: Engine, sweep: Sweep, gauges: "Observers[_DriftObserver]", on_masks: MaskNotes) -> list[str]:
    notes = [*engine.source.notes, *engine.notes, *on_masks.doubts, *on_masks.others]
    if sweep.waves > 1:
        notes.append(f"The data went in {sweep.waves} waves, so the figures are approximate.")
    if sweep.pooled:
        notes.append(f"Called in a varying order, so the figures are approximate: {gauges.names(sweep.pooled)}.")
    if sweep.gaps:
        notes.append(
            "The input of these layers depends on their own statistics, as in a cycle or after QAT, or is random, so "
            f"the figures for them and all that follows are approximate: {gauges.names(sweep.gaps)}."
        )
    return notes + [PADDING_LEFT_OUT.format(name) for name in sorted(engine.source.masks)]


def _suggestion(norms: Sequence[Norm], scorable: bool) -> dict[str, str | int]:
    suggestion: dict[str, str | int] = {"keep": "auto" if scorable else 0}
    if any(norm.entry.kind == "frozen_batch" for norm in norms):
        suggestion["frozen"] = True
    return suggestion


def _command(suggestion: dict[str, str | int]) -> str:
    """For people to read. The CLI builds its own from the suggestion."""
    if not suggestion:
        return "normtools inspect MODEL --deep"
    frozen = " --frozen" if "frozen" in suggestion else ""
    return f"normtools recalibrate MODEL --data DATA --keep {suggestion['keep']} -o recalibrated.safetensors{frozen}"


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


class _DriftObserver(SamplingObserver):
    def __init__(self, layer: StoredStatistics, channels: Sequence[int]) -> None:
        super().__init__(layer, channels)
        self._numbers, self._eps = channels, layer.norm.eps

    def result(
        self, name: str, total: Moments, depth: int, samples: float, variation: float | None
    ) -> tuple[LayerDrift, Shift]:
        """Two independent estimates, on n and n' samples, differ by noise · √(1/n + 1/n'). See `engine/noise.py`."""
        shift = Shift(as_statistics(*self.stored), as_statistics(total.mean, total.unbiased_var), self._eps)
        distance, mean_shift, scale_shift = shift.summary()
        per_sample_noise, seen = self.noise.pooled(total, Communicator(False))
        samples = max(min(samples, seen), 1)
        noise = per_sample_noise / math.sqrt(samples)
        threshold = max(_NEGLIGIBLE, _SIGMAS * per_sample_noise * math.sqrt(1 / samples + 1 / _STORED_SAMPLES))
        moves = [math.hypot(*move) for move in shift.channels()]
        worst = tuple(
            ChannelDrift(
                self._numbers[c],
                moves[c],
                shift.before.mean[c],
                shift.after.mean[c],
                shift.before.var[c],
                shift.after.var[c],
            )
            for c in sorted(range(len(moves)), key=lambda c: -moves[c])[:3]
        )
        drifted = distance > threshold
        return LayerDrift(
            name, depth, distance, mean_shift, scale_shift, noise, threshold, drifted, variation, worst
        ), shift


def _noting_first(engine: Engine, first: list[Batch]) -> Iterator[Batch]:
    source, samples = engine.source, 0
    for batch in source:
        if not first or (samples < _COMPARED_SAMPLES and source.aside + batch.nbytes <= engine.room):
            first.append(batch)
            source.aside += batch.nbytes
        samples += batch.samples
        yield batch


def _batch_statistics(
    engine: Engine, hooks: ObserverHooks, stored: Sequence[StoredStatistics], batches: list[Batch]
) -> tuple[Agreement, dict[Site, float]]:
    """Run with each batch's own statistics, as training does: how outputs differ, and how batches vary."""
    observers = Observers(hooks, lambda site: RunningStatsObserver(stored[site.layer], site.channels))
    seen: dict[Site, list[Moments]] = {}
    comparison = Comparison()

    def visit(site: Site, moments: Moments) -> None:
        seen.setdefault(site, []).append(observers[site].use_batch(moments))

    def restore() -> None:
        for layer in stored:
            layer.restore()

    def compare(run: Run, output: object) -> None:
        restore()
        comparison.add(engine.runner(run.batch), output, run.batch.samples)

    restore()
    engine.each_batch(observers, batches, visit, "Comparing", compare)
    variations = {}
    for site, parts in seen.items():
        if len(parts) > 1:
            whole, eps = as_statistics(*merge(parts)[1:]), stored[site.layer].norm.eps
            variations[site] = rms([Shift(whole, as_statistics(p.mean, p.var), eps).summary()[0] for p in parts[:32]])
    return comparison.result(), variations
