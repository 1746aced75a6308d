"""Text and JSON files, as editors and spreadsheets save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from normtools.errors import CheckpointError, brief

MAX_JSON_BYTES = 100_000_000
MAX_JSON_DEPTH = 32


def decode(raw: bytes) -> str:
    """Honour a byte order mark; otherwise UTF-8, or failing that the Windows code page."""
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32", "replace")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    if raw[:4].count(0) == 2:
        return raw.decode("utf-16-le" if raw[0] else "utf-16-be", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def parse_object(text: str, what: str, remedy: str) -> dict[str, Any]:
    too_deep = CheckpointError(f"{what} is nested more than {MAX_JSON_DEPTH} levels deep; {remedy}")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{what} is not valid JSON ({brief(error)}); {remedy}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} is not a JSON object; {remedy}")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise too_deep
    return value


def read_object(path: Path) -> dict[str, Any]:
    remedy = "repair it or download it again"
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for JSON; {remedy}")
        return parse_object(decode(path.read_bytes()), str(path), remedy)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
