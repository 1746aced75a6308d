"""The result of `swap`, `freeze`, `unfreeze`, `sync`, `unsync` and `fold`."""

from dataclasses import dataclass, field

from normtools.errors import count
from normtools.reports.base import Report, Skipped, grouped, skipped_notes
from normtools.reports.outcome import Evidence, Outcome, banner
from normtools.reports.statistics import Shift, scatters
from normtools.reports.view import Bars, View, table

_DONE = {
    "swap": "Swapped",
    "freeze": "Froze",
    "unfreeze": "Unfroze",
    "sync": "Synchronised",
    "unsync": "Unsynchronised",
    "fold": "Folded",
}


@dataclass(frozen=True)
class LayerEdit:
    """One replaced layer. `before` and `after` are class names."""

    name: str
    before: str
    after: str
    channels: int
    groups: int | None = None
    activation: str | None = None
    into: str | None = None
    error: float | None = None
    note: str | None = None


@dataclass(frozen=True)
class Agreement:
    """Two sets of outputs compared: the share of equal predictions, and the relative L2 distance."""

    samples: int
    top1: float | None
    relative_error: float | None

    def __str__(self) -> str:
        parts = [] if self.top1 is None else [f"{self.top1:.0%} of predictions agree"]
        parts += [] if self.relative_error is None else [f"outputs differ by {self.relative_error:.2g} of their size"]
        return " and ".join(parts) or "the outputs cannot be compared"


@dataclass(frozen=True)
class SwapTrial:
    """One setting that `groups="auto"` tried."""

    groups: int
    rebalance: bool
    metric: str
    score: float
    chosen: bool = False

    def __str__(self) -> str:
        setting = count(self.groups, "group") + (", rebalanced" if self.rebalance else "")
        return f"{setting}: {self.score:.3f}{' (chosen)' if self.chosen else ''}"


@dataclass(frozen=True, repr=False)
class SurgeryReport(Report):
    operation: str
    layers: tuple[LayerEdit, ...]
    skipped: tuple[Skipped, ...]
    dry_run: bool = False
    fitted: bool = False
    samples: int = 0
    agreement: Agreement | None = None
    notes: tuple[str, ...] = ()
    outcome: Outcome = "unknown"
    evidence: Evidence | None = None
    suggestion: dict[str, str | int] = field(default_factory=dict, hash=False)
    command: str | None = None
    trials: tuple[SwapTrial, ...] = ()
    _shifts: tuple[Shift, ...] = ()

    def _view(self) -> View:
        verdict = f"Would {self.operation}" if self.dry_run else _DONE[self.operation]
        verdict += f" {count(len(self.layers), 'layer')}"
        verdict += f", fitted on {count(self.samples, 'sample')}" if self.fitted else ""
        verdict += f"; skipped {len(self.skipped)}." if self.skipped else "."
        if self.agreement:
            what = count(self.agreement.samples, "held-out sample") if self.fitted else "the example"
            verdict += f" Against the original on {what}, {self.agreement}."
        rows = [(x.name, x.channels, x.groups, x.error, x.into, x.after, x.activation, x.before) for x in self.layers]
        names = [layer.name for layer in self.layers]
        if any(layer.error is not None for layer in self.layers):
            depth = Bars("Remaining error in standard deviations, by depth", names, [x.error for x in self.layers])
        else:
            sizes = [x.channels / (x.groups or 1) for x in self.layers]
            depth = Bars("Channels in each group, by depth", names, sizes)
        notes = [*grouped([(x.name, x.note) for x in self.layers if x.note]), *skipped_notes(self.skipped), *self.notes]
        if self.trials:
            notes += [f"Trials, by {self.trials[0].metric}:", *(f"  {trial}" for trial in self.trials)]
        return View(
            f"{self.operation.capitalize()}{' (dry run: nothing changed)' if self.dry_run else ''}",
            verdict,
            table(["layer", "channels", "groups", "error", "into", "becomes", "activation", "was"], rows),
            notes,
            [depth, *scatters(self._shifts, "original layer's output", "new layer's output")],
            banner=banner(self.outcome, self.evidence, "swap", self.suggestion, self.command),
        )
