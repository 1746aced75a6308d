"""Write a model into a copy of its checkpoint, replacing only the bytes of the tensors that changed.

A torch file's pickle is copied as it is, so all that it holds besides survives, and nothing in it runs.
"""

import filecmp
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normtools.checkpoints.backbones import as_saved, projection_head
from normtools.checkpoints.build_manifest import build_manifest
from normtools.checkpoints.folders import config_files, write_configs
from normtools.checkpoints.origins import origin_in, remember_origin
from normtools.checkpoints.replaying import same_structure
from normtools.checkpoints.transformers_keys import with_file_keys
from normtools.checkpoints.weights import State, cast_for_file, fit_keys, match_keys, plain_state
from normtools.data.file_tensors import overwritten, read_tensor
from normtools.errors import CheckpointError, some, warn
from normtools.formats.atomic import atomic
from normtools.formats.checkpoint import Checkpoint, open_checkpoint
from normtools.formats.config import read_description
from normtools.formats.inventory import inventory, refuse_to_lose
from normtools.formats.keys import STATISTICS
from normtools.formats.locate import STANDARD_NAMES, Source, locate, names_a_folder, require_not_outranked
from normtools.formats.manifest import KEY, Manifest
from normtools.formats.overwriting import check_name
from normtools.formats.safetensors_file import copy_with_metadata
from normtools.formats.stamps import require_unchanged, stamps_of
from normtools.formats.storage import Place, Storage, StoredTensor
from normtools.formats.torch_archive import repair_checksums
from normtools.formats.weight_sets import Weights
from normtools.layers.history import all_edits, description_of, is_recalibrated, measured_values_by_layer
from normtools.layers.walk import norms, require_eager, require_network, require_values, unwrap
from normtools.reports.saving import SaveReport

ALTERNATIVE = (
    "save without --keep-format (like= in Python). That file records the edits, and 'normtools recipe' "
    "gives plain torch code that makes them"
)


class _Plan(NamedTuple):
    """The set of weights to replace, its new tensors, and the files to copy into a folder or a single file."""

    checkpoint: Checkpoint
    chosen: Weights
    changes: State
    folder: bool
    files: list[Path]


def check_write_back(model: nn.Module, path: Source, like: Source, weights: str | None) -> None:
    """Raise an error if new statistics could not be written back. The model must have just been loaded from `like`."""
    plan = _plan(model, path, like, weights)
    for key, tensor in plan.chosen.tensors.items():
        if key.endswith(STATISTICS):
            _writable(tensor, key, like)
    if origin_in(model, plan.checkpoint.path) is None:  # transformers loaded it.
        remember_origin(model, plan.checkpoint.stamps)


def write_back(model: nn.Module, path: Source, like: Source, weights: str | None, overwrite: bool = True) -> SaveReport:
    checkpoint, chosen, changes, folder, files = _plan(model, path, like, weights)
    target, home = Path(path).expanduser(), checkpoint.path.parent
    places = {key: _writable(chosen.tensors[key], key, like) for key in changes}
    whole = folder and not Path(like).expanduser().is_file()
    if whole and (left := _subfolders(home, target)):
        warn(f"the subfolders of {like} are not copied ({some(left)}); copy them yourself if they are needed")
    with atomic(target, overwrite) as scratch:
        copy = _Copy(files, scratch, folder)
        require_unchanged(checkpoint.stamps)
        for key, place in places.items():
            copy.patch(place, changes[key], key)
        if tied := [key for key, tensor in chosen.tensors.items() if copy.differs(tensor, changes.get(key))]:
            raise CheckpointError(
                f"{like} stores {some(tied)} in the same memory as another tensor, but they now differ; {ALTERNATIVE}"
            )
        others = [each for each in checkpoint.sets if each.route != chosen.route]
        also = tuple(each.name for each in others if any(map(copy.differs, each.tensors.values())))
        copy.repair_checksums()
        _update_manifest(model, checkpoint, copy.files)
        if whole and (described := _with_new_preprocessing(model, checkpoint)) and read_description(home).architecture:
            write_configs(config_files(model, described, home), scratch)
        require_unchanged(checkpoint.stamps)  # In place, a newer epoch must not be overwritten either.
    if origin_in(model, target / checkpoint.path.name if folder else target):
        remember_origin(model, stamps_of(checkpoint.stamps), chosen)
    beside = [name for name in STANDARD_NAMES if whole and (home / name).is_file() and name != checkpoint.path.name]
    unchanged = (*(each.name for each in others if each.name not in also), *beside)
    return SaveReport(os.fspath(path), os.fspath(like), chosen.name, tuple(changes), also, unchanged)


