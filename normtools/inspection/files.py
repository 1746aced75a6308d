"""File-level inspection: what keys, shapes, a manifest and a config can tell."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from normtools.formats.config import Description
from normtools.formats.keys import STATISTICS, by_module, could_be_norm, join, natural_order
from normtools.formats.manifest import Manifest
from normtools.formats.storage import Place, StoredTensor
from normtools.formats.weight_sets import PickledModule, Weights
from normtools.inspection.findings import StoredNorm, check_buffers, stored_norm
from normtools.reports.inspection import InspectionReport, Kind, NormRecord

Tensors = Mapping[str, StoredTensor]
_NORM_NAME = re.compile(r"norm|rms|(^|_)(ln|bn|gn)", re.IGNORECASE)
_OTHER_NAME = re.compile(
    r"relu|nonlin|loss|criterion|(^|_)act(iv|s?$|[_\d])|^(?-i:A)$", re.IGNORECASE
)  # The last as in MONAI.
_INITIAL_SLOPE = 0.25


class Contents(NamedTuple):
    weights: Weights
    manifest: Manifest | None
    description: Description


def norms_in_file(contents: Contents) -> list[StoredNorm]:
    (_, tensors, pickled, _), manifest, description = contents
    if pickled:
        from normtools.formats.pickled_modules import pickled_norms

        return [_from_pickle(record, pickled[record.name]) for record in pickled_norms(pickled)]
    modules = by_module(tensors)
    known: list[StoredNorm] = []
    if manifest:
        for record in manifest.norms:
            paths = [manifest.published.get(name, name) for name in (record.name, *record.aliases)]
            found = [modules.pop(path) for path in paths if path in modules]
            known.append(stored_norm(record, _under_usual_names(record, found[0] if found else {})))
        # The manifest lists every norm that the catalog knew; only statistics prove that it missed one.
        modules = {name: own for name, own in modules.items() if "running_var" in own}
    config = _norm_config(description, tensors)
    names = [
        name for name, own in modules.items() if could_be_norm(own) and not _is_other_vector(name, modules, description)
    ]
    layers = sorted(_with_aliases(names, modules), key=lambda paths: natural_order(paths[0]))
    return known + [_from_keys(name, tuple(aliases), modules[name], config) for name, *aliases in layers]


def _under_usual_names(record: NormRecord, own: Tensors) -> Tensors:
    """Return a layer's tensors with its registered statistics as `running_mean` and `running_var`."""
    usual = dict(zip(record.statistics or STATISTICS, STATISTICS, strict=True))
    return {usual.get(leaf, leaf): tensor for leaf, tensor in own.items()}


def _with_aliases(names: list[str], modules: Mapping[str, Tensors]) -> list[list[str]]:
    """Group the paths whose tensors are the very same bytes of the file, as those of a shared layer are."""
    groups: dict[object, list[str]] = {}
    for name in names:
        places = {leaf: tensor.place for leaf, tensor in modules[name].items()}
        # Bytes inside a pickle have no position, and compare by value.
        located = all(isinstance(place, Place) and place.storage.pickled is None for place in places.values())
        groups.setdefault(frozenset(places.items()) if located else name, []).append(name)
    return list(groups.values())


def _from_pickle(record: NormRecord, module: PickledModule) -> StoredNorm:
    candidates: tuple[Kind, ...] = ()
    if record.kind == "unknown":
        tracked = "track_running_stats" in module.settings
        candidates = ("batch", "instance") if tracked else ("layer", "rms", "other")
    info, tensors, *_ = stored_norm(record, module.tensors, candidates)
    training = module.settings.get("training")
    return StoredNorm(replace(info, mode="train" if training else "eval") if type(training) is bool else info, tensors)


