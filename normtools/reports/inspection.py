"""The result of `inspect`."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from normtools.errors import count, some
from normtools.reports.base import Report, label
from normtools.reports.view import Bars, Table, View, by_sort, first_rows, table

Kind = Literal["batch", "frozen_batch", "layer", "rms", "group", "instance", "other", "unknown"]
# The numbers that a file may give.
Int64 = Annotated[int, msgspec.Meta(ge=1 - 2**63, le=2**63 - 1)]
Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Overflow = Literal["input", "square", "uncentred-square", "sum"]
Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
_OVERFLOW = "fp16-input-overflow"
_SORTED_BY = ("kind", "axes", "groups", "eps", "statistics", "calls", "mode", "place", "class", "could be")


@dataclass(frozen=True)
class Finding:
    """A problem with a layer or the model. For the monitor, `step` is when it first appeared."""

    code: str
    severity: Severity
    layer: str | None
    message: str
    step: int | None = None


@dataclass(frozen=True)
class BufferState:
    """A summary of running statistics. Ranges cover the finite values."""

    state: Literal["updated", "initial", "invalid"]
    dtype: str
    batches_tracked: int | None
    mean_min: float | None
    mean_max: float | None
    var_min: float | None
    var_median: float | None
    var_max: float | None


@dataclass(frozen=True)
class Behaviour:
    """What probing a layer measured. None means that the probe could not settle it."""

    kind: Kind = "unknown"
    axes: tuple[int, ...] | None = None
    groups: int | None = None
    centered: bool | None = None
    mixes_samples_in_train: bool | None = None
    mixes_samples_in_eval: bool | None = None
    running_state: bool | None = None
    eps: float | None = None
    eps_placement: Literal["inside", "outside"] | None = None


@dataclass(frozen=True)
class NormRecord:
    """A layer's settings. Manifests store them in this form.

    Attributes:
        statistics: The names of its running mean and variance, if other names than torch's were registered.
    """

    name: str
    kind: Kind
    class_name: str | None = None
    aliases: tuple[str, ...] = ()
    channels: Int64 | None = None
    axes: tuple[Int64, ...] | None = None
    reduces: str | None = None
    centered: bool | None = None
    eps: Finite | None = None
    groups: Int64 | None = None
    momentum: Finite | None = None
    activation: str | None = None
    recalibrated: bool | None = None
    statistics: tuple[str, str] | None = None


@dataclass(frozen=True)
class LayerInfo(NormRecord):
    """A layer's settings and state. What cannot be known at the report's level is None.

    Attributes:
        headroom: The factor by which its input may grow until that, or a square of it, overflows in fp16.
        overflow: The first step of the norm that overflows in fp16.
    """

    candidates: tuple[Kind, ...] = ()
    weight_shape: tuple[int, ...] | None = None
    bias_shape: tuple[int, ...] | None = None
    requires_grad: bool | None = None
    mode: Literal["train", "eval"] | None = None
    buffers: BufferState | None = None
    input_shape: tuple[int, ...] | None = None
    values_per_channel: int | None = None
    calls: int | None = None
    fed_by: str | None = None
    placement: Literal["pre", "post", "final"] | None = None
    behaviour: Behaviour | None = None
    largest_input: float | None = None
    headroom: float | None = None
    overflow: Overflow | None = None


@dataclass(frozen=True, repr=False)
class InspectionReport(Report):
    """A model's norms and findings. `keep_in_float32` holds the paths of the modules that fp16 would overflow."""

    source: str
    level: Literal["file", "module", "behaviour"]
    layers: tuple[LayerInfo, ...]
    findings: tuple[Finding, ...]
    architecture: str | None = None
    notes: tuple[str, ...] = ()
    keep_in_float32: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def _view(self) -> View:
        rows = [_row(layer) for layer in self.layers]
        title = f"{self.source}{f' ({self.architecture})' if self.architecture else ''}, {self.level} level"
        full = table(title, list(rows[0]) if rows else [], [list(row.values()) for row in rows])
        sorts = by_sort(title, _SORTED_BY, [(str(row["layer"]), tuple(map(row.get, _SORTED_BY))) for row in rows])
        overflowing = sorted((x for x in self.layers if x.overflow), key=lambda x: x.headroom or 0)
        findings = _worst_overflow_first(self.findings, overflowing)
        digest = [with_findings(full, [layer.name for layer in self.layers], findings), sorts]
        notes = [*finding_notes(findings, overflowing), *self._headroom_notes(), *self.notes]
        return View(self._verdict(), full, digest, notes, [*self._headroom_plot(), self._plot()])

    def _headroom_notes(self) -> list[str]:
        if self.level != "behaviour":
            squaring = any({"layer", "rms"} & {layer.kind, *layer.candidates} for layer in self.layers)
            return ["--deep or --data also checks for overflow in fp16."] if squaring else []
        if not self.keep_in_float32:
            return []
        return [
            f"keep_in_float32, also in --json, lists the {count(len(self.keep_in_float32), 'module')} for an exporter."
        ]

    def _headroom_plot(self) -> list[Bars]:
        bits = [math.log2(layer.headroom) if layer.headroom else None for layer in self.layers]
        title = "Headroom in fp16 by depth, in doublings of the input; below 0 it overflows"
        return [Bars(title, [layer.name for layer in self.layers], bits)] if self.level == "behaviour" else []

    def _verdict(self) -> str:
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(x.kind for x in self.layers).most_common())
        verdict = f"{count(len(self.layers), 'norm layer')}{f' ({kinds})' if kinds else ''}: {tally(self.findings)}."
        if any(finding.severity != "info" for finding in self.findings):
            return f"{verdict} Each finding below says what to do."
        if self.level != "behaviour" and any(x.buffers and x.buffers.state == "updated" for x in self.layers):
            return f"{verdict} To see whether the statistics suit your data, use drift."
        return verdict

    def _plot(self) -> Bars:
        names = [layer.name for layer in self.layers]
        medians = [layer.buffers and layer.buffers.var_median for layer in self.layers]
        deviations = [math.sqrt(v) if v and v > 0 else None for v in medians]
        if any(deviations):
            return Bars("Median stored deviation, by depth", names, deviations)
        return Bars("Channels, by depth", names, [layer.channels for layer in self.layers])