def _plan(model: nn.Module, path: Source, like: Source, weights: str | None) -> _Plan:
    require_eager(model)
    require_values(model)
    require_network(model)
    if (original := locate(like)) is None:
        raise CheckpointError(f"{like} is no file or folder whose format could be kept; save without it")
    checkpoint = open_checkpoint(original)
    origin = origin_in(model, original)
    chosen = checkpoint.weights(weights or (origin and origin.part) or _closest(model, checkpoint))
    changes = _changes(model, checkpoint, chosen, like)
    # If the file was saved again with the model's own weights, new statistics still belong in it.
    if origin and not all(key.endswith(STATISTICS) for key in changes):
        require_unchanged(origin.stamps)
    folder, files = _files(checkpoint, like, path)
    target = Path(path).expanduser()
    check_name(f"{path}/" if folder else path, original=original)
    require_not_outranked(*((target, original.name) if folder else (target.parent, target.name)))
    for file in files:
        _require_nothing_lost(target / file.name if folder else target, file, file in checkpoint.files)
    return _Plan(checkpoint, chosen, changes, folder, files)


def _require_nothing_lost(target: Path, source: Path, is_weights: bool) -> None:
    """Raise CheckpointError if a copy of `source` would replace a file that holds something else."""
    if not target.is_file() or target.samefile(source):
        return
    if is_weights:
        old, new = inventory(target), inventory(source)
        refuse_to_lose(target, (old.notes - new.notes) | (set() if old.ours else old.entries - new.entries))
    elif not filecmp.cmp(target, source, shallow=False):
        raise CheckpointError(f"a copy of {source} would overwrite {target}, which differs; name another folder")


def _changes(model: nn.Module, checkpoint: Checkpoint, chosen: Weights, like: Source) -> State:
    """Return the model's tensors that differ from the file's, under its keys and in its dtypes."""
    manifest = checkpoint.manifest_for(chosen)
    if manifest and manifest.content == "statistics":
        raise CheckpointError(f"{checkpoint.path} holds only statistics; use stats_only=True instead")
    if manifest and not same_structure(model, manifest):
        raise CheckpointError(f"{checkpoint.path} describes other norm layers than the model now has; {ALTERNATIVE}")
    wanted = _under_file_keys(model, chosen, like)
    origin = origin_in(model, checkpoint.path)
    known = origin.edits if origin else ()  # The file's owner repeats those that it was loaded with.
    if not manifest and (edited := [edit.layer for edit in all_edits(unwrap(model)) if edit not in known]):
        raise CheckpointError(
            f"a state dict does not record the edits of {some(edited)}. If {like} was saved with them, "
            f"load it with edits= or model= first. Otherwise {ALTERNATIVE}"
        )
    changes = {}
    for key, value in wanted.items():
        old = read_tensor(chosen.tensors[key], f"{key} in {like}")
        if not _same(old, value):
            changes[key] = cast_for_file(key, value, old.dtype).reshape(old.shape)
    return changes


class _Copy:
    """Copies of a checkpoint's files, by the path of each original."""

    def __init__(self, files: list[Path], target: Path, folder: bool) -> None:
        if folder:
            target.mkdir()
        self.files = {file: target / file.name if folder else target for file in files}
        for file, copy in self.files.items():
            shutil.copyfile(file, copy)
        self._written: set[Storage] = set()

    def patch(self, place: Place, value: Tensor, key: str) -> None:
        self._written.add(place.storage)
        with self.files[place.storage.path].open("rb+") as handle:
            position = handle.seek((place.storage.start or 0) + place.span.start)
            try:
                raw = overwritten(place, handle.read(len(place.span)), value)
            except RuntimeError:
                raise CheckpointError(f"the file stores one value for many of {key}'s; {ALTERNATIVE}") from None
            handle.seek(position)
            handle.write(raw)

    def differs(self, tensor: StoredTensor, expected: Tensor | None = None) -> bool:
        """Return True if the copy's values for this tensor differ from `expected`, or else from the original's."""
        place = tensor.place
        if not isinstance(place, Place) or place.storage not in self._written:
            return False
        name, storage = str(place.storage.path), place.storage._replace(path=self.files[place.storage.path])
        now = read_tensor(tensor._replace(place=place._replace(storage=storage)), name)
        return not _same(now, read_tensor(tensor, name) if expected is None else expected)

    def repair_checksums(self) -> None:
        for file, copy in self.files.items():
            if members := {storage.member for storage in self._written if storage.path == file and storage.member}:
                repair_checksums(copy, members)


def _closest(model: nn.Module, checkpoint: Checkpoint) -> str | None:
    """Return the name of the set that has the most tensors equal to the model's. None if there is one set."""
    if len(checkpoint.sets) == 1:
        return None
    equal: dict[str, int] = {}
    for each in checkpoint.sets:
        try:
            wanted = _under_file_keys(model, each, checkpoint.path)
        except CheckpointError:
            continue
        equal[each.name] = sum(_same(read_tensor(each.tensors[k], k), t) for k, t in wanted.items() if t.ndim)
    best = [name for name in equal if equal[name] == max(equal.values())]
    if len(best) > 1:
        raise CheckpointError(
            f"{checkpoint.path} holds several sets of weights that fit the model ({some(best, 8)}); "
            "say which to replace with weights="
        )
    return best[0] if best else checkpoint.sets[0].name


