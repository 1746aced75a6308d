"""File-level inspection: what keys, shapes, a manifest and a config can tell."""

import math
from collections.abc import Mapping
from typing import Any

from normtools.formats.config import Description
from normtools.formats.keys import STATISTICS, by_module, could_be_norm, natural_order
from normtools.formats.manifest import Manifest, NormRecord
from normtools.formats.tensors import StoredTensor
from normtools.inspection.findings import StoredNorm, check_buffers, stored_norm
from normtools.reports.inspection import InspectionReport, Kind

Tensors = Mapping[str, StoredTensor]


def norms_in_file(tensors: Tensors, manifest: Manifest | None, description: Description) -> list[StoredNorm]:
    modules = by_module(tensors)
    known: list[StoredNorm] = []
    if manifest:
        known = [stored_norm(record, modules.get(record.name, {})) for record in manifest.norms]
        for record in manifest.norms:
            for name in (record.name, *record.aliases):
                modules.pop(name, None)
        # The manifest lists every norm that the catalog knew; only statistics prove that it missed one.
        modules = {name: own for name, own in modules.items() if "running_var" in own}
    config = _norm_config(description, tensors)
    names = sorted((name for name, own in modules.items() if could_be_norm(own)), key=natural_order)
    return known + [_from_keys(name, modules[name], config) for name in names]


def inspect_tensors(
    source: str, tensors: Tensors, manifest: Manifest | None, description: Description
) -> InspectionReport:
    norms = norms_in_file(tensors, manifest, description)
    notes = []
    if manifest is None and any(norm.info.eps is not None for norm in norms):
        notes.append("Kinds and eps of layers without statistics come from config.json.")
    if any(norm.info.kind == "unknown" for norm in norms):
        notes.append(
            "Keys cannot tell these kinds apart, or show that buffers are missing. "
            "With the architecture (--arch, --factory or --deep) they are known."
        )
    architecture = description.architecture.name if description.architecture else None
    layers = tuple(norm.info for norm in norms)
    return InspectionReport(source, "file", layers, tuple(check_buffers(norms)), architecture, tuple(notes))


def _from_keys(name: str, own: Tensors, config: dict[str, Any]) -> StoredNorm:
    shape = next(own[leaf].shape for leaf in ("running_var", "running_mean", "weight") if leaf in own)
    if all(leaf in own for leaf in STATISTICS):
        record = NormRecord(name, "batch", channels=math.prod(shape), centered=True)
        return stored_norm(record, own, ("batch", "frozen_batch", "instance"))
    candidates: tuple[Kind, ...] = ("batch", "other")
    kind: Kind = "unknown"
    eps = None
    if not any(leaf in own for leaf in STATISTICS):
        candidates = ("layer", "group", "instance", "batch") if "bias" in own else ("rms", "layer", "group", "other")
        candidates = candidates if len(shape) == 1 else ("layer", "other")
        if len(shape) == 1 and config:
            ((key, eps),) = config.items()
            # T5 calls its RMSNorm a layer norm, so the key must agree with the tensors.
            kind = (
                "rms" if "rms" in key and "bias" not in own else "layer" if "layer" in key and "bias" in own else kind
            )
    record = NormRecord(
        name, kind, channels=shape[-1] if shape else None, eps=eps, centered={"layer": True, "rms": False}.get(kind)
    )
    return stored_norm(record, own, candidates if kind == "unknown" else ())


def _norm_config(description: Description, tensors: Tensors) -> dict[str, Any]:
    """The one eps setting of a plain transformer. In convolutional or composite models, norms vary."""
    if description.architecture is None or description.architecture.library != "transformers":
        return {}
    args = description.architecture.args
    settings = {key: v for key, v in args.items() if "norm" in key and "eps" in key and type(v) is float}
    convolutions = sum(len(t.shape) > 2 and key.endswith(".weight") for key, t in tensors.items())
    composite = any(
        key.endswith("_config") and isinstance(value, dict) and "model_type" in value for key, value in args.items()
    )
    return settings if len(settings) == 1 and convolutions <= 1 and not composite else {}
