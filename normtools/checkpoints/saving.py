"""Save a model as a plain safetensors file with one manifest entry."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from normtools.checkpoints.describing import manifest_of
from normtools.checkpoints.statistics import statistics_file
from normtools.checkpoints.weights import State, plain_keys
from normtools.data.traits import is_transformers
from normtools.errors import CheckpointError, ModelError, warn
from normtools.formats.atomic import atomic
from normtools.formats.config import CONFIG, PROCESSOR_CONFIG
from normtools.formats.keys import join
from normtools.formats.locate import WEIGHTS, Source
from normtools.formats.manifest import KEY, Manifest
from normtools.layers.walk import require_eager, require_values

Dtypes = Mapping[str, torch.dtype]


def save(model: nn.Module, path: Source, *, stats_only: bool = False) -> None:
    """Write the model's tensors under its own keys, atomically, with a manifest that `load` reads.

    Args:
        path: A file; or a folder, which also gets the config files that timm or `from_pretrained` need.
            A path is a folder if it is one already or ends in a slash or, for a transformers model, has no suffix.
        stats_only: Write only the running statistics, for `apply`.

    Example:
        >>> nt.save(model, "model.safetensors")
    """
    write(model, path, stats_only, {})


def widen(model: nn.Module) -> Dtypes:
    """Make half-precision tensors float32, which is lossless. Returns the dtypes for `write` to go back to."""
    dtypes = {key: tensor.dtype for key, tensor in _state(model).items()}
    if any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes.values()):
        model.to(torch.float64 if torch.float64 in dtypes.values() else torch.float32)
    return dtypes


def write(model: nn.Module, path: Source, stats_only: bool, dtypes: Dtypes) -> None:
    require_eager(model)
    require_values(model)
    target, state = Path(path).expanduser(), _state(model)
    folder = (
        target.is_dir() or os.fspath(path).endswith(("/", os.sep)) or (is_transformers(model) and not target.suffix)
    )
    if stats_only and folder:
        raise CheckpointError(
            f"{path} is a folder, but statistics go in one file; give a name that ends in .safetensors"
        )
    if target.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        warn(
            f"{path} is written as safetensors whatever its extension; "
            "other loaders expect the name to end in .safetensors"
        )
    state = {key: _stored(key, tensor, dtypes) for key, tensor in state.items()}
    manifest, state = statistics_file(model, state) if stats_only else (manifest_of(model, state), state)
    metadata = {KEY: manifest.dumps()} | ({"format": "pt"} if is_transformers(model) else {})
    configs = _configs(manifest, path) if folder else {}
    with atomic(target) as scratch:
        if folder:
            scratch.mkdir()
        for name, config in configs.items():
            (scratch / name).write_text(json.dumps(config, indent=2), encoding="utf-8")
        try:
            save_file(state, scratch / WEIGHTS if folder else scratch, metadata)
        except SafetensorError as error:  # It wraps I/O errors such as a full disk.
            raise OSError(str(error)) from None


def _state(model: nn.Module) -> State:
    state = model.state_dict()
    for key, value in state.items():
        if (
            not isinstance(value, Tensor)
            or value.is_quantized
            or value.layout != torch.strided
            or value.dtype == torch.complex128
        ):
            raise ModelError(
                f"{key} is not a plain tensor, so safetensors cannot hold it; use torch.save for this model"
            )
    return {name: state[key] for key, name in plain_keys(model, state).items()}


def _stored(key: str, tensor: Tensor, dtypes: Dtypes) -> Tensor:
    """A contiguous copy, since safetensors takes neither channels-last nor tied tensors."""
    added_bias = (
        dtypes.get(join(key.rpartition(".")[0], "weight"), tensor.dtype) if tensor.is_floating_point() else tensor.dtype
    )
    dtype = dtypes.get(key, added_bias)
    copy = tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype != tensor.dtype and (copy.float().isfinite() != tensor.isfinite().cpu()).any():
        raise ModelError(
            f"{key} reaches {float(tensor.abs().max()):.3g}, which overflows the checkpoint's {dtype}; "
            "convert it to float32 first"
        )
    return copy


def _configs(manifest: Manifest, path: Source) -> dict[str, object]:
    architecture, settings = manifest.architecture, manifest.preprocessing
    if architecture is None or any(edit.op in ("swap", "fold", "add_bias") for edit in manifest.edits):
        warn(
            f"a config cannot describe this model's layers, so open {path} with normtools rather than timm or "
            "transformers"
        )
    if architecture is None:
        return {}
    if architecture.library == "transformers":
        configs: dict[str, object] = {CONFIG: architecture.args | {"architectures": [architecture.name]}}
        return configs | ({PROCESSOR_CONFIG: settings.processor} if settings and settings.processor else {})
    pretrained = {key: value for key, value in asdict(settings).items() if value is not None} if settings else {}
    config = {"architecture": architecture.name, "model_args": architecture.args, "pretrained_cfg": pretrained}
    config |= {key: value for key, value in architecture.args.items() if key == "num_classes"}
    return {CONFIG: config | ({"label_names": manifest.labels} if manifest.labels else {})}
