"""Make the config files with which timm and transformers open a saved folder."""

from pathlib import Path
from typing import Any

from torch import nn

from normtools.data.model_info import timm_config
from normtools.errors import warn
from normtools.formats.config import COMBINED_CONFIG, CONFIG, IMAGE_PART, PROCESSOR_CONFIG
from normtools.formats.json_files import read_object
from normtools.formats.manifest import Architecture, Manifest
from normtools.layers.config_edits import with_edits

Configs = dict[str, dict[str, Any]]


def config_files(model: nn.Module, manifest: Manifest, folder: Path) -> Configs:
    architecture = manifest.architecture
    if architecture is None or architecture.library == "torchvision" or manifest.changes_tensors:
        warn(
            f"a config cannot describe this model's layers, so open {folder} with normtools rather than timm or "
            "transformers"
        )
    if architecture is None or architecture.library == "torchvision":
        return {}
    if architecture.library == "transformers":
        return _for_transformers(architecture, manifest, folder)
    return {CONFIG: _for_timm(model, architecture, manifest)}


def _for_transformers(architecture: Architecture, manifest: Manifest, folder: Path) -> Configs:
    configs = {CONFIG: with_edits(architecture.args, manifest) | {"architectures": [architecture.name]}}
    if manifest.preprocessing and (processor := manifest.preprocessing.processor):
        configs[PROCESSOR_CONFIG] = processor
        combined = read_object(folder / COMBINED_CONFIG) if (folder / COMBINED_CONFIG).is_file() else {}
        if IMAGE_PART in combined:  # It would outrank ours.
            configs[COMBINED_CONFIG] = combined | {IMAGE_PART: processor}
    return configs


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
