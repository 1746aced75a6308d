"""The result of `inspect`."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from normtools.errors import count, some
from normtools.reports.base import Report, label
from normtools.reports.view import Bars, View, table

Kind = Literal["batch", "frozen_batch", "layer", "rms", "group", "instance", "other", "unknown"]
Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


@dataclass(frozen=True)
class Finding:
    """`step` is where the monitor first saw it."""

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
class LayerInfo:
    """One norm layer. What cannot be known at the report's level is None."""

    name: str
    kind: Kind
    candidates: tuple[Kind, ...] = ()
    class_name: str | None = None
    aliases: tuple[str, ...] = ()
    channels: int | None = None
    axes: tuple[int, ...] | None = None
    reduces: str | None = None
    centered: bool | None = None
    eps: float | None = None
    groups: int | None = None
    weight_shape: tuple[int, ...] | None = None
    bias_shape: tuple[int, ...] | None = None
    requires_grad: bool | None = None
    mode: Literal["train", "eval"] | None = None
    momentum: float | None = None
    activation: str | None = None
    recalibrated: bool | None = None
    buffers: BufferState | None = None
    input_shape: tuple[int, ...] | None = None
    values_per_channel: int | None = None
    calls: int | None = None
    fed_by: str | None = None
    placement: Literal["pre", "post", "final"] | None = None
    behaviour: Behaviour | None = None


@dataclass(frozen=True, repr=False)
class InspectionReport(Report):
    source: str
    level: Literal["file", "module", "behaviour"]
    layers: tuple[LayerInfo, ...]
    findings: tuple[Finding, ...]
    architecture: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def _view(self) -> View:
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(x.kind for x in self.layers).most_common())
        verdict = f"{count(len(self.layers), 'norm layer')}{f' ({kinds})' if kinds else ''}: "
        verdict += f"{tally(self.findings)}."
        rows = [_row(layer) for layer in self.layers]
        names = [layer.name for layer in self.layers]
        medians = [layer.buffers and layer.buffers.var_median for layer in self.layers]
        spread = Bars(
            "Median stored deviation, by depth", names, [math.sqrt(v) if v and v > 0 else None for v in medians]
        )
        widths = Bars("Channels, by depth", names, [layer.channels for layer in self.layers])
        return View(
            f"{self.source}{f' ({self.architecture})' if self.architecture else ''}, {self.level} level",
            verdict,
            table(list(rows[0]) if rows else [], [list(row.values()) for row in rows]),
            [*self.notes, *finding_notes(self.findings)],
            [spread if any(spread.values) else widths],
        )


def finding_notes(findings: Sequence[Finding]) -> list[str]:
    """One paragraph for each code, so that 200 layers with one fault do not fill the screen."""
    by_code: dict[tuple[Severity, str], list[Finding]] = {}
    for finding in sorted(findings, key=lambda f: SEVERITIES.index(f.severity)):
        by_code.setdefault((finding.severity, finding.code), []).append(finding)
    notes = []
    for (severity, code), (first, *rest) in by_code.items():
        where = "" if first.layer is None else f" {label(first.layer)}:"
        more = f" Also in {some([f.layer for f in rest], 5)}." if rest else ""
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
        "axes": layer.reduces if layer.axes is None else layer.axes,
        "groups": layer.groups,
        "eps": layer.eps,
        "place": layer.placement,
        "statistics": buffers and buffers.state,
        "mode": layer.mode,
        "min var": buffers and buffers.var_min,
        "max var": buffers and buffers.var_max,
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
