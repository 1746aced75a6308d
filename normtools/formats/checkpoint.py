"""A checkpoint on disk, checked and described without loading its weights."""

from pathlib import Path
from typing import NamedTuple

from normtools.errors import CheckpointError
from normtools.formats.config import Description, read_description
from normtools.formats.manifest import Manifest, read_manifest
from normtools.formats.sniff import sniff
from normtools.formats.tensors import StoredTensor, read_header, read_index


class Checkpoint(NamedTuple):
    """`tensors` is None for torch files, which only torch can list."""

    path: Path
    files: list[Path]
    tensors: dict[str, StoredTensor] | None
    manifest: Manifest | None

    def describe(self) -> Description:
        """A manifest outranks a config.json, which may belong to another file in the folder."""
        if self.manifest:
            return Description(self.manifest.architecture, self.manifest.preprocessing, self.manifest.labels)
        return read_description(self.path.parent)


def open_checkpoint(path: Path) -> Checkpoint:
    shards = read_index(path) if sniff(path) == "index" else {path: []}
    formats = {sniff(shard) for shard in shards}
    if formats == {"torch"}:
        return Checkpoint(path, list(shards), None, None)
    if formats != {"safetensors"}:
        raise CheckpointError(f"{path} does not list shards of one checkpoint format; download it again")
    tensors, metadata = {}, {}
    for shard, keys in shards.items():
        header = read_header(shard)
        if missing := [key for key in keys if key not in header.tensors]:
            raise CheckpointError(f"{shard} lacks {missing[0]}, which its index lists; download both again")
        tensors.update(header.tensors)
        metadata.update(header.metadata)
    return Checkpoint(path, list(shards), tensors, read_manifest(metadata, path))
