"""Where a tensor's bytes lie in a file, and its values, with the standard library alone.

The safetensors package needs numpy or torch to return values. Importing either takes longer than all of
a file inspection, and its numpy backend cannot read bfloat16.
"""

import io
import math
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from normtools.errors import CheckpointError, brief

# By torch's names: bytes per value, and the struct code if we can decode it.
DTYPES: dict[str, tuple[int, str | None]] = {
    "float64": (8, "d"),
    "float32": (4, "f"),
    "float16": (2, "e"),
    "bfloat16": (2, "H"),
    "int64": (8, "q"),
    "int32": (4, "i"),
    "int16": (2, "h"),
    "int8": (1, "b"),
    "uint64": (8, "Q"),
    "uint32": (4, "I"),
    "uint16": (2, "H"),
    "uint8": (1, "B"),
    "bool": (1, "B"),
    "complex128": (16, None),
    "complex64": (8, None),
    "complex32": (4, None),
    **{f"float8_{form}": (1, None) for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float4_e2m1fn_x2": (1, None),
}


class Storage(NamedTuple):
    """A run of bytes that one or more tensors view.

    Attributes:
        start: Its position in the file. None if the bytes cannot be changed in place.
        pickled: The bytes, if a pickle holds them or they were unpacked. Protocol 2 stores them as Latin-1 text.
        reader: For bytes inside another storage, a function that returns them by their offset and size.
    """

    path: Path
    start: int | None
    size: int
    member: str | None = None
    big_endian: bool = False
    pickled: bytes | bytearray | str | None = None
    reader: Callable[[int, int], bytes] | None = None

    def read(self, offset: int, size: int) -> bytes:
        try:
            if self.pickled is not None:
                part = self.pickled[offset : offset + size]
                raw = part.encode("latin-1") if isinstance(part, str) else bytes(part)
            elif self.reader:
                raw = self.reader(offset, size)
            else:
                with self.path.open("rb") as file:
                    file.seek((self.start or 0) + offset)
                    raw = file.read(size)
        except CheckpointError:
            raise
        except Exception as error:  # Each decompressor has errors of its own.
            raise CheckpointError(f"cannot read {self.path} ({brief(error)}); download or save it again") from None
        if len(raw) != size:
            raise CheckpointError(f"{self.path} is truncated; download or save it again")
        return raw

    def part(self, offset: int, size: int) -> "Storage":
        """Return a run of this storage's bytes. Raises ValueError if it does not lie within."""
        if offset + size > self.size:
            raise ValueError("a part of it ends outside the file")
        if self.start is not None:
            return Storage(self.path, self.start + offset, size)
        return Storage(self.path, None, size, reader=lambda at, count: self.read(offset + at, count))

    def open(self) -> IO[bytes]:
        """Open a storage that is a whole file, whether on disk or inside another."""
        return io.BufferedReader(_Stream(self)) if self.start is None else self.path.open("rb")


class _Stream(io.RawIOBase):
    """A storage as a read-only file."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._position = storage, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._storage.size)[whence]
        if position < 0:
            raise OSError("a position lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._storage.size - self._position))
        buffer[:size] = self._storage.read(self._position, size)
        self._position += size
        return size


def on_disk(path: Path) -> Storage:
    return Storage(path, 0, path.stat().st_size)


def in_memory(path: Path, content: bytes | bytearray | str) -> Storage:
    return Storage(path, None, len(content), pickled=content)


class Place(NamedTuple):
    """A strided view of a storage. The offset and strides count values."""

    storage: Storage
    dtype: str
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]

    @property
    def span(self) -> range:
        """Return the bytes of the storage from the view's first value to its last."""
        width = DTYPES[self.dtype][0]
        values = 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return range(self.offset * width, (self.offset + values) * width) if math.prod(self.shape) else range(0)

    def read(self) -> bytes:
        """Return the bytes of `span`, with little-endian values."""
        return self.reordered(self.storage.read(self.span.start, len(self.span)))

    def reordered(self, raw: bytes) -> bytes:
        """Convert bytes from the file's byte order to little-endian, or back."""
        if not self.storage.big_endian:
            return raw
        width, swapped = DTYPES[self.dtype][0] // (2 if "complex" in self.dtype else 1), bytearray(len(raw))
        for byte in range(width):
            swapped[byte::width] = raw[width - 1 - byte :: width]
        return bytes(swapped)

    def values(self) -> Sequence[float] | None:
        width, code = DTYPES[self.dtype]
        if code is None:
            return None
        if not (raw := self.read()):
            return ()
        if self.dtype == "bfloat16":  # The upper half of a float32.
            wide = bytearray(2 * len(raw))
            wide[2::4], wide[3::4] = raw[0::2], raw[1::2]
            raw, width, code = bytes(wide), 4, "f"
        if self.strides == contiguous_strides(self.shape):
            return struct.unpack(f"<{len(raw) // width}{code}", raw)
        positions = [0]
        for size, stride in zip(self.shape, self.strides, strict=True):
            positions = [position + i * stride for position in positions for i in range(size)]
        return [struct.unpack_from(f"<{code}", raw, position * width)[0] for position in positions]


class Packed(NamedTuple):
    """A tensor that is made of others: its form (a sparse layout, `quantised` or `numpy`) and its parts."""

    form: str
    parts: tuple[Any, ...] = ()


class StoredTensor(NamedTuple):
    """A tensor in a file or a module. `values` reads it, flattened; None for a dtype we cannot decode."""

    shape: tuple[int, ...]
    dtype: str
    values: Callable[[], Sequence[float] | None]
    place: Place | Packed | None = None


def tensor_at(place: Place) -> StoredTensor:
    return StoredTensor(place.shape, place.dtype, place.values, place)


def undecoded(shape: tuple[int, ...], dtype: str, packed: Packed | None = None) -> StoredTensor:
    return StoredTensor(shape, dtype, lambda: None, packed)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def are_sizes(values: object) -> bool:
    """Return True for a short list of non-negative integers, such as a shape or strides."""
    if not isinstance(values, (list, tuple)) or len(values) > 64:
        return False
    return all(type(n) is int and 0 <= n < 2**63 for n in values)
