"""Read safetensors headers and small tensors with the standard library alone.

The safetensors package needs numpy or torch to return values. Importing either takes longer than all of
a file inspection, and its numpy backend cannot read bfloat16.
"""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from normtools.errors import CheckpointError
from normtools.formats.text import parse_object, read_object

MAX_HEADER_BYTES = 100_000_000
_REMEDY = "download or save it again"

# Format name: torch's name, bytes per value, struct code.
_DTYPES = {
    "F64": ("float64", 8, "d"),
    "F32": ("float32", 4, "f"),
    "F16": ("float16", 2, "e"),
    "BF16": ("bfloat16", 2, "H"),
    "I64": ("int64", 8, "q"),
    "I32": ("int32", 4, "i"),
    "I16": ("int16", 2, "h"),
    "I8": ("int8", 1, "b"),
    "U8": ("uint8", 1, "B"),
    "BOOL": ("bool", 1, "B"),
}


class StoredTensor(NamedTuple):
    """A tensor in a file or a module. `values` reads it, flattened; None for a dtype we cannot decode."""

    shape: tuple[int, ...]
    dtype: str
    values: Callable[[], Sequence[float] | None]


class Header(NamedTuple):
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """The tensor table of a safetensors file, checked against the file's real size."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise CheckpointError(f"{path} claims a header over the limit of {MAX_HEADER_BYTES:,} bytes; {_REMEDY}")
        if 8 + length > size:
            raise CheckpointError(f"{path} is truncated inside its header; {_REMEDY}")
        entries = parse_object(file.read(length).decode("utf-8", "replace"), f"the header of {path}", _REMEDY)
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise CheckpointError(f"the header of {path} has metadata that is not text; {_REMEDY}")

    tensors, spans = {}, []
    for key, entry in entries.items():
        if not _well_formed(entry):
            raise CheckpointError(f"the header of {path} has a wrong shape, dtype or offsets for {key}; {_REMEDY}")
        dtype, (start, end) = entry["dtype"], entry["data_offsets"]
        name = _DTYPES[dtype][0] if dtype in _DTYPES else dtype.lower()
        values = partial(_read_values, path, dtype, 8 + length + start, end - start)
        tensors[key] = StoredTensor(tuple(entry["shape"]), name, values)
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


def _well_formed(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        return False
    shape, offsets = entry.get("shape"), entry.get("data_offsets")
    if not (isinstance(shape, list) and len(shape) <= 64 and isinstance(offsets, list) and len(offsets) == 2):
        return False
    if not all(type(n) is int and 0 <= n < 2**63 for n in shape + offsets) or offsets[1] < offsets[0]:
        return False
    known = _DTYPES.get(entry["dtype"])
    return known is None or bool(offsets[1] - offsets[0] == math.prod(shape) * known[1])


def _read_values(path: Path, dtype: str, start: int, length: int) -> Sequence[float] | None:
    if dtype not in _DTYPES:
        return None
    _, size, code = _DTYPES[dtype]
    with path.open("rb") as file:
        file.seek(start)
        raw = file.read(length)
    if dtype == "BF16":  # The upper half of a float32.
        wide = bytearray(2 * length)
        wide[2::4], wide[3::4] = raw[0::2], raw[1::2]
        raw, code = bytes(wide), "f"
    return struct.unpack(f"<{length // size}{code}", raw)


def read_index(path: Path, fetch: Callable[[str], object] | None = None) -> dict[Path, list[str]]:
    """The shards that an index names, each with its keys. `fetch` downloads a shard by name."""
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
