"""List what an existing checkpoint file holds, so that saving over it loses nothing that is not ours."""

import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from normtools.errors import CheckpointError, some
from normtools.formats.checkpoint import Checkpoint, open_checkpoint, require_no_container
from normtools.formats.keys import COUNTER, join
from normtools.formats.manifest import KEY
from normtools.formats.safetensors_file import read_header
from normtools.formats.torch_archive import open_archive
from normtools.formats.unpickling import as_mapping


class Inventory(NamedTuple):
    """What a file holds.

    Attributes:
        entries: The keys of its tensors, and the names of a torch file's other entries, such as `optimizer`.
        metadata: The safetensors metadata that others wrote.
        ours: Whether normtools wrote its tensors.
    """

    entries: frozenset[str] = frozenset()
    metadata: Mapping[str, str] = {}
    ours: bool = False

    @property
    def notes(self) -> set[str]:
        """The names of the metadata, apart from the one that only says that the tensors are torch's."""
        return self.metadata.keys() - {"format"}


def inventory(path: Path) -> Inventory:
    """Return what the file holds. That is nothing if it is missing or broken, as a killed run may leave it.

    A container raises CheckpointError, since nothing may replace one.
    """
    require_no_container(path)
    if not path.is_file():
        return Inventory()
    try:
        checkpoint = open_checkpoint(path)
    except CheckpointError:
        return Inventory(frozenset(["an archive of another kind"] if zipfile.is_zipfile(path) else []))
    if checkpoint.is_torch and path in checkpoint.files:
        return Inventory(_torch_entries(checkpoint))
    metadata = read_header(path).metadata if path in checkpoint.files else {}
    others = {name: text for name, text in metadata.items() if name != KEY}
    return Inventory(frozenset(checkpoint.sets[0].tensors), others, KEY in metadata)


def refuse_to_lose(path: Path, entries: Collection[str]) -> None:
    """Raise CheckpointError if there are any entries of the file that its replacement would lack."""
    if lost := sorted(entry for entry in entries if not entry.endswith(COUNTER)):
        raise CheckpointError(
            f"saving over {path} would lose {some(lost)}; name another output, or, if that file is the model's "
            "source, change only its tensors with --keep-format (like= in Python)"
        )


def _torch_entries(checkpoint: Checkpoint) -> frozenset[str]:
    entries = set(map(str, as_mapping(open_archive(checkpoint.path).content)))
    for weights in checkpoint.sets:
        route = join(*map(str, weights.route))
        entries |= {join(route, key) for key in weights.tensors}
        if weights.modules:
            entries.add(f"a pickled module {route}".strip())
    return frozenset(entries)
