"""Tell what a checkpoint file is from its first bytes, whatever its extension."""

import re
from pathlib import Path
from typing import Literal

from normtools.errors import CheckpointError

# A protobuf that begins with a small IR version and a producer's name, or the graph.
_ONNX = re.compile(rb"\x08[\x01-\x1f](\x12[\x00-\x7f]|\x3a)")
_OTHERS = {b"GGUF": "a GGUF file", b"\x89HDF": "an HDF5 file, as Keras saves", b"\x93NUMPY": "a numpy array"}


def sniff(path: Path) -> Literal["safetensors", "torch", "index"]:
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    # First, because the header length that leads a safetensors file can look like any magic number.
    if head[8:9] == b"{" and 0 in head[:8]:
        return "safetensors"
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "torch"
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
        problem = "is neither a safetensors nor a torch file, or is truncated; check the path or download it again"
    raise CheckpointError(f"{path} {problem}")
