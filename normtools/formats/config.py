"""Read the config.json that timm or transformers keeps beside a model's weights."""

from pathlib import Path
from typing import Any, NamedTuple

from normtools.errors import CheckpointError
from normtools.formats.json_files import read_object
from normtools.formats.manifest import KEY, Architecture, Manifest, Preprocessing, from_json, read_manifest

CONFIG, PROCESSOR_CONFIG = "config.json", "preprocessor_config.json"
GENERATION_CONFIG = "generation_config.json"
COMBINED_CONFIG, IMAGE_PART = "processor_config.json", "image_processor"  # transformers looks here first.


class Description(NamedTuple):
    """A model's architecture, preprocessing and class names, as far as they are known."""

    architecture: Architecture | None = None
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None


def read_description(folder: Path) -> Description:
    path = folder / CONFIG
    config = _read_if_present(path)
    try:
        if "architecture" in config:
            return _describe_timm(config)
        if "model_type" in config:
            return _describe_transformers(config, folder)
    except ValueError as error:
        raise CheckpointError(f"{path} is malformed: {error}; repair it or move it away") from None
    return Description()


def read_edits(folder: Path) -> Manifest | None:
    """Return the manifest of edits in a transformers config. None if there is none, or the config is unreadable."""
    path = folder / CONFIG
    try:
        text = _read_if_present(path).get(KEY)
    except CheckpointError:
        return None
    return read_manifest({KEY: text}, path) if isinstance(text, str) else None


def _describe_timm(config: dict[str, Any]) -> Description:
    settings = config.get("pretrained_cfg", config)  # Old exports are flat.
    args = config.get("model_args") or {}
    if not isinstance(settings, dict) or not isinstance(args, dict):
        raise ValueError("pretrained_cfg and model_args must be objects")
    args = {key: config[key] for key in ("num_classes", "global_pool") if key in config} | args
    if type(args.get("num_classes", 0)) is not int:
        raise ValueError(f"num_classes cannot be {args['num_classes']!r}")
    return Description(
        from_json(Architecture, {"library": "timm", "name": config["architecture"], "args": args}),
        from_json(Preprocessing, settings | {"processor": None}),
        label_names(config.get("label_names") or settings.get("label_names") or settings.get("labels")),
    )


def label_names(names: object) -> tuple[str, ...] | None:
    """Return class names in index order, from a list or an index-to-name mapping."""
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(i), i) for i in range(len(by_index))]
    return tuple(map(str, names)) if isinstance(names, (list, tuple)) and names else None


def _describe_transformers(config: dict[str, Any], folder: Path) -> Description:
    classes, processor = config.get("architectures"), _read_processor(folder)
    generation = _read_if_present(folder / GENERATION_CONFIG) or None
    name = classes[0] if isinstance(classes, list) and classes else "AutoModel"
    return Description(
        from_json(Architecture, {"library": "transformers", "name": name, "args": config, "generation": generation}),
        Preprocessing(processor=processor) if processor else None,
    )


def _read_processor(folder: Path) -> dict[str, Any] | None:
    part = _read_if_present(folder / COMBINED_CONFIG).get(IMAGE_PART)
    return part if isinstance(part, dict) else _read_if_present(folder / PROCESSOR_CONFIG)


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_object(path) if path.is_file() else {}
