"""The two layouts of torch.save, a zip and the older run of pickles, and plain pickles, which hold their own arrays."""

import io
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from normtools.errors import CheckpointError, brief
from normtools.formats.sniff import container_kind
from normtools.formats.storage import DTYPES, Storage, on_disk
from normtools.formats.unpickling import MAX_PICKLE_BYTES, Global, LimitError, Reference, unpickle

PLAIN_PICKLE = (
    "is a plain pickle, which needs code to load, and not a file of torch.save; "
    "if you trust it, load it yourself and save it with torch.save"
)
_DAMAGE = (ValueError, OSError, OverflowError, NotImplementedError, struct.error, zipfile.BadZipFile)
_AGAIN = "download or save it again"
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QInt32": "int32",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
# Members that show a zip to be something else.
_OTHER_ARCHIVES = {
    ("archive_format", "serialized_exported_program.json"): (
        "is a torch.export program (.pt2), not a checkpoint; save the eager model's state_dict(), "
        "or pass torch.export.load(path).module() in Python"
    ),
    ("constants.pkl",): "is a TorchScript archive, whose layers are sealed; save the eager model's state_dict()",
}


class NoWeights(CheckpointError):
    """The file is sound, but holds something else than weights."""


class TypedStorage(NamedTuple):
    """A storage with its dtype. `offset` counts values, and is 0 except in views in the earliest torch files."""

    storage: Storage
    dtype: str
    offset: int


class Archive(NamedTuple):
    """An opened torch file: its content as inert records, and the storage behind each reference in that.

    A `plain` pickle has no references. Its numpy arrays count as tensors, and its storages are kept by their bytes.
    """

    path: Path
    content: Any
    storages: dict[Reference | bytes | str, TypedStorage]
    plain: bool = False


class _Declared(NamedTuple):
    key: str
    dtype: str
    size: int
    offset: int


def open_archive(path: Path) -> Archive:
    """Read the pickle, and check every storage against the file. No tensor is read."""
    if kind := container_kind(path):
        raise NoWeights(f"{path} is {kind}, and not a file of torch.save; save its tensors with torch.save")
    with reading(path):
        return read_archive(on_disk(path))


def read_archive(source: Storage) -> Archive:
    """Open a torch file as `open_archive` does, whether it is on disk or inside another file."""
    with reading(source.path), source.open() as file:
        zipped = file.read(2) == b"PK"
        file.seek(0)
        return _open_zip(source, file) if zipped else _open_legacy(source, file)


def read_plain_pickle(source: Storage) -> Archive:
    with reading(source.path), source.open() as file:
        if b"joblib.numpy_pickle" not in file.read(2**16):  # It puts raw arrays between the opcodes.
            file.seek(0)
            content, references = unpickle(file, plain=True)
            if not references:  # Only its writer knows where those lead.
                return Archive(source.path, content, {}, plain=True)
    raise NoWeights(f"{source.path} {PLAIN_PICKLE}")


@contextmanager
def reading(path: Path, *others: type[Exception]) -> Iterator[None]:
    """Turn the errors of parsing a file, and those of the `others` classes, into CheckpointError."""
    damage: tuple[type[Exception], ...] = (*_DAMAGE, *others)
    try:
        yield
    except LimitError as error:
        raise CheckpointError(f"{path} is over a limit: it has {error}; save the state_dict() by itself") from None
    except damage as error:
        raise CheckpointError(f"{path} is truncated or damaged ({brief(error)[:100]}); {_AGAIN}") from None


def _open_zip(source: Storage, file: IO[bytes]) -> Archive:
    path = source.path
    with zipfile.ZipFile(file) as archive:
        everything = listed_members(archive)
    pickles = [info.filename for info in everything if info.filename.rpartition("/")[2] == "data.pkl"]
    root = min(pickles, key=len, default="").removesuffix("data.pkl")
    members = {info.filename.removeprefix(root): info for info in everything}
    for names, problem in _OTHER_ARCHIVES.items():
        if any(member.rpartition("/")[2] in names for member in members):
            raise NoWeights(f"{path} {problem}")
    if not pickles:
        raise NoWeights(f"{path} is a zip archive but not a torch file; unpack it, and name the checkpoint in it")

    def stored(name: str, big_endian: bool = False) -> Storage:
        if name not in members:
            raise ValueError(f"it lacks {name}")
        info = members[name]
        if info.compress_type == zipfile.ZIP_STORED:
            found = source.part(data_start(file, info), info.file_size)
        else:
            found = Storage(path, None, info.file_size, reader=partial(_read_compressed, source, info.filename))
        return found._replace(member=info.filename, big_endian=big_endian)

    if (pickled := stored("data.pkl")).size > MAX_PICKLE_BYTES:
        raise LimitError(f"more than {MAX_PICKLE_BYTES:,} bytes besides its tensors")
    content, references = unpickle(io.BytesIO(pickled.read(0, pickled.size)))
    big_endian = "byteorder" in members and stored("byteorder").read(0, 3) == b"big"
    declared = _declarations(references)
    found = {key: stored(f"data/{key}", big_endian) for key in {each.key for each in declared.values()}}
    return Archive(path, content, _typed(declared, found))