def with_findings(full: Table, names: Sequence[str], findings: Sequence[Finding]) -> Table:
    """The rows of the layers with errors, and then of those with warnings."""
    rows = {name: row for row, name in enumerate(names)}
    serious = sorted((f for f in findings if f.severity != "info"), key=lambda f: SEVERITIES.index(f.severity))
    order = list(dict.fromkeys(rows[f.layer] for f in serious if f.layer in rows))
    found = first_rows(full, order, lambda rest: f"And {count(len(rest), 'more layer')} with findings.")
    return found._replace(title="Layers with errors or warnings")


def _worst_overflow_first(findings: Sequence[Finding], overflowing: Sequence[LayerInfo]) -> list[Finding]:
    ranks = {layer.name: rank for rank, layer in enumerate(overflowing)}
    return sorted(findings, key=lambda f: ranks.get(f.layer or "", -1) if f.code == _OVERFLOW else -1)


def finding_notes(findings: Sequence[Finding], layers: Sequence[LayerInfo] = ()) -> list[str]:
    """One paragraph for each code and way to overflow, so that 200 layers with one fault do not fill the screen."""
    ways: dict[str | None, Overflow | None] = {layer.name: layer.overflow for layer in layers}
    by_code: dict[tuple[Severity, str, Overflow | None], list[Finding]] = {}
    for finding in sorted(findings, key=lambda f: SEVERITIES.index(f.severity)):
        way = ways.get(finding.layer) if finding.code == _OVERFLOW else None
        by_code.setdefault((finding.severity, finding.code, way), []).append(finding)
    notes = []
    for (severity, code, _), (first, *rest) in by_code.items():
        where = "" if first.layer is None else f" {label(first.layer)}:"
        more = f" Findings of this kind are also in {some([f.layer for f in rest], 5)}." if rest else ""
        notes.append(f"{severity} [{code}]{where} {first.message}{more}")
    return notes


def tally(findings: Sequence[Finding]) -> str:
    numbers = Counter(finding.severity for finding in findings)
    return f"{count(numbers['error'], 'error')}, {count(numbers['warning'], 'warning')}"


def _row(layer: LayerInfo) -> dict[str, object]:
    buffers = layer.buffers
    affine = [word for word, s in (("weight", layer.weight_shape), ("bias", layer.bias_shape)) if s is not None]
    return {
        "layer": label(layer.name),
        "kind": layer.kind,
        "channels": layer.channels if layer.input_shape is None else None,
        "input": layer.input_shape and "x".join(map(str, layer.input_shape)),
        "largest": layer.largest_input,
        "overflow": layer.overflow,
        "axes": layer.reduces if layer.axes is None else layer.axes,
        "groups": layer.groups,
        "eps": layer.eps,
        "place": layer.placement,
        "statistics": buffers and buffers.state,
        "mode": layer.mode,
        "min var": buffers and buffers.var_min,
        "max var": buffers and buffers.var_max,
        "headroom": layer.headroom,
        "could be": "/".join(layer.candidates) if layer.kind == "unknown" and layer.candidates else None,
        "batches": buffers and buffers.batches_tracked,
        "momentum": layer.momentum,
        "centred": layer.centered,
        "affine": "+".join(affine) or "none",
        "activation": layer.activation,
        "calls": layer.calls,
        "values": layer.values_per_channel,
        "fed by": layer.fed_by,
        "class": layer.class_name,
    }
