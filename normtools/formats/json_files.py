"""Read JSON objects within limits on their size and nesting."""

import json
from pathlib import Path
from typing import Any

from normtools.errors import CheckpointError, brief

MAX_JSON_BYTES = 100_000_000
MAX_JSON_DEPTH = 32


def parse_object(text: str | bytes, what: str, remedy: str) -> dict[str, Any]:
    """Parse a JSON object. An error names the input as `what`, and ends with `remedy`."""
    too_deep = CheckpointError(f"{what} is nested more than {MAX_JSON_DEPTH} levels deep; {remedy}")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise CheckpointError(f"{what} is not in a Unicode encoding; save it as UTF-8") from None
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
        return parse_object(path.read_bytes(), str(path), remedy)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
