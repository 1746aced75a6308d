"""Describe the norms of a pickled module from its class names and attributes, without unpickling it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from normtools.errors import CheckpointError
from normtools.formats import classes
from normtools.formats.keys import STATISTICS, could_be_norm
from normtools.formats.manifest import EDITS_ATTRIBUTE, RECALIBRATED_ATTRIBUTE, Edit, Manifest, from_json
from normtools.formats.storage import are_sizes
from normtools.formats.unpickling import Instance, as_mapping, attributes
from normtools.formats.weight_sets import PickledModule
from normtools.reports.inspection import NormRecord

Modules = Mapping[str, PickledModule]


def pickled_norms(modules: Modules) -> list[NormRecord]:
    """Return a record for each norm. A pickle names no base classes, so unknown ones are judged by their tensors."""
    records = []
    for names in _paths(modules):
        module = modules[names[0]]
        settings = SimpleNamespace(**{k: _plain(v) for k, v in module.settings.items() if not k.startswith("_")})
        entry = _known(module) or _guess(module, settings)
        if entry is None:
            continue
        vector = next((module.tensors[n] for n in ("running_var", "weight") if n in module.tensors), None)
        channels = classes.declared_channels(settings) or (vector and math.prod(vector.shape)) or None
        act = module.children.get("act") if entry.fused else None
        record = replace(
            classes.settings_of(names[0], settings, entry, channels),
            class_name=module.cls.name,
            aliases=tuple(names[1:]),
            activation=act.name if act and act.name != "Identity" else None,
            recalibrated=RECALIBRATED_ATTRIBUTE in module.settings if entry.kind in classes.BATCH_KINDS else None,
        )
        records.append(record)
    return records


def pickled_manifest(modules: Modules, source: object) -> Manifest:
    """Return a manifest of the module's norms and edits, so that loading can repeat them on another model."""
    edits = []
    for names in _paths(modules):
        steps = modules[names[0]].settings.get(EDITS_ATTRIBUTE)
        for step in steps if isinstance(steps, tuple) else ():
            fields = {k: _plain(v) for k, v in (as_mapping(step) or attributes(step)).items()}
            try:
                edits.append(replace(from_json(Edit, fields), layer=names[0]))
            except ValueError as error:
                raise CheckpointError(f"{source} has a malformed edit ({error}); save the model again") from None
    # A guess at a kind must not stop a load.
    records = (r if _known(modules[r.name]) else replace(r, kind="unknown") for r in pickled_norms(modules))
    return Manifest(norms=tuple(records), edits=tuple(edits))


def _paths(modules: Modules) -> list[list[str]]:
    """Return each distinct module's paths. A shared module has several."""
    found: dict[int, list[str]] = {}
    for path, module in modules.items():
        found.setdefault(module.identity, []).append(path)
    return list(found.values())


def _known(module: PickledModule) -> classes.Entry | None:
    return classes.built_in(module.cls.module, module.cls.name)


def _guess(module: PickledModule, settings: SimpleNamespace) -> classes.Entry | None:
    if all(name in module.tensors for name in STATISTICS):
        frozen = "weight" in module.tensors and "weight" not in module.parameters
        return classes.Entry("frozen_batch" if frozen else "batch", trusted=False)
    if hasattr(settings, "track_running_stats"):  # Batch and instance norms share their attributes.
        return classes.Entry("unknown", trusted=False)
    if hasattr(settings, "num_groups") and hasattr(settings, "num_channels"):
        return classes.Entry("group", groups="num_groups", trusted=False)
    unknown = classes.Entry("unknown", trusted=False)
    return unknown if could_be_norm(module.tensors) and classes.eps_of(settings, unknown) is not None else None


def _plain(value: Any) -> Any:
    """Return the value if it is a text, a shape or a number that fits in 64 bits, and otherwise None."""
    if isinstance(value, Instance) and len(value.args) == 1:  # A torch.Size.
        value = value.args[0]
    if isinstance(value, (int, float)):
        return value if abs(value) < 2**63 else None
    return value if isinstance(value, str) or are_sizes(value) else None
