"""Read safetensors headers and shard indexes."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from normtools.errors import CheckpointError
from normtools.formats.storage import (
    DTYPES,
    Place,
    Storage,
    StoredTensor,
    are_sizes,
    contiguous_strides,
    tensor_at,
    undecoded,
)
from normtools.formats.text import parse_object, read_object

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
    "F8_E5M2": "float8_e5m2",
}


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
        dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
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


def _well_formed(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        return False
    shape: Any = entry.get("shape")
    offsets: Any = entry.get("data_offsets")
    if not (are_sizes(shape) and are_sizes(offsets) and len(offsets) == 2 and offsets[0] <= offsets[1]):
        return False
    known = _DTYPES.get(entry["dtype"])
    return known is None or bool(offsets[1] - offsets[0] == math.prod(shape) * DTYPES[known][0])


def copy_with_metadata(source: Path, target: Path, metadata: dict[str, str]) -> None:
    """For a file that `read_header` has accepted. Its other metadata stays."""
    with source.open("rb") as old, target.open("wb") as new:
        entries = json.loads(old.read(int.from_bytes(old.read(8), "little")).decode("utf-8", "replace"))
        entries["__metadata__"] = (entries.get("__metadata__") or {}) | metadata
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)  # Keeps the tensors aligned.
        new.write(len(header).to_bytes(8, "little") + header)
        shutil.copyfileobj(old, new)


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
