"""Make the config files with which timm and transformers open a saved folder."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from normtools.data.model_info import timm_config
from normtools.errors import CheckpointError
from normtools.formats.config import (
    COMBINED_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    IMAGE_PART,
    PROCESSOR_CONFIG,
    label_names,
)
from normtools.formats.inventory import inventory
from normtools.formats.json_files import read_object
from normtools.formats.locate import WEIGHTS
from normtools.formats.manifest import Architecture, Manifest
from normtools.layers.config_edits import with_edits
from normtools.reports.base import plain

Configs = dict[str, dict[str, Any]]
# timm's settings that were chosen for another, and would override or contradict a new value of it.
_DEPENDENT = {"test_input_size": "input_size", "pool_size": "input_size", "test_crop_pct": "crop_pct"}


def config_files(model: nn.Module, manifest: Manifest, folder: Path) -> Configs:
    """Return the configs to write by name, with the other fields of those that the folder already has."""
    architecture = manifest.architecture
    if architecture is None or architecture.library == "torchvision":
        return {}
    if architecture.library == "transformers":
        return _for_transformers(architecture, manifest, folder)
    return {CONFIG: _with_timm_fields(_for_timm(model, architecture, manifest), folder)}


def write_configs(configs: Configs, folder: Path) -> None:
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _existing(path: Path) -> dict[str, Any]:
    return read_object(path) if path.is_file() else {}


def _require_replaceable(old: dict[str, Any], new: dict[str, Any], folder: Path) -> None:
    """Raise CheckpointError for a config that is not this model's, unless normtools wrote all of it."""
    if old and not (old.keys() <= {*new, "label_names"} and inventory(folder / WEIGHTS).ours):
        raise CheckpointError(
            f"{folder / CONFIG} is not this model's config, and saving would overwrite it; "
            "name another folder, or a .safetensors file in this one"
        )


def _for_transformers(architecture: Architecture, manifest: Manifest, folder: Path) -> Configs:
    old = with_edits(_existing(folder / CONFIG), None)
    new = with_edits(architecture.args, manifest) | {"architectures": [architecture.name]}
    if any(old.get(name) != new.get(name) for name in ("model_type", "quantization_config")):
        _require_replaceable(old, new, folder)
        old = {}
    configs = {CONFIG: old | new} | ({GENERATION_CONFIG: architecture.generation} if architecture.generation else {})
    if manifest.preprocessing and (processor := manifest.preprocessing.processor):
        configs[PROCESSOR_CONFIG] = _with_processor_fields(processor, _existing(folder / PROCESSOR_CONFIG))
        combined = _existing(folder / COMBINED_CONFIG)
        if isinstance(part := combined.get(IMAGE_PART), dict):  # It would outrank ours.
            configs[COMBINED_CONFIG] = combined | {IMAGE_PART: _with_processor_fields(processor, part)}
    return configs


def _with_processor_fields(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """Add the old processor's other fields, unless it is of another class, for which they would mean other steps."""
    kind = new.get("image_processor_type")
    return old | new if old.get("image_processor_type", kind) == kind else new


def _with_timm_fields(new: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Add the other fields of the folder's timm config, such as its licence and label descriptions."""
    old = _existing(folder / CONFIG)
    flat = {name: value for name, value in old.items() if name not in ("architecture", "num_features", "labels")}
    before, after = old.get("pretrained_cfg", flat), new["pretrained_cfg"]  # Old exports are flat.
    same_name = str(old.get("architecture")).partition(".")[0] == new["architecture"].partition(".")[0]
    same_classes = old.get("num_classes") == new.get("num_classes", old.get("num_classes"))
    if not (same_name and same_classes and isinstance(before, dict) and "mean" in before):
        _require_replaceable(old, new, folder)
        return new
    changed = {name for name, value in plain(after).items() if before.get(name) != value}
    kept = {name: value for name, value in before.items() if _DEPENDENT.get(name) not in changed}
    merged = old | new | {"pretrained_cfg": kept | after}
    if "label_names" in old and label_names(old["label_names"]) == new.get("label_names"):
        merged["label_names"] = old["label_names"]  # A mapping may have gaps, which our list lacks.
    if "global_pool" in old:
        merged["global_pool"] = new["model_args"].get("global_pool", old["global_pool"])
    return merged


def _for_timm(model: nn.Module, architecture: Architecture, manifest: Manifest) -> dict[str, Any]:
    settings, args = manifest.preprocessing, architecture.args
    pretrained = settings.for_timm() if settings else {}
    # With these, timm can change the head, and adapt the first convolution if that takes three channels.
    parts = ("classifier", "first_conv") if args.get("in_chans", 3) == 3 else ("classifier",)
    pretrained |= {part: names for part in parts if (names := timm_config(model).get(part))}
    classes = {"num_classes": args["num_classes"]} if "num_classes" in args else {}
    others = {name: value for name, value in args.items() if name != "num_classes"}  # transformers passes that itself.
    config = {"architecture": architecture.name, "model_args": others, "pretrained_cfg": pretrained | classes} | classes
    return config | ({"label_names": manifest.labels} if manifest.labels else {})
