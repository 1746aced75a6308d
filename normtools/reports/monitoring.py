"""The result of `monitor`."""

from dataclasses import dataclass

from normtools.errors import count
from normtools.reports.base import Report, Skipped, label, skipped_notes
from normtools.reports.inspection import Finding, finding_notes, tally, with_findings
from normtools.reports.view import Curves, View, largest_rows, table

_MEASURES = {
    "distance": "Distance of a batch from the running statistics, in deviations",
    "variation": "Variation from batch to batch, in deviations",
    "lag": "Lag of the running statistics, in deviations",
    "values_per_channel": "Values per channel in a batch",
}


@dataclass(frozen=True)
class Point:
    """One point of a layer's curves. It averages the calls since the point before, up to `step`."""

    step: int
    distance: float | None
    variation: float | None
    lag: float | None
    values_per_channel: int | None


@dataclass(frozen=True)
class MonitoredLayer:
    """One layer in training. The measures are those of its latest calls, and `history` has them over time."""

    name: str
    calls: int
    distance: float | None
    variation: float | None
    lag: float | None
    values_per_channel: int | None
    non_finite_batches: int
    non_finite_steps: tuple[int, ...]
    history: tuple[Point, ...]


@dataclass(frozen=True, repr=False)
class MonitorReport(Report):
    steps: int
    guard: bool
    layers: tuple[MonitoredLayer, ...]
    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...] = ()

    def _view(self) -> View:
        rows = [
            (label(x.name), x.distance, x.variation, x.lag, x.values_per_channel, x.non_finite_batches, x.calls)
            for x in self.layers
        ]
        marks = sorted({step for layer in self.layers for step in layer.non_finite_steps})
        plots = [
            Curves(
                title,
                {label(x.name): [(p.step, getattr(p, measure)) for p in x.history] for x in self.layers},
                marks,
                "non-finite batch",
                fewest=measure == "values_per_channel",
            )
            for measure, title in _MEASURES.items()
        ]
        title = f"BatchNorm in training{', guarded' if self.guard else ''} (latest calls, in standard deviations)"
        full = table(title, ["layer", "distance", "variation", "lag", "values", "non-finite", "calls"], rows)
        troubled = with_findings(full, [x.name for x in self.layers], self.findings)._replace(title=title)
        if sound := len(self.layers) - len({finding.layer for finding in self.findings}):
            troubled = troubled._replace(
                footer=f"{troubled.footer} And {count(sound, 'layer')} without findings.".strip()
            )
        return View(
            f"{count(len(self.layers), 'layer')} over {count(self.steps, 'step')}: {tally(self.findings)}.",
            full,
            [troubled if troubled.rows else largest_rows(full, [x.distance for x in self.layers], "distances")],
            [*finding_notes(self.findings), *skipped_notes(self.skipped)],
            plots,
        )
