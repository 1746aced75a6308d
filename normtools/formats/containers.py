"""Find the weights in a container: the checkpoints in a zip or tar, or the arrays in a plain pickle.

Nothing is unpacked to disk, so a member's name is only ever a label.
"""

import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedIOBase
from itertools import islice
from pathlib import Path
from typing import IO, TypeVar

from normtools.errors import CheckpointError, some
from normtools.formats.sniff import CONTAINERS, HEAD_BYTES, Format, binary_format
from normtools.formats.state_dicts import find_weights
from normtools.formats.storage import Storage, in_memory, on_disk
from normtools.formats.torch_archive import (
    NoWeights,
    data_start,
    listed_members,
    read_archive,
    read_plain_pickle,
    reading,
)
from normtools.formats.unpickling import as_mapping
from normtools.formats.weight_sets import Weights

MAX_MEMBERS = 10_000
MAX_CHECKPOINTS = 100
MAX_UNPACKED_BYTES = 4_000_000_000
# Weights hardly compress, so a small archive has no reason to fill the memory.
FREE_BYTES = 256_000_000
MAX_RATIO = 100
_ENDINGS = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar", ".pt.tar", ".pkl")
_UNPACK = "unpack it, and name the checkpoint in it"

Member = TypeVar("Member")


def weights_in_container(path: Path, kind: Format) -> list[Weights]:
    """Return the container's sets of weights. If several members have some, each name begins with its member's."""
    with reading(path, EOFError, zlib.error):
        source = on_disk(path)
        if kind == "pickle":
            return find_weights(read_plain_pickle(source))
        members = _zip_members(source) if kind == "zip" else _tar_members(source, gzipped=kind == "gzip")
    found = {name: sets for name, member in members.items() if (sets := _weights_in_member(path, name, member))}
    # A lone tensor beside a model, such as an agent's entropy coefficient, is no model.
    found = {name: sets for name, sets in found.items() if any(len(each.tensors) > 1 for each in sets)} or found
    if not found:
        raise CheckpointError(
            f"{path} is {CONTAINERS[kind]} with no weights in a torch file or a pickle of arrays, "
            f"and archives inside it are not opened; {_UNPACK}"
        )
    if whole := [name for name, sets in found.items() if any(each.modules for each in sets)]:
        raise CheckpointError(f"{path} holds a pickled module in {some(whole)}, which is read only alone; {_UNPACK}")
    if len(found) == 1:
        return next(iter(found.values()))
    return [each._replace(route=(name, *each.route)) for name, sets in found.items() for each in sets]


def _weights_in_member(path: Path, name: str, member: Storage) -> list[Weights]:
    """Return a member's sets of weights. Damage is an error, or else another member could be taken for the model."""
    # Without a start, nothing is patched in place, which would leave the container's checksums wrong.
    source = Storage(Path(f"{path}/{name}"), None, member.size, reader=member.read)
    kind = _format_of(source)
    if kind in ("torch", "zip", "pickle"):
        with suppress(NoWeights):
            archive = read_plain_pickle(source) if kind == "pickle" else read_archive(source)
            if as_mapping(archive.content).keys() != {"state", "param_groups"}:  # An optimizer.
                return find_weights(archive)
    return []


def _zip_members(source: Storage) -> dict[str, Storage]:
    found, room = {}, _room(source)
    with source.open() as file, zipfile.ZipFile(file) as archive:
        members = _checkpoints(source.path, ((info.filename, info) for info in listed_members(archive)))
        for name, info in members.items():
            if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise CheckpointError(f"{source.path} is encrypted, or compressed otherwise than by deflate; {_UNPACK}")
            if info.compress_type == zipfile.ZIP_STORED:
                found[name] = source.part(data_start(file, info), info.file_size)
            else:
                with archive.open(info) as packed:
                    found[name] = _unpacked(source, packed, room)
                room -= found[name].size
    return found


def _tar_members(source: Storage, gzipped: bool) -> dict[str, Storage]:
    import gzip
    import tarfile

    path = source.path
    if gzipped:  # As a whole, so that the limit also holds for the tar's headers.
        with gzip.open(path) as packed:
            source = _unpacked(source, packed, _room(source))
        if _format_of(source) != "tar":
            raise CheckpointError(f"{path} is gzipped, but is no tar archive; unpack it, and name the result")
    with (
        reading(path, tarfile.TarError, RecursionError),
        source.open() as file,
        tarfile.open(fileobj=file, mode="r:") as archive,
    ):
        members = _checkpoints(path, ((info.name.removeprefix("./"), info) for info in archive))
        if {"pickle", "storages", "tensors"} <= set(archive.getnames()):
            raise CheckpointError(
                f"{path} is in the tar format of the earliest torch versions; "
                "if you trust it, load it with torch.load and save it again"
            )
        if any(info.issparse() for info in members.values()):
            raise CheckpointError(f"{path} stores a checkpoint as a sparse file; {_UNPACK}")
        return {name: source.part(info.offset_data, info.size) for name, info in members.items() if info.isfile()}


def _checkpoints(path: Path, members: Iterable[tuple[str, Member]]) -> dict[str, Member]:
    """Return the members that are named as checkpoints. Of two with one name the later counts, as in unpacking."""
    listed = list(islice(members, MAX_MEMBERS + 1))
    if len(listed) > MAX_MEMBERS:
        raise _over_limit(path, f"has more than {MAX_MEMBERS:,} members")
    found = {name: member for name, member in listed if name.lower().endswith(_ENDINGS)}
    if len(found) > MAX_CHECKPOINTS:
        raise _over_limit(path, f"has more than {MAX_CHECKPOINTS:,} checkpoints")
    return found


def _room(container: Storage) -> int:
    """Return how many bytes the container may unpack to."""
    return min(FREE_BYTES + MAX_RATIO * container.size, MAX_UNPACKED_BYTES)


def _unpacked(container: Storage, packed: IO[bytes] | BufferedIOBase, room: int) -> Storage:
    content = bytearray()
    while chunk := packed.read(2**20):
        content += chunk
        if len(content) > room:
            raise _over_limit(container.path, f"unpacks to more than {_room(container):,} bytes")
    return in_memory(container.path, content)


def _format_of(source: Storage) -> Format | None:
    return binary_format(source.read(0, min(source.size, HEAD_BYTES)))


def _over_limit(path: Path, what: str) -> CheckpointError:
    return CheckpointError(f"{path} is over a limit: it {what}; {_UNPACK}")
