"""Open a checkpoint on disk, and check and describe it without loading its weights."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from normtools.errors import CheckpointError
from normtools.formats.config import Description, read_description, read_edits
from normtools.formats.keys import STATISTICS
from normtools.formats.locate import Source, locate
from normtools.formats.manifest import Manifest, read_manifest
from normtools.formats.safetensors_file import read_header, read_index
from normtools.formats.sniff import CONTAINERS, container_kind, sniff
from normtools.formats.stamps import Stamps, stamps_of
from normtools.formats.storage import StoredTensor
from normtools.formats.weight_sets import Weights, choose


class Checkpoint(NamedTuple):
    """An opened checkpoint. `path` is the file or the shard index, and `sets` has the likeliest weights first."""

    path: Path
    files: list[Path]
    is_torch: bool  # Whether pickles describe its tensors, as they also do in a container.
    sets: list[Weights]
    manifest: Manifest | None
    stamps: Stamps  # From before anything was read.

    def weights(self, name: str | None = None) -> Weights:
        return choose(self.sets, name, self.path)

    def manifest_for(self, weights: Weights) -> Manifest | None:
        """Return the manifest for a set of weights. For a pickled module it is made from the pickle."""
        if not weights.modules:
            return self.manifest
        from normtools.formats.pickled_modules import pickled_manifest

        return pickled_manifest(weights.modules, self.path)

    def describe(self) -> Description:
        """Return the description in the manifest, or else in a config.json, which may belong to another file."""
        if self.manifest:
            return Description(self.manifest.architecture, self.manifest.preprocessing, self.manifest.labels)
        return read_description(self.path.parent)


def open_checkpoint(path: Path) -> Checkpoint:
    if (kind := sniff(path)) in CONTAINERS:
        from normtools.formats.containers import weights_in_container

        stamps = stamps_of([path])
        return Checkpoint(path, [path], True, weights_in_container(path, kind), None, stamps)
    shards = read_index(path) if kind == "index" else {path: []}
    stamps = stamps_of([path, *shards])
    formats = {sniff(shard) for shard in shards}
    if formats not in ({"torch"}, {"safetensors"}):
        raise CheckpointError(f"{path} does not list shards of one checkpoint format; download it again")
    is_torch = formats == {"torch"}
    tensors: dict[str, StoredTensor] = {}
    metadata: dict[str, str] = {}
    if is_torch and path in shards:
        sets = _weights_in_torch_file(path)
    else:
        for shard, keys in shards.items():
            own, more = (_weights_in_torch_file(shard)[0].tensors, {}) if is_torch else read_header(shard)
            if missing := [key for key in keys if key not in own]:
                raise CheckpointError(f"{shard} lacks {missing[0]}, which its index lists; download both again")
            tensors.update(own)
            metadata.update(more)
        sets = [Weights((), tensors)]
    manifest = read_manifest(metadata, path) or _from_config(path, sets[0])
    return Checkpoint(path, list(shards), is_torch, sets, manifest, stamps)


def _weights_in_torch_file(path: Path) -> list[Weights]:
    # Imported late, since start-up is most of the time that inspecting a safetensors file takes.
    from normtools.formats.state_dicts import find_weights
    from normtools.formats.torch_archive import open_archive

    return find_weights(open_archive(path))


def open_edits(source: Source) -> tuple[Manifest, Weights]:
    """Return the manifest and weights of the file that was given as `edits=`."""
    path = locate(source)
    if path is None:
        raise CheckpointError(f"{source} does not exist; give the file that the edited model was saved to")
    checkpoint = open_checkpoint(path)
    manifest = checkpoint.manifest_for(checkpoint.sets[0])
    if manifest is None or manifest.content != "model":
        raise CheckpointError(
            f"{source} is no model that normtools saved, so it records no edits; "
            "give the file that swap, fold or nt.save wrote"
        )
    return manifest, checkpoint.sets[0]


def require_no_container(path: Path) -> None:
    """Raise CheckpointError if the file is a container, whose other contents saving over it would lose."""
    if kind := container_kind(path):
        raise CheckpointError(f"{path} is {kind}, and saving over it would lose what it holds; name another output")


def require_no_weights(path: Path) -> None:
    """Raise CheckpointError if the file holds a model, which writing statistics over it would destroy."""
    require_no_container(path)
    try:
        checkpoint = open_checkpoint(path)
    except CheckpointError:
        return
    if checkpoint.manifest and checkpoint.manifest.content == "statistics":  # They may have registered names.
        return
    if not all(key.endswith(STATISTICS) for weights in checkpoint.sets for key in weights.tensors):
        raise CheckpointError(f"{path} holds a model, which statistics alone would destroy; give them their own name")


def _from_config(path: Path, weights: Weights) -> Manifest | None:
    """Return the manifest in an edited transformers model's config, which a Trainer saves with each checkpoint."""
    manifest = read_edits(path.parent) if path.name.startswith(("model.", "pytorch_model.")) else None
    if manifest is None:
        return None
    # A model that was built from that config without the edits saves them again, beside all its statistics.
    possible = sum(1 + len(norm.aliases) for norm in manifest.norms if norm.kind in ("batch", "frozen_batch", "other"))
    if sum(key.endswith("running_var") for key in weights.tensors) > possible:
        return None
    architecture, preprocessing, _ = read_description(path.parent)
    return replace(manifest, architecture=architecture, preprocessing=preprocessing)
