"""Save a model as safetensors with one manifest entry, as a folder, or as a plain state dict."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from normtools.checkpoints.build_manifest import build_manifest, is_pruned
from normtools.checkpoints.folders import Configs, config_files, write_configs
from normtools.checkpoints.running_statistics import statistics_file
from normtools.checkpoints.transformers_keys import file_paths, with_file_keys
from normtools.checkpoints.weights import State, cast_for_file, match_keys, plain_keys, plain_state
from normtools.checkpoints.writing_back import write_back
from normtools.errors import ArgumentError, CheckpointError, ModelError, some, warn
from normtools.formats.atomic import atomic
from normtools.formats.checkpoint import require_no_weights
from normtools.formats.config import CONFIG
from normtools.formats.inventory import inventory, refuse_to_lose
from normtools.formats.keys import canonical, join
from normtools.formats.locate import WEIGHTS, Source, names_a_folder, require_not_outranked
from normtools.formats.manifest import KEY, Manifest
from normtools.formats.overwriting import check_name, names_a_torch_file
from normtools.layers.history import all_edits, edits_of
from normtools.layers.walk import is_transformers, paths, require_eager, require_values
from normtools.reports.saving import SaveReport

Dtypes = Mapping[str, torch.dtype]


def save(
    model: nn.Module, path: Source, *, stats_only: bool = False, like: Source | None = None, weights: str | None = None
) -> SaveReport | None:
    """Write the model's tensors under its own keys, atomically, in the format that the path names.

    Whatever else an existing file or folder holds is kept, or else the save is refused.

    Args:
        path: A `.safetensors` file, which gets a manifest that `load` reads; a `.pt`, `.pth` or `.ckpt` file, which
            gets a plain state dict; or a folder, which also gets the configs that timm or `from_pretrained` need.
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
    return write_back(model, path, like, weights)


def widen(model: nn.Module) -> Dtypes:
    """Make half-precision tensors float32, which is lossless. Returns the dtypes for `write` to go back to."""
    dtypes = {key: tensor.dtype for key, tensor in plain_state(model).items() if isinstance(tensor, Tensor)}
    if any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes.values()):
        model.to(torch.float64 if torch.float64 in dtypes.values() else torch.float32)
    return dtypes


def check_target(model: nn.Module, path: Source, stats_only: bool) -> None:
    """Raise an error if `path` cannot hold the model, or holds something that `write` would lose."""
    require_eager(model)
    require_values(model)
    target, folder = Path(path).expanduser(), _is_folder(model, path)
    check_name(f"{path}/" if folder else path, stats_only=stats_only)
    if stats_only:
        require_no_weights(target)
        return
    file = target / WEIGHTS if folder else target
    require_not_outranked(file.parent, file.name)
    old = inventory(file)
    if names_a_torch_file(path):
        if edited := [edit.layer for edit in all_edits(model)]:
            raise CheckpointError(
                f"{path} would be a plain state dict, which cannot record the edits of {some(edited)}; "
                "end the name in .safetensors"
            )
        refuse_to_lose(file, old.notes)
    else:
        _state(model)
    if old.entries and (not old.ours or _is_part_of(model, old.entries)):
        refuse_to_lose(file, _not_the_models(model, old.entries))
    if folder and (target / CONFIG).exists():
        config_files(model, build_manifest(model, _state(model)), target)


def write(model: nn.Module, path: Source, stats_only: bool, dtypes: Dtypes, overwrite: bool = True) -> None:
    """Save the model or its statistics as `save` does, with tensors cast to `dtypes`."""
    check_target(model, path, stats_only)
    target, folder = Path(path).expanduser(), _is_folder(model, path)
    if names_a_torch_file(path):
        with atomic(target, overwrite) as scratch, scratch.open("wb") as file:
            _save_state_dict(model, file, dtypes)
        return
    state = {key: _stored(key, tensor, dtypes) for key, tensor in _state(model).items()}
    manifest, state = statistics_file(model, state) if stats_only else (build_manifest(model, state), state)
    if folder and not manifest.changes_tensors:  # Otherwise from_pretrained cannot open it anyway.
        manifest, state = _for_transformers(model, manifest, state)
    metadata = {**inventory(target / WEIGHTS if folder else target).metadata, KEY: manifest.dumps()}
    metadata |= {"format": "pt"} if is_transformers(model) else {}
    configs = config_files(model, manifest, target) if folder else None
    if folder and (not configs or manifest.changes_tensors or is_pruned(manifest, state)):
        warn(
            f"a config cannot describe this model's layers, so open {target} with normtools rather than timm or "
            "transformers"
        )
    with atomic(target, overwrite) as scratch:
        _write_files(scratch, state, metadata, configs)


def _is_folder(model: nn.Module, path: Source) -> bool:
    return names_a_folder(path) or (is_transformers(model) and not Path(path).suffix)


def _is_part_of(model: nn.Module, keys: Collection[str]) -> bool:
    """Return True if most of the model lies under a prefix among the keys, as a backbone does in its network."""
    own = plain_state(model)
    prefixed = [name for name, key in match_keys(keys, own).items() if canonical(key) != canonical(name)]
    return 2 * len(prefixed) > len(own)


def _not_the_models(model: nn.Module, keys: Collection[str]) -> list[str]:
    """Return the keys that are neither the model's nor those of a layer that was swapped or folded."""
    state, in_files = plain_state(model), file_paths(model)
    own = state.keys() | with_file_keys(model, state).keys()
    edited = {name for module, names in paths(model).items() if edits_of(module) for name in names}
    edited |= {in_files[name] for name in edited if name in in_files}
    return [key for key in keys if key not in own and key.rpartition(".")[0] not in edited]


def _save_state_dict(model: nn.Module, file: BinaryIO, dtypes: Dtypes) -> None:
    state: Any = OrderedDict(
        (key, _stored(key, value, dtypes) if _is_plain(value) else value) for key, value in plain_state(model).items()
    )
    versions = getattr(model.state_dict(), "_metadata", {})  # Some layers refuse to load without theirs.
    state._metadata = {name: versions[path] for path, name in plain_keys(model, versions).items()}
    try:
        torch.save(state, file)
    except RuntimeError as error:  # It wraps I/O errors such as a full disk.
        raise OSError(str(error)) from None


def _write_files(target: Path, state: State, metadata: dict[str, str], configs: Configs | None) -> None:
    """Write a folder of weights and `configs`, or one safetensors file if `configs` is None."""
    if configs is not None:
        target.mkdir()
        write_configs(configs, target)
    try:
        save_file(state, target if configs is None else target / WEIGHTS, metadata)
    except SafetensorError as error:  # It wraps I/O errors such as a full disk.
        raise OSError(str(error)) from None


def _is_plain(value: object) -> bool:
    dense = isinstance(value, Tensor) and not value.is_quantized and value.layout == torch.strided
    return dense and getattr(value, "dtype", None) != torch.complex128


def _state(model: nn.Module) -> State:
    state = plain_state(model)
    for key, value in state.items():
        if not _is_plain(value):
            raise ModelError(
                f"{key} is not a plain tensor, so safetensors cannot hold it; name a .pt file, or use torch.save"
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
