"""Save a model as a plain safetensors file with one manifest entry."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from normtools.checkpoints.build_manifest import build_manifest
from normtools.checkpoints.folders import config_files
from normtools.checkpoints.running_statistics import statistics_file
from normtools.checkpoints.transformers_keys import file_paths, with_file_keys
from normtools.checkpoints.weights import State, cast_for_file, plain_state
from normtools.checkpoints.writing_back import write_back
from normtools.errors import ArgumentError, CheckpointError, ModelError, warn
from normtools.formats.atomic import atomic
from normtools.formats.checkpoint import require_no_weights, require_only_weights
from normtools.formats.keys import join
from normtools.formats.locate import WEIGHTS, Source, names_a_folder
from normtools.formats.manifest import KEY, Manifest
from normtools.layers.walk import is_transformers, require_eager, require_values
from normtools.reports.saving import SaveReport

Dtypes = Mapping[str, torch.dtype]


def save(
    model: nn.Module, path: Source, *, stats_only: bool = False, like: Source | None = None, weights: str | None = None
) -> SaveReport | None:
    """Write the model's tensors under its own keys, atomically, with a manifest that `load` reads.

    Args:
        path: A file; or a folder, which also gets the config files that timm or `from_pretrained` need.
            A path is a folder if it is one already or ends in a slash or, for a transformers model, has no suffix.
        stats_only: Write only the running statistics, for `apply`.
        like: Instead, write a copy of this checkpoint in which only the changed tensors differ, and report which.
        weights: The set of weights in `like` to replace. Default: the one closest to the model.

    Example:
        >>> nt.save(model, "model.safetensors")
        >>> torch.save({"state_dict": model.state_dict(), "epoch": 3}, "last.ckpt")
        >>> _ = nt.recalibrate(model, loader, keep=0)
        >>> nt.save(model, "tuned.ckpt", like="last.ckpt").changed[:2]
        ('1.running_mean', '1.running_var')
    """
    if like is None:
        if weights is not None:
            raise ArgumentError("weights names a part of the file given as like; give that too, or neither")
        write(model, path, stats_only, {})
        return None
    if stats_only:
        raise ArgumentError("like writes a whole checkpoint, and stats_only a small file; give only one")
    require_eager(model)
    require_values(model)
    return write_back(model, path, like, weights)


def widen(model: nn.Module) -> Dtypes:
    """Make half-precision tensors float32, which is lossless. Returns the dtypes for `write` to go back to."""
    dtypes = {key: tensor.dtype for key, tensor in _state(model).items()}
    if any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes.values()):
        model.to(torch.float64 if torch.float64 in dtypes.values() else torch.float32)
    return dtypes


def write(model: nn.Module, path: Source, stats_only: bool, dtypes: Dtypes) -> None:
    """Save the model or its statistics as `save` does, with tensors cast to `dtypes`."""
    require_eager(model)
    require_values(model)
    target, state = Path(path).expanduser(), _state(model)
    folder = names_a_folder(path) or (is_transformers(model) and not target.suffix)
    _check_target(path, folder, stats_only)
    state = {key: _stored(key, tensor, dtypes) for key, tensor in state.items()}
    manifest, state = statistics_file(model, state) if stats_only else (build_manifest(model, state), state)
    if folder and not manifest.changes_tensors:  # Otherwise from_pretrained cannot open it anyway.
        manifest, state = _for_transformers(model, manifest, state)
    metadata = {KEY: manifest.dumps()} | ({"format": "pt"} if is_transformers(model) else {})
    _write_files(target, state, metadata, config_files(model, manifest, target) if folder else None)


def _check_target(path: Source, folder: bool, stats_only: bool) -> None:
    target = Path(path).expanduser()
    if stats_only and folder:
        raise CheckpointError(
            f"{path} is a folder, but statistics go in one file; give a name that ends in .safetensors"
        )
    if stats_only:
        require_no_weights(target)
    require_only_weights(target)
    if target.suffix in (".pt", ".pth", ".bin", ".ckpt", ".tar") and not folder:
        warn(
            f"{path} is written as safetensors whatever its extension; end the name in .safetensors, "
            "or keep the source's own format with --keep-format (like= in Python)"
        )


def _write_files(target: Path, state: State, metadata: dict[str, str], configs: Mapping[str, object] | None) -> None:
    """Write a folder of weights and `configs`, or one safetensors file if `configs` is None."""
    with atomic(target) as scratch:
        if configs is not None:
            scratch.mkdir()
            for name, config in configs.items():
                (scratch / name).write_text(json.dumps(config, indent=2), encoding="utf-8")
        try:
            save_file(state, scratch if configs is None else scratch / WEIGHTS, metadata)
        except SafetensorError as error:  # It wraps I/O errors such as a full disk.
            raise OSError(str(error)) from None


def _state(model: nn.Module) -> State:
    state = plain_state(model)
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
    return state


def _stored(key: str, tensor: Tensor, dtypes: Dtypes) -> Tensor:
    weight = join(key.rpartition(".")[0], "weight")  # A tensor that an edit added takes the dtype of its layer.
    usual = dtypes.get(weight, tensor.dtype) if tensor.is_floating_point() else tensor.dtype
    return cast_for_file(key, tensor, dtypes.get(key, usual))


def _for_transformers(model: nn.Module, manifest: Manifest, state: State) -> tuple[Manifest, State]:
    """Rename the tensors as `save_pretrained` would, and record the norms' new paths in the manifest."""
    published = with_file_keys(model, state)
    if published.keys() == state.keys():
        return manifest, state
    names = {name for norm in manifest.norms for name in (norm.name, *norm.aliases)}
    paths = {own: path for own, path in file_paths(model).items() if own in names}
    split = {
        key: t if t is state.get(key) else t.clone(memory_format=torch.contiguous_format)
        for key, t in published.items()
    }
    return replace(manifest, published=paths), split