def listed_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Return a zip's members. Raises ValueError if it was cut off, and zipfile found the index of a zip inside it."""
    members = archive.infolist()
    if all(info.header_offset for info in members):
        raise ValueError("its index is missing")
    return members


def _read_compressed(source: Storage, name: str, offset: int, size: int) -> bytes:
    with source.open() as file, zipfile.ZipFile(file) as archive, archive.open(name) as member:
        member.seek(offset)
        return member.read(size)


def data_start(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    """Return the position of a zip member's bytes."""
    file.seek(info.header_offset)
    signature, name, extra = struct.unpack("<4s22xHH", file.read(30))
    if signature != b"PK\x03\x04":
        raise ValueError(f"{info.filename} is not where its index says")
    return info.header_offset + 30 + int(name + extra)


def _open_legacy(source: Storage, file: IO[bytes]) -> Archive:
    _magic, _version, _system, (content, references), (keys, _) = (unpickle(file) for _ in range(5))
    declared = _declarations(references)
    widths = {each.key: DTYPES[each.dtype][0] for each in declared.values()}
    found, position = {}, file.tell()
    for key in keys if isinstance(keys, list) else ():
        if type(key) is not str or key not in widths:
            raise ValueError("it lists a storage that nothing uses")
        file.seek(position)
        size = struct.unpack("<Q", file.read(8))[0] * widths[key]
        found[key], position = source.part(position + 8, size), position + 8 + size
    return Archive(source.path, content, _typed(declared, found))


def _declarations(references: list[Reference]) -> dict[Reference, _Declared]:
    found = {}
    for reference in references:
        match reference.value:
            case ["storage", Global(name=name), str() as key, _, int() as values, *rest] if values >= 0:
                if (dtype := _STORAGE_DTYPES.get(name.removesuffix("Storage"))) is None:
                    raise ValueError(f"{name} is no kind of storage")
                match rest:
                    case [[_, int() as offset, _]] if offset >= 0:
                        pass
                    case _:
                        offset = 0
                found[reference] = _Declared(key, dtype, values * DTYPES[dtype][0], offset)
    return found


def _typed(declared: dict[Reference, _Declared], found: dict[str, Storage]) -> dict[Any, TypedStorage]:
    for each in declared.values():
        if each.key not in found or found[each.key].size < each.size:
            raise ValueError(f"storage {each.key} is missing, or shorter than it is said to be")
    return {reference: TypedStorage(found[d.key], d.dtype, d.offset) for reference, d in declared.items()}


def repair_checksums(path: Path, changed: Collection[str | None]) -> None:
    """Recompute the zip checksums of members that were overwritten in place, and of any that have none."""
    with path.open("rb+") as file:
        with zipfile.ZipFile(file) as archive:
            members, entry = archive.infolist(), archive.start_dir
        for info in members:
            if info.compress_type == zipfile.ZIP_STORED and (info.filename in changed or not info.CRC):
                for position, checksum in _checksum_fields(file, info, entry):
                    file.seek(position)
                    file.write(struct.pack("<I", checksum))
            file.seek(entry + 28)
            entry += 46 + sum(struct.unpack("<3H", file.read(6)))


def _checksum_fields(file: IO[bytes], info: zipfile.ZipInfo, entry: int) -> list[tuple[int, int]]:
    """Return where a member's checksum is stored, with its new value: in the index, and beside the member."""
    start, checksum = data_start(file, info), 0
    file.seek(start)
    for offset in range(0, info.file_size, 2**20):
        checksum = zlib.crc32(file.read(min(2**20, info.file_size - offset)), checksum)
    local = info.header_offset + 14
    if info.flag_bits & 8:
        local = start + info.file_size + (4 if file.read(4) == b"PK\x07\x08" else 0)
    return [(entry + 16, checksum), (local, checksum)]
