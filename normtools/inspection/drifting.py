"""Measure how far stored statistics are from what the data gives."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.batches import Batch, Forward, Mask
from normtools.engine.moments import Moments, as_statistics, measure, merge, per_sample
from normtools.engine.outputs import compare
from normtools.engine.passes import Engine, engine_for
from normtools.engine.stations import Writer, with_statistics
from normtools.errors import DataError, count
from normtools.layers.state import Device
from normtools.layers.walk import Norm, Patterns, nothing_to_do
from normtools.reports.base import label
from normtools.reports.diagnosis import ChannelDrift, DriftReport, LayerDrift
from normtools.reports.statistics import DEFAULT_EPS, Shift, rms
from normtools.reports.surgery import Agreement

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
    max_samples: int | None = None,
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
        gauges = [_Gauge(norm) for norm in norms]
        first: list[Batch] = []
        sweep = engine.sweep(gauges, _noting_first(engine.feed, first))
        samples, batches = engine.totals()
        if samples < 2:
            raise DataError("one sample cannot tell drift from noise; give more, ideally a few hundred")
        for gauge in gauges:
            gauge.restore()
        agreement, variations = _batch_statistics(engine, gauges, first)
    skipped += [reason for gauge in gauges if (reason := gauge.skipped())]
    results = [
        gauge.result(gauge.total, depth, samples, variations[depth])
        for depth, gauge in enumerate(gauges)
        if gauge.total is not None and not gauge.skipped()
    ]
    if not results:
        raise nothing_to_do("measure", skipped)
    ranked = sorted((layer for layer, _ in results), key=lambda layer: (not layer.drifted, -layer.distance))
    notes = [*engine.feed.notes, *engine.notes]
    notes += [f"The data went in {sweep.waves} waves, so the figures are approximate."] if sweep.waves > 1 else []
    notes += [f"Only real positions counted, as given by {name}." for name in sorted(engine.feed.masks)]
    frozen = any(norm.entry.kind == "frozen_batch" for norm in norms)
    command = "normtools inspect MODEL --deep"
    if ranked[0].drifted:
        command = "normtools recalibrate MODEL --data DATA --validate LABELLED_DATA -o recalibrated.safetensors"
        command += " --frozen" if frozen else ""
    return DriftReport(
        ranked[0].drifted,
        _verdict(ranked),
        command,
        samples,
        batches,
        tuple(ranked),
        tuple(skipped),
        agreement,
        tuple(notes),
        tuple(shift for _, shift in results),
    )


def _verdict(ranked: Sequence[LayerDrift]) -> str:
    if not ranked[0].drifted:
        return (
            f"No drift beyond sampling noise in {count(len(ranked), 'layer')}. If eval is still worse than "
            "training, look for another cause:"
        )
    worst = ranked[0]
    size = (
        f"{worst.distance:.2f} standard deviations" if math.isfinite(worst.distance) else "its statistics are invalid"
    )
    return (
        f"{sum(layer.drifted for layer in ranked)} of {count(len(ranked), 'layer')} drifted beyond sampling noise, "
        f"{label(worst.name)} most ({size}). That does not prove that recalibrating helps: it can cost a "
        "healthy model accuracy. This tries it, and keeps the result only if it scores better:"
    )


class _Gauge(Writer):
    """Also notes how whole samples differ, since the positions within one are not independent."""

    def __init__(self, norm: Norm) -> None:
        super().__init__(norm)
        self._centre: Tensor | None = None
        self._spread: Moments | None = None

    def measure(self, x: Tensor, mask: Tensor | None, samples: int) -> Moments:
        mean, var = per_sample(x, mask, samples)
        if self._centre is None:
            stored = self.stored[0]
            self._centre = stored.where(stored.isfinite(), mean.mean(0))
        offset = mean - self._centre
        spread = measure(torch.cat([offset, var + offset.square(), var + offset.square() + offset], 1))
        self._spread = merge([spread, *filter(None, [self._spread])])
        return measure(x, mask)

    def forget(self) -> None:
        self._spread = None

    def result(self, total: Moments, depth: int, samples: int, variation: float | None) -> tuple[LayerDrift, Shift]:
        shift = Shift(as_statistics(*self.stored), as_statistics(total.mean, total.unbiased_var), self.norm.eps)
        distance, mean_shift, scale_shift = shift.summary()
        per_sample_noise = self._noise(total)
        noise = per_sample_noise / math.sqrt(samples)
        threshold = max(_NEGLIGIBLE, _SIGMAS * per_sample_noise * math.sqrt(1 / samples + 1 / _STORED_SAMPLES))
        moves = [math.hypot(*move) for move in shift.channels()]
        worst = tuple(
            ChannelDrift(
                c, moves[c], shift.before.mean[c], shift.after.mean[c], shift.before.var[c], shift.after.var[c]
            )
            for c in sorted(range(len(moves)), key=lambda c: -moves[c])[:3]
        )
        drifted = distance > threshold
        return LayerDrift(
            self.norm.name, depth, distance, mean_shift, scale_shift, noise, threshold, drifted, variation, worst
        ), shift

    def _noise(self, total: Moments) -> float:
        """The distance that one sample's statistics have from those of all the data."""
        if self._spread is None or self._centre is None:
            return 0.0
        of_mean, of_square, of_sum = self._spread.unbiased_var.chunk(3)
        # The squares were taken about a provisional centre; this moves them to the measured mean.
        gap, covariance = total.mean - self._centre, (of_sum - of_mean - of_square) / 2
        of_var = (of_square - 4 * gap * covariance + 4 * gap.square() * of_mean).clamp_min(0)
        var = total.var + (self.norm.eps or DEFAULT_EPS)
        return float((of_mean / var + of_var / (4 * var.square())).mean().sqrt())


def _noting_first(batches: Iterable[Batch], first: list[Batch]) -> Iterator[Batch]:
    samples = 0
    for batch in batches:
        if samples < _COMPARED_SAMPLES:
            first.append(batch)
        samples += batch.samples
        yield batch


def _batch_statistics(
    engine: Engine, gauges: Sequence[_Gauge], batches: list[Batch]
) -> tuple[Agreement, list[float | None]]:
    """Run with each batch's own statistics, as training does: how outputs differ, and how batches vary."""
    stored = [engine.caller(batch) for batch in batches]
    writers = [Writer(gauge.norm) for gauge in gauges]
    seen: list[list[Moments]] = [[] for _ in writers]

    def visit(index: int, moments: Moments) -> None:
        seen[index].append(writers[index].use_batch(moments))

    own = list(engine.each_batch(writers, batches, visit, "Comparing"))
    variations: list[float | None] = []
    for writer, parts in zip(writers, seen, strict=True):
        if writer.total is None or len(parts) < 2:
            variations.append(None)
            continue
        whole = as_statistics(writer.total.mean, writer.total.var)
        distances = [Shift(whole, as_statistics(p.mean, p.var), writer.norm.eps).summary()[0] for p in parts[:32]]
        variations.append(rms(distances))
    return compare(stored, own, sum(batch.samples for batch in batches)), variations
