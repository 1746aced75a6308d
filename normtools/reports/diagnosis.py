"""The results of `drift` and `diff`."""

from dataclasses import dataclass
from typing import Literal

from normtools.errors import count
from normtools.reports.base import Report, Skipped, label, skipped_notes
from normtools.reports.inspection import Kind
from normtools.reports.statistics import Shift, scatters
from normtools.reports.surgery import Agreement
from normtools.reports.view import Bars, View, table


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
    """`layers` is ranked: drifted layers first, then by distance."""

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
        notes = [*skipped_notes(self.skipped), *self.notes]
        if self.batch_agreement:
            samples = count(self.batch_agreement.samples, "sample")
            notes.append(f"Between stored and batch statistics on {samples}, {self.batch_agreement}.")
        return View(
            f"Drift on {count(self.samples, 'sample')} (distances are in standard deviations)",
            self.verdict,
            table(["layer", "distance", "noise", "drifted", "batch variation", "worst channels"], rows),
            notes,
            [depth, *scatters(self._shifts, "stored", "measured")],
            self.command,
        )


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
        total = count(len(self.layers) + len(self.unchanged), "norm layer")
        changes = [change for layer in self.layers for change in layer.changes]
        tally = ", ".join(f"{change} in {changes.count(change)}" for change in dict.fromkeys(changes))
        rows = [
            (
                label(x.name),
                "+".join(x.changes),
                f"{x.kind_before} > {x.kind_after}" if "kind" in x.changes else x.kind_after or x.kind_before,
                x.distance,
                x.weight_change,
                x.bias_change,
                x.settings,
            )
            for x in self.layers
        ]
        names = [label(x.name) for x in self.layers]
        bars = [
            Bars(
                "Distance between statistics in standard deviations, by depth", names, [x.distance for x in self.layers]
            ),
            Bars("Change of weight, by depth", names, [x.weight_change for x in self.layers]),
        ]
        return View(
            f"{self.before} against {self.after}",
            f"{len(self.layers)} of {total} changed: {tally}." if self.layers else f"None of {total} changed.",
            table(["layer", "changed", "kind", "distance", "weight", "bias", "settings"], rows),
            plots=[*(plot for plot in bars if any(plot.values)), *scatters(self._shifts, "before", "after")],
        )
