"""The result of `recalibrate` and `apply`."""

from dataclasses import dataclass, field

from normtools.errors import count
from normtools.reports.base import Report, Skipped, label, skipped_notes
from normtools.reports.outcome import Evidence, Outcome, as_call, banner
from normtools.reports.statistics import Shift, scatters
from normtools.reports.view import Bars, Table, View, largest_rows, table

SMALL_ERROR, LARGE_ERROR = 0.02, 0.1  # Of sampling, in standard deviations.
PADDING_LEFT_OUT = "The padding that {} marks was left out."


@dataclass(frozen=True)
class LayerMove:
    """How far a layer's statistics moved, in standard deviations."""

    name: str
    distance: float
    mean_shift: float
    scale_shift: float
    values_per_channel: int | None = None
    sampling_error: float | None = None
    keep: float | None = None


@dataclass(frozen=True)
class Trial:
    """One candidate's score. Under a `guard`, each layer has its own keep, and `keep` is their mean."""

    keep: float
    score: float
    guard: str | None = None
    chosen: bool = False


@dataclass(frozen=True)
class Validation:
    """The score of each `keep` tried. `samples` is None for a scoring function."""

    metric: str
    samples: int | None
    trials: tuple[Trial, ...]
    lower_is_better: bool = False


@dataclass(frozen=True, repr=False)
class CalibrationReport(Report):
    method: str
    exact: bool
    changed: bool
    keep: float
    samples: int
    batches: int
    waves: int
    passes: int
    layers: tuple[LayerMove, ...]
    skipped: tuple[Skipped, ...]
    mask: str | None = None
    ranks: int = 1
    validation: Validation | None = None
    predictions_changed: int | None = None
    predictions_compared: int | None = None
    notes: tuple[str, ...] = ()
    remaining_error: float | None = None
    outcome: Outcome = "unknown"
    evidence: Evidence | None = None
    suggestion: dict[str, str | int] = field(default_factory=dict, hash=False)
    command: str | None = None
    _shifts: tuple[Shift, ...] = ()
    sampling_error: float | None = None
    too_few_samples: bool = False

    def _view(self) -> View:
        notes = [*self._sampling_notes(), *skipped_notes(self.skipped), *self.notes]
        if self.mask:
            notes.append(PADDING_LEFT_OUT.format(self.mask))
        return _moves("Recalibration", self._verdict(), self.layers, notes, self._shifts)._replace(
            banner=banner(self.outcome, self.evidence),
            command=self.command or as_call("recalibrate", self.suggestion),
            trials=self._trials(),
        )

    def _verdict(self) -> str:
        data = f"{count(self.samples, 'sample')} in {count(self.batches, 'batch')}"
        data += f" on {self.ranks} ranks" if self.ranks > 1 else ""
        if self.changed:
            keep = f"keep {self.keep:.2g}{' on average' if len({x.keep for x in self.layers}) > 1 else ''}"
            return f"Recalibrated {count(len(self.layers), 'layer')} on {data}: method {self.method}, {keep}."
        if self.keep < 1:
            return "Left the model as it was, because every layer was skipped."
        return f"Left the model as it was, after measuring {data}."

    def _trials(self) -> Table | None:
        if self.validation is None:
            return None
        size = f" on {count(self.validation.samples, 'sample')}" if self.validation.samples else ""
        rows = [(_named(t), f"{t.score:.4g}", "chosen" if t.chosen else "") for t in self.validation.trials]
        return table(f"Trials, by {self.validation.metric}{size}", ["keep", "score", ""], rows)

    def _sampling_notes(self) -> list[str]:
        if self.sampling_error is None or (self.too_few_samples and self.sampling_error <= LARGE_ERROR):
            unknown = "Too few samples: it takes at least two in each layer to estimate the sampling error."
            return [unknown] if self.too_few_samples else []
        error = f"The sampling error is {self.sampling_error:.2g} standard deviations in the worst layer"
        if not self.too_few_samples:
            return [f"{error}."]
        if self.method == "ema":
            return [f"Too few samples. {error}; ema counts only the last few batches, and method auto counts all."]
        times = (self.sampling_error / SMALL_ERROR) ** 2
        return [f"Too few samples. {error}; about {float(f'{times:.2g}'):,.0f} times as many give {SMALL_ERROR}."]


@dataclass(frozen=True, repr=False)
class ApplyReport(Report):
    source: str
    layers: tuple[LayerMove, ...]
    same_weights: bool
    _shifts: tuple[Shift, ...] = ()
    notes: tuple[str, ...] = ()

    def _view(self) -> View:
        notes = [*self.notes, *([] if self.same_weights else ["These statistics were saved with other weights."])]
        verdict = f"Applied the statistics of {count(len(self.layers), 'layer')}."
        return _moves(f"Statistics from {self.source}", verdict, self.layers, notes, self._shifts)


def _named(trial: Trial) -> str:
    if trial.guard:
        return f"{trial.keep:.2g} ({trial.guard} guard)"
    return "1 (stored)" if trial.keep == 1 else f"{trial.keep:g}"


def _moves(
    title: str, verdict: str, layers: tuple[LayerMove, ...], notes: list[str], shifts: tuple[Shift, ...]
) -> View:
    names, distances = [label(layer.name) for layer in layers], [layer.distance for layer in layers]
    rows = [(label(x.name), x.distance, x.mean_shift, x.scale_shift, x.keep, x.values_per_channel) for x in layers]
    columns = ["layer", "moved", "mean", "scale", "keep", "values per channel"]
    full = table(f"{title} (moves are in standard deviations)", columns, rows)
    depth = Bars("Distance moved in standard deviations, by depth", names, distances)
    return View(
        verdict, full, [largest_rows(full, distances, "moves")], notes, [depth, *scatters(shifts, "stored", "new")]
    )
