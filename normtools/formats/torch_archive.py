"""The two containers of torch.save: a zip, and the older run of pickles. Each holds a pickle and raw storages."""

import io
import struct
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, NamedTuple

from normtools.errors import CheckpointError, brief
from normtools.formats.storage import DTYPES, Storage
from normtools.formats.unpickling import MAX_PICKLE_BYTES, Global, LimitError, Reference, unpickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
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


class TypedStorage(NamedTuple):
    """A storage with its dtype. `offset` counts values, and is 0 except in views in the earliest torch files."""

    storage: Storage
    dtype: str
    offset: int


class Archive(NamedTuple):
    """An opened torch file: its content as inert records, and the storage behind each reference in that."""

    path: Path
    content: Any
    storages: dict[Reference, TypedStorage]


class _Declared(NamedTuple):
    key: str
    dtype: str
    size: int
    offset: int


def open_archive(path: Path) -> Archive:
    """Read the pickle, and check every storage against the file. No tensor is read."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            return _open_zip(path, file) if zipped else _open_legacy(path, file)
    except LimitError as error:
        raise CheckpointError(f"{path} is over a limit: it has {error}; save the state_dict() by itself") from None
    except (ValueError, OSError, OverflowError, NotImplementedError, struct.error, zipfile.BadZipFile) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({brief(error)[:100]}); {_AGAIN}") from None


def _open_zip(path: Path, file: IO[bytes]) -> Archive:
    with zipfile.ZipFile(file) as archive:
        everything = archive.infolist()
    pickles = [info.filename for info in everything if info.filename.rpartition("/")[2] == "data.pkl"]
    root = min(pickles, key=len, default="").removesuffix("data.pkl")
    members = {info.filename.removeprefix(root): info for info in everything}
    for names, problem in _OTHER_ARCHIVES.items():
        if any(member.rpartition("/")[2] in names for member in members):
            raise CheckpointError(f"{path} {problem}")
    if not pickles:
        raise CheckpointError(f"{path} is a zip archive but not a torch file; unpack it, and name the checkpoint in it")

    def stored(name: str, big_endian: bool = False) -> Storage:
        if name not in members:
            raise ValueError(f"it lacks {name}")
        info = members[name]
        start = _data_start(file, info) if info.compress_type == zipfile.ZIP_STORED else None
        if start is not None and start + info.file_size > length:
            raise ValueError(f"{name} ends outside the file")
        return Storage(path, start, info.file_size, info.filename, big_endian)

    length = file.seek(0, io.SEEK_END)
    if (pickled := stored("data.pkl")).size > MAX_PICKLE_BYTES:
        raise LimitError(f"more than {MAX_PICKLE_BYTES:,} bytes besides its tensors")
    content, references = unpickle(io.BytesIO(pickled.read(0, pickled.size)))
    big_endian = "byteorder" in members and stored("byteorder").read(0, 3) == b"big"
    declared = _declarations(references)
    found = {key: stored(f"data/{key}", big_endian) for key in {each.key for each in declared.values()}}
    return Archive(path, content, _typed(declared, found))


def _data_start(file: IO[bytes], info: zipfile.ZipInfo) -> int:
    file.seek(info.header_offset)
    signature, name, extra = struct.unpack("<4s22xHH", file.read(30))
    if signature != b"PK\x03\x04":
        raise ValueError(f"{info.filename} is not where its index says")
    return info.header_offset + 30 + int(name + extra)


def _open_legacy(path: Path, file: IO[bytes]) -> Archive:
    magic = unpickle(file).content
    if type(magic) is not int or magic != _LEGACY_MAGIC:
        raise CheckpointError(
            f"{path} is a plain pickle, which needs code to load, and not a file of torch.save; "
            "if you trust it, load it yourself and save it with torch.save"
        )
    _version, _system, (content, references), (keys, _) = (unpickle(file) for _ in range(4))
    declared = _declarations(references)
    widths = {each.key: DTYPES[each.dtype][0] for each in declared.values()}
    found, position, length = {}, file.tell(), path.stat().st_size
    for key in keys if isinstance(keys, list) else ():
        if type(key) is not str or key not in widths:
            raise ValueError("it lists a storage that nothing uses")
        file.seek(position)
        size = struct.unpack("<Q", file.read(8))[0] * widths[key]
        found[key], position = Storage(path, position + 8, size), position + 8 + size
        if position > length:
            raise ValueError("a storage ends outside the file")
    return Archive(path, content, _typed(declared, found))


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


def _typed(declared: dict[Reference, _Declared], found: dict[str, Storage]) -> dict[Reference, TypedStorage]:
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
    start, checksum = _data_start(file, info), 0
    file.seek(start)
    for offset in range(0, info.file_size, 2**20):
        checksum = zlib.crc32(file.read(min(2**20, info.file_size - offset)), checksum)
    local = info.header_offset + 14
    if info.flag_bits & 8:
        local = start + info.file_size + (4 if file.read(4) == b"PK\x07\x08" else 0)
    return [(entry + 16, checksum), (local, checksum)]
