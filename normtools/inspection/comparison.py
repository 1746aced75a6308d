"""Compare the norms of two files or models."""

import math
from collections.abc import Sequence
from dataclasses import replace

from normtools.formats.keys import STATISTICS, unwrapped
from normtools.inspection.findings import StoredNorm
from normtools.reports.diagnosis import Change, DiffReport, LayerDiff
from normtools.reports.inspection import LayerInfo
from normtools.reports.statistics import Shift, Statistics, rms

_BeforeAndAfter = tuple[Sequence[float] | None, Sequence[float] | None]


def compare(names: tuple[str, str], before: Sequence[StoredNorm], after: Sequence[StoredNorm]) -> DiffReport:
    old, new = _by_name(before), _by_name(after)
    layers, shifts = [], []
    # A module or a manifest knows the real order of the layers; bare keys do not.
    after_knows_order = any(norm.info.class_name for norm in after) and new.keys() >= old.keys()
    for name in new if after_knows_order else old | new:
        if name not in new:
            layers.append(LayerDiff(name, ("removed",), old[name].info.kind, None))
        elif name not in old:
            layers.append(LayerDiff(name, ("added",), None, new[name].info.kind))
        else:
            layer, shift = _pair(name, old[name], new[name])
            layers.append(layer)
            shifts += [shift] if shift else []
    changed = tuple(layer for layer in layers if layer.changes)
    return DiffReport(*names, changed, tuple(layer.name for layer in layers if not layer.changes), tuple(shifts))


def _by_name(norms: Sequence[StoredNorm]) -> dict[str, StoredNorm]:
    """Index norms by their names and aliases, without wrapper prefixes where that is unambiguous."""
    named = {name: norm for norm in norms for name in (norm.info.name, *norm.info.aliases)}
    short = {unwrapped(name): norm for name, norm in named.items()}
    return short if len(short) == len(named) else named


def _pair(name: str, a: StoredNorm, b: StoredNorm) -> tuple[LayerDiff, Shift | None]:
    layer = _compare_settings(name, a.info, b.info)
    values = {leaf: (a.values(leaf), b.values(leaf)) for leaf in (*STATISTICS, "weight", "bias")}
    if any(x and y and len(x) != len(y) for x, y in values.values()):
        return replace(layer, changes=(*layer.changes, "shape")), None
    differing = {leaf for leaf, (x, y) in values.items() if not _equal(x, y)}
    shift, changes = _shift(values["running_mean"], values["running_var"], a.info.eps or b.info.eps), layer.changes
    if differing & set(STATISTICS) and (shift or "kind" not in changes):  # Another kind has none to compare.
        changes += ("statistics",)
    if differing & {"weight", "bias"}:
        changes += ("affine",)
    weight, bias = _change(values["weight"]), _change(values["bias"])
    distance = shift.summary()[0] if shift else None
    return replace(layer, changes=changes, distance=distance, weight_change=weight, bias_change=bias), shift


def _compare_settings(name: str, a: LayerInfo, b: LayerInfo) -> LayerDiff:
    pairs = {field: (getattr(a, field), getattr(b, field)) for field in ("eps", "groups", "momentum")}
    settings = [f"{field} {x:g} > {y:g}" for field, (x, y) in pairs.items() if None not in (x, y) and x != y]
    changes: tuple[Change, ...] = () if _kinds(a) & _kinds(b) else ("kind",)
    if settings:
        changes += ("settings",)
    return LayerDiff(name, changes, a.kind, b.kind, settings=", ".join(settings) or None)


def _shift(means: _BeforeAndAfter, variances: _BeforeAndAfter, eps: float | None) -> Shift | None:
    (m0, m1), (v0, v1) = means, variances
    if m0 and m1 and v0 and v1 and len(m0) == len(v0):
        return Shift(Statistics(m0, v0), Statistics(m1, v1), eps)
    return None


def _change(values: _BeforeAndAfter) -> float | None:
    before, after = values
    return rms([new - old for old, new in zip(before, after, strict=True)]) if before and after else None


def _kinds(info: LayerInfo) -> set[str]:
    """Return the kinds that a layer may be. An unknown one without statistics is no ordinary BatchNorm."""
    kinds: set[str] = {info.kind, *info.candidates}
    if info.kind == "unknown" and info.buffers is None:
        kinds.discard("batch")
    if info.kind == "batch" and info.candidates:
        kinds.discard("instance")
    return kinds


def _equal(x: Sequence[float] | None, y: Sequence[float] | None) -> bool:
    if x is None or y is None:
        return x is y
    return all(p == q or (math.isnan(p) and math.isnan(q)) for p, q in zip(x, y, strict=True))
