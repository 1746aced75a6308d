"""Tell what a checkpoint file is from its first bytes, whatever its extension."""

import re
from pathlib import Path
from typing import Literal

from normtools.errors import CheckpointError

# A protobuf that begins with a small IR version and a producer's name, or the graph.
_ONNX = re.compile(rb"\x08[\x01-\x1f](\x12[\x00-\x7f]|\x3a)")
_OTHERS = {
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file, as Keras saves",
    b"\x93NUMPY": "a numpy array",
    b"BZh": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
}
# From protocol 2 on, a pickle begins with its number. Before, it begins with the dict.
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"(dp", b"}q", b"ccollections\n")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")

HEAD_BYTES = 512
Format = Literal["safetensors", "torch", "index", "zip", "tar", "gzip", "pickle"]
# The formats that hold weights beside other things, and that are read but never written.
CONTAINERS = {"zip": "a zip archive", "tar": "a tar archive", "gzip": "a gzip archive", "pickle": "a plain pickle"}


def binary_format(head: bytes) -> Format | None:
    """Return the format that a file's first bytes show. A `zip` may yet prove to be a torch file."""
    # First, because the header length that leads a safetensors file can look like any magic number.
    if head[8:9] == b"{" and 0 in head[:8]:
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        name_end = 30 + int.from_bytes(head[26:28], "little")  # torch writes its pickle first, padded by a field FB.
        return "torch" if head[: name_end + 2].endswith(b"/data.pklFB") else "zip"
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if head.startswith(_PICKLES):
        return "torch" if _LEGACY_MAGIC in head[:32] else "pickle"
    return "tar" if head[257:].startswith((b"ustar\0", b"ustar  \0")) else None


def sniff(path: Path) -> Format:
    try:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    if found := binary_format(head):
        return "torch" if found == "zip" and not _is_foreign_zip(path) else found
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    if text.startswith(b"{"):
        return "index"
    if not head:
        problem = "is empty; download or save it again"
    elif text.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the weights; run 'git lfs pull' in its repository"
    elif text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head", b"<body")):
        problem = "is a web page, probably the error page of a failed download; download the raw file again"
    elif _ONNX.match(head) or path.suffix.lower() == ".onnx":
        problem = "is an ONNX model, which normtools does not read; use the PyTorch checkpoint, and export afterwards"
    elif other := next((name for magic, name in _OTHERS.items() if head.startswith(magic)), None):
        problem = f"is {other}, not a PyTorch checkpoint; give a safetensors or torch file"
    else:
        problem = "is neither a safetensors or torch file nor an archive of one; check the path or download it again"
    raise CheckpointError(f"{path} {problem}")


def container_kind(path: Path) -> str | None:
    """Return words such as "a zip archive" if the file is a container. None for any other, or a missing one."""
    try:
        return CONTAINERS.get(sniff(path)) if path.is_file() else None
    except CheckpointError:
        return None


def _is_foreign_zip(path: Path) -> bool:
    """Return True for a sound zip that is not torch's own, even one that was unpacked and zipped again."""
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, OSError, NotImplementedError):
        return False
    return not ({"data.pkl", "version"} <= names or {"archive_format", "serialized_exported_program.json"} & names)
