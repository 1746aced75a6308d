"""The result of `swap`, `freeze`, `unfreeze`, `sync`, `unsync` and `fold`."""

import math
from dataclasses import dataclass, field

from normtools.errors import count
from normtools.reports.base import Report, Skipped, grouped, skipped_notes
from normtools.reports.outcome import Evidence, Outcome, as_call, banner
from normtools.reports.statistics import Shift, scatters
from normtools.reports.view import Bars, Curves, Table, View, by_sort, largest_rows, table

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
        if self.relative_error is not None:
            finite = math.isfinite(self.relative_error)
            parts.append(
                f"outputs differ by {self.relative_error:.2g} of their size" if finite else "outputs are not finite"
            )
        return " and ".join(parts) or "the outputs cannot be compared"


@dataclass(frozen=True)
class SwapTrial:
    """One setting that `groups="auto"` tried."""

    groups: int
    rebalance: bool
    metric: str
    score: float
    chosen: bool = False
    lower_is_better: bool = False

    @property
    def gain(self) -> float:
        """The score, negated if lower is better."""
        return -self.score if self.lower_is_better else self.score


@dataclass(frozen=True, repr=False)
class SurgeryReport(Report):
    """What an edit replaced and skipped and, for a swap, what that cost."""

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
    curve: tuple[tuple[int, float], ...] = ()
    distilled: int = 0
    _shifts: tuple[Shift, ...] = ()

    def _view(self) -> View:
        title = f"{self.operation.capitalize()}{' (dry run: nothing changed)' if self.dry_run else ''}"
        rows = [(x.name, x.channels, x.groups, x.error, x.into, x.after, x.activation, x.before) for x in self.layers]
        full = table(title, ["layer", "channels", "groups", "error", "into", "becomes", "activation", "was"], rows)
        sorts = [(x.name, (x.groups, x.after, x.activation, x.before)) for x in self.layers]
        digest = [by_sort(title, ["groups", "becomes", "activation", "was"], sorts)]
        if any(errors := [x.error for x in self.layers]):
            digest.append(largest_rows(full, errors, "errors")._replace(title="The largest errors, in deviations"))
        by_layer = grouped([(x.name, x.note) for x in self.layers if x.note])
        curves = [Curves("Distillation", {"error on held-out samples": self.curve})] if self.curve else []
        return View(
            self._verdict(),
            full,
            digest,
            [*self._curve_in_words(), *by_layer, *skipped_notes(self.skipped), *self.notes],
            [*curves, self._plot(), *scatters(self._shifts, "original layer's output", "new layer's output")],
            self.command or as_call("swap", self.suggestion),
            banner(self.outcome, self.evidence),
            self._trials(),
        )

    def _verdict(self) -> str:
        verdict = f"Would {self.operation}" if self.dry_run else _DONE[self.operation]
        verdict += f" {count(len(self.layers), 'layer')}"
        verdict += f", fitted on {count(self.samples, 'sample')}" if self.fitted else ""
        verdict += f" and distilled for {count(self.distilled, 'step')}" if self.distilled else ""
        verdict += f"; skipped {len(self.skipped)}." if self.skipped else "."
        if self.agreement:
            what = count(self.agreement.samples, "held-out sample") if self.fitted else "the example"
            verdict += f" Against the original on {what}, {self.agreement}."
        return verdict

    def _curve_in_words(self) -> list[str]:
        points = ", ".join(f"{step}: {error:.3g}" for step, error in self.curve)
        return [f"The layers' error on held-out samples, by step: {points}."] if points else []

    def _plot(self) -> Bars:
        names = [layer.name for layer in self.layers]
        if any(layer.error is not None for layer in self.layers):
            return Bars("Remaining error in standard deviations, by depth", names, [x.error for x in self.layers])
        return Bars("Channels in each group, by depth", names, [x.channels / (x.groups or 1) for x in self.layers])

    def _trials(self) -> Table | None:
        if not self.trials:
            return None
        rows = [(t.groups, t.rebalance, f"{t.score:.4g}", "chosen" if t.chosen else "") for t in self.trials]
        return table(f"Trials, by {self.trials[0].metric}", ["groups", "rebalanced", "score", ""], rows)