def _is_other_vector(name: str, modules: Mapping[str, Tensors], description: Description) -> bool:
    """Return True if a lone weight vector's name, place, value or config shows it to be a PReLU's or a loss's."""
    own = modules[name]
    parent, _, last = name.rpartition(".")
    if own.keys() != {"weight"} or _NORM_NAME.search(last):
        return False
    if _OTHER_NAME.search(last) or (last.isdecimal() and _OTHER_NAME.search(parent.rpartition(".")[2])):
        return True
    if last.isdecimal() and len(last) < 9:
        before = modules.get(join(parent, str(int(last) - 1)), {})
        if "running_var" in before or ("bias" in before and could_be_norm(before)):  # No norm follows a norm.
            return True
    args = description.architecture.args if description.architecture else {}
    if any("act" in key and str(value).lower() == "prelu" for key, value in args.items()):
        return True
    return set(own["weight"].values() or ()) == {_INITIAL_SLOPE}


def inspect_contents(source: str, contents: Contents) -> InspectionReport:
    (weights, manifest, description), norms = contents, norms_in_file(contents)
    notes = []
    if weights.modules:
        notes.append(f"Classes and settings come from the pickled {weights.modules[''].cls.name}. None of it was run.")
    elif manifest is None and any(norm.info.eps is not None for norm in norms):
        notes.append("Kinds and eps of layers without statistics come from config.json.")
    if any(norm.info.kind == "unknown" for norm in norms):
        notes.append(
            "Keys cannot tell these kinds apart, or show that buffers are missing. "
            "With the architecture (--arch, --factory or --deep) they are known."
        )
    architecture = description.architecture.name if description.architecture else None
    layers = tuple(norm.info for norm in norms)
    return InspectionReport(source, "file", layers, tuple(check_buffers(norms)), architecture, tuple(notes))


def _from_keys(name: str, aliases: tuple[str, ...], own: Tensors, config: dict[str, Any]) -> StoredNorm:
    shape = next(own[leaf].shape for leaf in ("running_var", "running_mean", "weight") if leaf in own)
    if all(leaf in own for leaf in STATISTICS):
        record = NormRecord(name, "batch", aliases=aliases, channels=math.prod(shape), centered=True)
        return stored_norm(record, own, ("batch", "frozen_batch", "instance"))
    candidates: tuple[Kind, ...] = ("batch", "other")
    kind: Kind = "unknown"
    eps = None
    if not any(leaf in own for leaf in STATISTICS):
        candidates = ("layer", "group", "instance", "batch") if "bias" in own else ("rms", "layer", "group", "other")
        candidates = candidates if len(shape) == 1 else ("layer", "other")
        if len(shape) == 1 and config:
            ((key, eps),) = config.items()
            kind = _kind_from_config(key, has_bias="bias" in own)
    centered = {"layer": True, "rms": False}.get(kind)
    record = NormRecord(name, kind, aliases=aliases, channels=shape[-1] if shape else None, eps=eps, centered=centered)
    return stored_norm(record, own, candidates if kind == "unknown" else ())


def _kind_from_config(eps_key: str, has_bias: bool) -> Kind:
    """Return the kind that the eps key names, if the bias agrees. T5, for one, calls RMSNorm a layer norm."""
    if has_bias:
        return "layer" if "layer" in eps_key else "unknown"
    return "rms" if "rms" in eps_key else "unknown"


def _norm_config(description: Description, tensors: Tensors) -> dict[str, Any]:
    """Return a plain transformer's one eps setting. Empty for convolutional or composite models."""
    if description.architecture is None or description.architecture.library != "transformers":
        return {}
    args = description.architecture.args
    settings = {key: v for key, v in args.items() if "norm" in key and "eps" in key and type(v) is float}
    convolutions = sum(len(t.shape) > 2 and key.endswith(".weight") for key, t in tensors.items())
    composite = any(
        key.endswith("_config") and isinstance(value, dict) and "model_type" in value for key, value in args.items()
    )
    return settings if len(settings) == 1 and convolutions <= 1 and not composite else {}
