"""Compare the norms of two files or models."""

import math
from collections.abc import Sequence

from normtools.formats.keys import STATISTICS, unwrapped
from normtools.inspection.findings import StoredNorm
from normtools.reports.diagnosis import Change, DiffReport, LayerDiff
from normtools.reports.inspection import LayerInfo
from normtools.reports.statistics import Shift, Statistics, rms


def compare(names: tuple[str, str], before: Sequence[StoredNorm], after: Sequence[StoredNorm]) -> DiffReport:
    old, new = _by_name(before), _by_name(after)
    layers, shifts = [], []
    # A module or a manifest knows the real order of the layers; bare keys do not.
    for name in (
        {**new, **old} if any(norm.info.class_name for norm in after) and new.keys() >= old.keys() else {**old, **new}
    ):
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
    """Every alias too, as a bare file lists them. Wrapper prefixes are dropped where that is unambiguous."""
    named = {name: norm for norm in norms for name in (norm.info.name, *norm.info.aliases)}
    short = {unwrapped(name): norm for name, norm in named.items()}
    return short if len(short) == len(named) else named


def _pair(name: str, a: StoredNorm, b: StoredNorm) -> tuple[LayerDiff, Shift | None]:
    changes: list[Change] = []
    if not _kinds(a.info) & _kinds(b.info):
        changes.append("kind")
    settings = [
        f"{field} {x:g} > {y:g}"
        for field in ("eps", "groups", "momentum")
        if None not in (x := getattr(a.info, field), y := getattr(b.info, field)) and x != y
    ]
    changes += ["settings"] if settings else []
    values = {leaf: (a.values(leaf), b.values(leaf)) for leaf in (*STATISTICS, "weight", "bias")}
    if any(x and y and len(x) != len(y) for x, y in values.values()):
        return LayerDiff(
            name, (*changes, "shape"), a.info.kind, b.info.kind, settings=", ".join(settings) or None
        ), None

    differs = {leaf: not _equal(x, y) for leaf, (x, y) in values.items()}
    (m0, m1), (v0, v1) = values["running_mean"], values["running_var"]
    shift = None
    if m0 and m1 and v0 and v1 and len(m0) == len(v0):
        shift = Shift(Statistics(m0, v0), Statistics(m1, v1), a.info.eps or b.info.eps)
    if any(differs[leaf] for leaf in STATISTICS) and (shift or "kind" not in changes):
        changes.append("statistics")
    changes += ["affine"] if differs["weight"] or differs["bias"] else []
    weight, bias = (
        rms([q - p for p, q in zip(x, y, strict=True)]) if x and y else None
        for x, y in (values["weight"], values["bias"])
    )
    distance = shift.summary()[0] if shift else None
    return LayerDiff(
        name, tuple(changes), a.info.kind, b.info.kind, distance, weight, bias, ", ".join(settings) or None
    ), shift


def _kinds(info: LayerInfo) -> set[str]:
    """What the layer may be. An unknown one with no statistics is at least no ordinary BatchNorm."""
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
