"""Read safetensors headers and shard indexes."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, NamedTuple

import msgspec

from normtools.errors import CheckpointError
from normtools.formats.json_files import parse_object, read_object
from normtools.formats.manifest import Count, from_json
from normtools.formats.storage import (
    DTYPES,
    Place,
    Storage,
    StoredTensor,
    contiguous_strides,
    tensor_at,
    undecoded,
)

MAX_HEADER_BYTES = 100_000_000
_REMEDY = "download or save it again"

# The format's names, and torch's.
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4_X2": "float4_e2m1fn_x2",
}


class _Entry(msgspec.Struct):
    """A tensor as the header describes it."""

    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    data_offsets: tuple[Count, Count]

    def __post_init__(self) -> None:
        if self.dtype == "F4" and self.shape and self.shape[-1] % 2 == 0:  # torch counts these values in pairs.
            self.dtype, self.shape = "F4_X2", (*self.shape[:-1], self.shape[-1] // 2)
        (start, end), dtype = self.data_offsets, _DTYPES.get(self.dtype)
        if end < start or (dtype and end - start != math.prod(self.shape) * DTYPES[dtype][0]):
            raise ValueError("its offsets do not fit its shape")


class Header(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """Return the tensor table of a safetensors file, checked against the file's real size."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise CheckpointError(f"{path} claims a header over the limit of {MAX_HEADER_BYTES:,} bytes; {_REMEDY}")
        if 8 + length > size:
            raise CheckpointError(f"{path} is truncated inside its header; {_REMEDY}")
        entries = parse_object(file.read(length), f"the header of {path}", _REMEDY)
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CheckpointError(f"the header of {path} has metadata that is not text; {_REMEDY}")

    tensors, spans = {}, []
    for key, fields in entries.items():
        try:
            entry = from_json(_Entry, fields)
        except ValueError as error:
            raise CheckpointError(f"the header of {path} is wrong for {key}: {error}; {_REMEDY}") from None
        dtype, shape, (start, end) = entry.dtype, entry.shape, entry.data_offsets
        if dtype in _DTYPES:
            storage = Storage(path, 8 + length + start, end - start)
            tensors[key] = tensor_at(Place(storage, _DTYPES[dtype], shape, 0, contiguous_strides(shape)))
        else:
            tensors[key] = undecoded(shape, dtype.lower())
        spans.append((start, end, key))
    position = 0
    for start, end, key in sorted(spans):
        if start != position:
            raise CheckpointError(f"the header of {path} has offsets that overlap or leave a gap at {key}; {_REMEDY}")
        position = end
    if (expected := 8 + length + position) != size:
        problem = "is truncated" if size < expected else "is longer than its header says"
        raise CheckpointError(f"{path} {problem}: {size:,} bytes, not {expected:,}; {_REMEDY}")
    return Header(tensors, metadata)


def copy_with_metadata(source: Path, target: Path, metadata: dict[str, str]) -> None:
    """Copy a file that `read_header` has accepted, and add or replace these metadata entries."""
    with source.open("rb") as old, target.open("wb") as new:
        entries = json.loads(old.read(int.from_bytes(old.read(8), "little")))
        entries["__metadata__"] = (entries.get("__metadata__") or {}) | metadata
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)  # Keeps the tensors aligned.
        new.write(len(header).to_bytes(8, "little") + header)
        shutil.copyfileobj(old, new)


def read_index(path: Path, fetch: Callable[[str], object] | None = None) -> dict[Path, list[str]]:
    """Return the shards that an index names, each with its keys. `fetch` downloads a shard by name."""
    weight_map = read_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{path} is JSON but no shard index with a weight_map; name the weights or their folder")
    keys: dict[str, list[str]] = {}
    for key, name in weight_map.items():
        keys.setdefault(name, []).append(key)
    for name in keys:
        # Judged by name, not by where links lead: hub caches link every shard to a store elsewhere.
        if PureWindowsPath(name).anchor or ".." in PurePosixPath(name.replace("\\", "/")).parts:
            raise CheckpointError(f"{path} names the shard {name}, outside its folder; get an index you can trust")
        if fetch:
            fetch(name)
        if not name.isprintable() or len(name) > 200 or not (path.parent / name).is_file():
            raise CheckpointError(f"the shard {name} that {path} names is missing; download it into that folder")
    return {path.parent / name: names for name, names in keys.items()}
