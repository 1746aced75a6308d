"""The manifest: one JSON entry in a safetensors file's metadata. It is data and never names code."""

import json
import math
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypeVar

from normtools.errors import CheckpointError
from normtools.formats.text import parse_object
from normtools.reports.base import plain
from normtools.reports.inspection import Kind

KEY = "normtools"
VERSION = 2  # The newest that can be read. `version_for` says what it adds.
# Where a module keeps its history, and so where a pickle of it does.
EDITS_ATTRIBUTE, RECALIBRATED_ATTRIBUTE = "_normtools_edits", "_normtools_recalibrated"
MAX_MANIFEST_BYTES = 16_000_000
MAX_INPUT_SIDE = 16_384

Target = Literal["group", "layer", "instance", "rms", "batch"]
Record = TypeVar("Record")


@dataclass(frozen=True)
class Architecture:
    """A name in a library's own registry, with its arguments or transformers' config."""

    library: Literal["timm", "transformers", "torchvision"]
    name: str
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation settings, or the config of a transformers image processor. With both, the first count."""

    input_size: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    interpolation: str | None = None
    crop_pct: float | None = None
    crop_mode: str | None = None
    processor: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        size = self.input_size
        if size is not None and not (len(size) == 3 and all(0 < n <= MAX_INPUT_SIDE for n in size)):
            raise ValueError(f"input_size is {size}, not (channels, height, width), each 1 to {MAX_INPUT_SIDE}")
        if self.std is not None and not (self.std and min(self.std) > 0):
            raise ValueError(f"std is {self.std}, but must be positive")
        if self.crop_pct is not None and not 0.1 <= self.crop_pct <= 2:
            raise ValueError(f"crop_pct is {self.crop_pct}, not between 0.1 and 2")


@dataclass(frozen=True)
class NormRecord:
    name: str
    kind: Kind
    class_name: str | None = None
    aliases: tuple[str, ...] = ()
    channels: int | None = None
    axes: tuple[int, ...] | None = None
    reduces: str | None = None
    centered: bool | None = None
    eps: float | None = None
    groups: int | None = None
    momentum: float | None = None
    activation: str | None = None
    recalibrated: bool | None = None


@dataclass(frozen=True)
class Edit:
    """One structural step. A layer's steps are replayed in order."""

    op: Literal["swap", "freeze", "unfreeze", "sync", "unsync", "fold", "add_bias", "out_of_place"]
    layer: str = ""
    to: Target | None = None
    groups: int | None = None
    rank: int | None = None
    parameters: bool = False


@dataclass(frozen=True)
class Manifest:
    version: int
    content: Literal["model", "statistics"] = "model"
    architecture: Architecture | None = None
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    norms: tuple[NormRecord, ...] = ()
    edits: tuple[Edit, ...] = ()
    weights_digest: str | None = None
    published: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    batches: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(type(n) is int and 0 <= n < 2**63 for n in (*self.values.values(), *self.batches.values())):
            raise ValueError("values and batches must map paths to counts")
        if not all(isinstance(path, str) for path in self.published.values()):
            raise ValueError("published must map paths to paths")

    @property
    def changes_tensors(self) -> bool:
        """Whether the weights no longer fit the original architecture."""
        return any(edit.op in ("swap", "fold", "add_bias") for edit in self.edits)

    def dumps(self) -> str:
        text = json.dumps(plain(self), separators=(",", ":"))
        if len(text) > MAX_MANIFEST_BYTES:
            raise CheckpointError(f"the manifest would exceed {MAX_MANIFEST_BYTES:,} bytes; shorten the label names")
        return text


def version_for(edits: Iterable[Edit] = (), architecture: Architecture | None = None, renamed: bool = False) -> int:
    """The oldest version that can hold a manifest, so that older releases open whatever they can."""
    torchvision = architecture is not None and architecture.library == "torchvision"
    return 2 if renamed or torchvision or any(edit.to == "batch" for edit in edits) else 1


def read_manifest(metadata: Mapping[str, str], source: object) -> Manifest | None:
    if KEY not in metadata:
        return None
    what, remedy = f"the manifest of {source}", "save the model again with normtools"
    if len(metadata[KEY]) > MAX_MANIFEST_BYTES:
        raise CheckpointError(f"{what} is over the limit of {MAX_MANIFEST_BYTES:,} bytes; {remedy}")
    data = parse_object(metadata[KEY], what, remedy)
    version = data.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"{what} has version {version}, and this release reads up to {VERSION}; upgrade normtools"
        )
    try:
        manifest = from_json(Manifest, data)
        if manifest.version < 1:
            raise ValueError("version is below 1")
    except ValueError as error:
        raise CheckpointError(f"{what} is malformed: {error}; {remedy}") from None
    return manifest


def from_json(record: type[Record], data: object) -> Record:
    """Build a dataclass from JSON data, checking every field against its annotation."""
    return typing.cast(Record, _convert(record, data, ""))


def _convert(hint: Any, value: Any, where: str) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(args[0], value, where)
    if isinstance(hint, type) and is_dataclass(hint) and isinstance(value, dict):
        required = {f.name for f in fields(hint) if f.default is MISSING and f.default_factory is MISSING}
        present = [f for f in fields(hint) if f.name in value or f.name in required]
        return hint(**{f.name: _convert(f.type, value.get(f.name), f"{where}.{f.name}") for f in present})
    if origin is tuple and isinstance(value, (list, tuple)):
        return tuple(_convert(args[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if type(value) is int and abs(value) < 2**63 and hint in (int, float):
        return hint(value)
    if type(value) is float and hint is float and math.isfinite(value):
        return value
    if (origin is Literal and value in args) or (type(value) in (str, bool, dict) and type(value) is (origin or hint)):
        return value
    raise ValueError(f"{where[1:]} is missing" if value is None else f"{where[1:]} cannot be {repr(value)[:60]}")
