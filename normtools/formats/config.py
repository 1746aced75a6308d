"""What a timm or transformers config.json says about the weights beside it."""

from pathlib import Path
from typing import Any, NamedTuple

from normtools.errors import CheckpointError
from normtools.formats.manifest import KEY, Architecture, Manifest, Preprocessing, from_json, read_manifest
from normtools.formats.text import read_object

CONFIG, PROCESSOR_CONFIG = "config.json", "preprocessor_config.json"
COMBINED_CONFIG, IMAGE_PART = "processor_config.json", "image_processor"  # transformers looks here first.


class Description(NamedTuple):
    """What a model is, apart from its tensors."""

    architecture: Architecture | None = None
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None


def read_description(folder: Path) -> Description:
    path = _find(folder, CONFIG)
    if path is None:
        return Description()
    config = _normalised(read_object(path))
    try:
        if "architecture" in config:
            return describe_timm(config)
        if "model_type" in config:
            return _describe_transformers(config, _read_processor(folder))
    except ValueError as error:
        raise CheckpointError(f"{path} is malformed: {error}; repair it or move it away") from None
    return Description()


def _read_processor(folder: Path) -> dict[str, Any] | None:
    combined, own = _find(folder, COMBINED_CONFIG), _find(folder, PROCESSOR_CONFIG)
    part = _normalised(read_object(combined)).get(IMAGE_PART) if combined else None
    if isinstance(part, dict):
        return _normalised(part)
    return _normalised(read_object(own)) if own else None


def read_edits(folder: Path) -> Manifest | None:
    """Those in a transformers config. A config that cannot be read is an error only where it is needed."""
    path = _find(folder, CONFIG)
    try:
        text = read_object(path).get(KEY) if path else None
    except CheckpointError:
        return None
    return read_manifest({KEY: text}, path) if isinstance(text, str) else None


def describe_timm(config: dict[str, Any]) -> Description:
    settings = config.get("pretrained_cfg", config)  # Old exports are flat.
    args = config.get("model_args") or {}
    if not isinstance(settings, dict) or not isinstance(args, dict):
        raise ValueError("pretrained_cfg and model_args must be objects")
    settings, args = _normalised(settings), _normalised(args)
    args = {key: config[key] for key in ("num_classes", "global_pool") if key in config} | args
    if type(args.get("num_classes", 0)) is not int:
        raise ValueError(f"num_classes cannot be {args['num_classes']!r}")
    return Description(
        from_json(Architecture, {"library": "timm", "name": config["architecture"], "args": args}),
        from_json(Preprocessing, settings | {"processor": None}),
        label_names(config.get("label_names") or settings.get("label_names") or settings.get("labels")),
    )


def label_names(names: object) -> tuple[str, ...] | None:
    """Class names in index order, from a list or an index-to-name mapping."""
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(i), i) for i in range(len(by_index))]
    return tuple(map(str, names)) if isinstance(names, (list, tuple)) and names else None


def _describe_transformers(config: dict[str, Any], processor: dict[str, Any] | None) -> Description:
    classes = config.get("architectures")
    name = classes[0] if isinstance(classes, list) and classes else "AutoModel"
    return Description(
        from_json(Architecture, {"library": "transformers", "name": name, "args": config}),
        Preprocessing(processor=processor) if processor else None,
    )


def _find(folder: Path, name: str) -> Path | None:
    if (folder / name).is_file():
        return folder / name
    return next((path for path in folder.glob("*.[jJ][sS][oO][nN]") if path.name.lower() == name), None)


def _normalised(config: dict[str, Any]) -> dict[str, Any]:
    """Keys retyped in another case. A config with lower-case keys may mean its few capitals."""
    if any(key.islower() for key in config):
        return {key.lower() if key.lower() in _KEYS_WE_READ else key: value for key, value in config.items()}
    return {key.lower(): value for key, value in config.items()}


_KEYS_WE_READ = {
    *("architecture", "architectures", "model_type", "pretrained_cfg", "model_args", "num_classes"),
    *("global_pool", "label_names", "input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode"),
}