def _under_file_keys(model: nn.Module, chosen: Weights, like: object) -> State:
    state = plain_state(as_saved(model, chosen.tensors))
    state = max(state, with_file_keys(model, state), key=lambda each: len(each.keys() & chosen.tensors.keys()))
    remedy = f"if layers were swapped, folded or resized, {ALTERNATIVE}"
    # Tensors that the model does not use stay as they are. Only spare statistics show that a layer is gone.
    used = set(match_keys(chosen.tensors, list(state)).values())
    statistics = {key for key in chosen.tensors if key.endswith(STATISTICS)}
    used |= statistics.difference(projection_head(model, chosen.tensors))
    stored = {key: tensor for key, tensor in chosen.tensors.items() if key in used}
    keys, missing, _ = fit_keys(stored, state, like, remedy)
    if missing:
        raise CheckpointError(f"{like} has no place for {some(missing)}; {remedy}")
    return {keys[name]: tensor.detach() for name, tensor in state.items() if name in keys}


def _same(stored: Tensor, value: Tensor) -> bool:
    """Return True if the tensors are equal in the model's dtype, since the model may hold a rounded copy."""
    a, b = (t.dequantize() if t.is_quantized else t.to_dense() for t in (stored, value.cpu()))
    if a.is_meta or a.numel() != b.numel():
        return False
    a = a.to(b.dtype).reshape(b.shape)
    if b.dtype.itemsize == 1:  # float8 and float4 have no comparisons.
        a, b = a.view(torch.uint8), b.view(torch.uint8)
    return bool(((a == b) | (a.isnan() & b.isnan())).all())


def _writable(tensor: StoredTensor, key: str, like: Source) -> Place:
    if not isinstance(tensor.place, Place):
        raise CheckpointError(f"{key} has changed, but {like} does not store it as a plain tensor; {ALTERNATIVE}")
    if tensor.place.storage.start is None:
        raise CheckpointError(
            f"{like} was compressed after it was saved, so it cannot be changed in place; "
            "unpack it and zip it again with 'zip -0', or save without --keep-format (like= in Python)"
        )
    return tensor.place


def _files(checkpoint: Checkpoint, like: Source, path: Source) -> tuple[bool, list[Path]]:
    """Return whether the copy is a folder, and the files to copy."""
    whole, sharded = not Path(like).expanduser().is_file(), checkpoint.path not in checkpoint.files
    suffix = Path(path).suffix
    folder = names_a_folder(path) or ((whole or sharded) and not suffix)
    home = checkpoint.path.parent
    if sharded and (not folder or any(file.parent != home for file in checkpoint.files)):
        raise CheckpointError(
            f"{like} has shards, which are copied to one folder; name a folder, and use no subfolders"
        )
    # In place, the folder's other files need no copy, and one such as a log may still be growing.
    if not (folder and whole) or Path(path).expanduser().resolve() == home.resolve():
        return folder, list({checkpoint.path, *checkpoint.files})
    return True, sorted(entry for entry in home.iterdir() if entry.is_file() and not entry.name.startswith("."))


def _subfolders(home: Path, target: Path) -> list[str]:
    """Return the names of the subfolders that a copy of `home` at `target` lacks."""
    found = sorted(entry for entry in home.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    return [entry.name for entry in found if target.resolve() not in (entry.resolve(), home.resolve())]


def _with_new_preprocessing(model: nn.Module, checkpoint: Checkpoint) -> Manifest | None:
    """Return the model's manifest if the checkpoint describes the same architecture with other preprocessing."""
    own = description_of(model)
    if own.preprocessing is None:
        return None
    stored = checkpoint.describe()
    names = {each.architecture and each.architecture.name for each in (own, stored)}
    if len(names) > 1 or own.preprocessing == stored.preprocessing or not (checkpoint.manifest or stored.architecture):
        return None
    return build_manifest(model, plain_state(model))


def _update_manifest(model: nn.Module, checkpoint: Checkpoint, copies: Mapping[Path, Path]) -> None:
    """Record in the copy's manifest which layers were recalibrated, and with what preprocessing."""
    manifest = checkpoint.manifest
    if manifest is None or checkpoint.is_torch or checkpoint.path not in checkpoint.files:
        return
    fresh = {norm.name for norm in norms(model) if is_recalibrated(norm.module)}
    records = tuple(replace(norm, recalibrated=True) if norm.name in fresh else norm for norm in manifest.norms)
    sizes = measured_values_by_layer(norms(model))
    settings = (_with_new_preprocessing(model, checkpoint) or manifest).preprocessing
    if (updated := replace(manifest, norms=records, values=sizes, preprocessing=settings)) != manifest:
        copy = copies[checkpoint.path]
        copy_with_metadata(copy, new := copy.with_name(".header"), {KEY: updated.dumps()})
        new.replace(copy)
