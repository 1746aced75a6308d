"""The results of `drift` and `diff`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from normtools.errors import count, some
from normtools.reports.base import Report, Skipped, label, skipped_notes
from normtools.reports.inspection import Kind
from normtools.reports.statistics import Shift, scatters
from normtools.reports.surgery import Agreement
from normtools.reports.view import Bars, Scatter, View, by_sort, first_rows, largest_rows, table

_NO_PROOF = "Drift does not prove that recalibrating helps: it can cost a healthy model accuracy."
_GUARDED = "By default it moves the statistics only as far as is safe, and with --validate as far as helps."


@dataclass(frozen=True)
class ChannelDrift:
    channel: int
    distance: float
    stored_mean: float
    measured_mean: float
    stored_var: float
    measured_var: float


@dataclass(frozen=True)
class LayerDrift:
    """Distances are in standard deviations. `drifted` means that `distance` exceeds `threshold`."""

    name: str
    depth: int
    distance: float
    mean_shift: float
    scale_shift: float
    noise: float
    threshold: float
    drifted: bool
    batch_variation: float | None
    worst_channels: tuple[ChannelDrift, ...]


@dataclass(frozen=True, repr=False)
class DriftReport(Report):
    """`layers` is ranked: drifted layers first, then by distance. `suggestion` has options for `recalibrate`."""

    drifted: bool
    verdict: str
    command: str
    samples: int
    batches: int
    layers: tuple[LayerDrift, ...]
    skipped: tuple[Skipped, ...]
    batch_agreement: Agreement | None
    notes: tuple[str, ...] = ()
    _shifts: tuple[Shift, ...] = ()
    suggestion: dict[str, str | int] = field(default_factory=dict, hash=False)

    def _view(self) -> View:
        rows = [
            (
                label(x.name),
                x.distance,
                x.noise,
                x.drifted,
                x.batch_variation,
                tuple(c.channel for c in x.worst_channels),
            )
            for x in self.layers
        ]
        ordered = sorted(self.layers, key=lambda layer: layer.depth)
        depth = Bars(
            "Distance in standard deviations, by depth (orange: the most that counts as noise)",
            [label(x.name) for x in ordered],
            [x.distance for x in ordered],
            [x.threshold for x in ordered],
        )
        notes = [f"{_NO_PROOF} {_GUARDED}"] if self.drifted else []
        notes += [*skipped_notes(self.skipped), *self.notes]
        if self.batch_agreement:
            samples = count(self.batch_agreement.samples, "sample")
            notes.append(f"Between stored and batch statistics on {samples}, {self.batch_agreement}.")
        title = f"Drift on {count(self.samples, 'sample')} (distances are in standard deviations)"
        full = table(title, ["layer", "distance", "noise", "drifted", "batch variation", "worst channels"], rows)
        digest = first_rows(full, range(len(rows)), self._rest)
        plots: list[Bars | Scatter] = [depth, *scatters(self._shifts, "stored", "measured")]
        return View(self.verdict, full, [digest], notes, plots, self.command)

    def _rest(self, rows: Sequence[int]) -> str:
        layers = [self.layers[row] for row in rows]
        drifted = [label(x.name) for x in layers if x.drifted]
        which = f"{len(drifted)} drifted: {some(drifted)}" if drifted else "none drifted"
        return f"And {count(len(layers), 'more layer')}, of which {which}."


Change = Literal["added", "removed", "kind", "settings", "shape", "statistics", "affine"]


@dataclass(frozen=True)
class LayerDiff:
    """`distance` is in standard deviations; the affine changes are root mean squares."""

    name: str
    changes: tuple[Change, ...]
    kind_before: Kind | None
    kind_after: Kind | None
    distance: float | None = None
    weight_change: float | None = None
    bias_change: float | None = None
    settings: str | None = None


@dataclass(frozen=True, repr=False)
class DiffReport(Report):
    """`layers` holds the norms that differ, `unchanged` the names of the others."""

    before: str
    after: str
    layers: tuple[LayerDiff, ...]
    unchanged: tuple[str, ...]
    _shifts: tuple[Shift, ...] = ()

    def _view(self) -> View:
        names = [label(x.name) for x in self.layers]
        rows = [
            (name, *_sort(x), x.distance, x.weight_change, x.bias_change, x.settings)
            for name, x in zip(names, self.layers, strict=True)
        ]
        title = f"{self.before} against {self.after}"
        full = table(title, ["layer", "changed", "kind", "distance", "weight", "bias", "settings"], rows)
        distances, weights = [x.distance for x in self.layers], [x.weight_change for x in self.layers]
        sorts = [(name, (*_sort(x), x.settings)) for name, x in zip(names, self.layers, strict=True)]
        digest = [by_sort(title, ["changed", "kind", "settings"], sorts)]
        if any(distances):
            digest.append(largest_rows(full, distances, "distances")._replace(title="The statistics that moved most"))
        if any(affine := [_affine_change(x) for x in self.layers]):
            digest.append(
                largest_rows(full, affine, "changes")._replace(title="The weights and biases that changed most")
            )
        bars = [
            Bars("Distance between statistics in standard deviations, by depth", names, distances),
            Bars("Change of weight, by depth", names, weights),
        ]
        plots: list[Bars | Scatter] = [
            *(plot for plot in bars if any(plot.values)),
            *scatters(self._shifts, "before", "after"),
        ]
        return View(self._verdict(), full, digest, plots=plots)

    def _verdict(self) -> str:
        total = count(len(self.layers) + len(self.unchanged), "norm layer")
        changes = [change for layer in self.layers for change in layer.changes]
        tally = ", ".join(f"{change} in {changes.count(change)}" for change in dict.fromkeys(changes))
        return f"{len(self.layers)} of {total} changed: {tally}." if self.layers else f"None of {total} changed."


def _affine_change(layer: LayerDiff) -> float:
    """The larger of the two, or NaN if either is."""
    changes = (layer.weight_change or 0.0, layer.bias_change or 0.0)
    return math.nan if any(map(math.isnan, changes)) else max(changes)


def _sort(layer: LayerDiff) -> tuple[str, str | None]:
    """What changed, and the layer's kind."""
    if "kind" in layer.changes:
        return "+".join(layer.changes), f"{layer.kind_before} > {layer.kind_after}"
    return "+".join(layer.changes), layer.kind_after or layer.kind_before
