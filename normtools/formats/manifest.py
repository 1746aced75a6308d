"""The manifest: one JSON entry in a safetensors file's metadata. It is data and never names code."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from normtools.errors import CheckpointError, brief
from normtools.formats.json_files import parse_object
from normtools.reports.base import plain
from normtools.reports.inspection import Finite, Int64, NormRecord

KEY = "normtools"
# Version 2 is the same without edits of layer and RMS norms, and `generation`. Version 1 also lacks swaps to batch,
# torchvision architectures and `published`.
VERSION = 3
# Where a module keeps its history, and so where a pickle of it does.
EDITS_ATTRIBUTE, RECALIBRATED_ATTRIBUTE = "_normtools_edits", "_normtools_recalibrated"
MAX_MANIFEST_BYTES = 16_000_000
MAX_INPUT_SIDE = 16_384
ASSUMABLE = ("input_size", "mean", "std", "crop_pct")  # The settings that harm a model if they are wrong.

Target = Literal["group", "layer", "instance", "rms", "batch"]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Record = TypeVar("Record")


@dataclass(frozen=True)
class Architecture:
    """A name in a library's own registry, with its arguments or transformers' config and generation config."""

    library: Literal["timm", "transformers", "torchvision"]
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] | None = None


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation settings, or the config of a transformers image processor. If both are set, timm's win.

    Attributes:
        pixel_max: The value of white that the user last gave for float or 16-bit pixels.
        assumed: Those of `ASSUMABLE` that nobody has stated, and that are only a default.
    """

    input_size: tuple[Int64, ...] | None = None
    mean: tuple[Finite, ...] | None = None
    std: tuple[Finite, ...] | None = None
    interpolation: str | None = None
    crop_pct: Finite | None = None
    crop_mode: str | None = None
    processor: dict[str, Any] | None = None
    pixel_max: Finite | None = None
    assumed: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        size = self.input_size
        if size is not None and not (len(size) == 3 and all(0 < n <= MAX_INPUT_SIDE for n in size)):
            raise ValueError(f"input_size is {size}, not (channels, height, width), each 1 to {MAX_INPUT_SIDE}")
        if self.std is not None and not (self.std and min(self.std) > 0):
            raise ValueError(f"std is {self.std}, but must be positive")
        if self.crop_pct is not None and not 0.1 <= self.crop_pct <= 2:
            raise ValueError(f"crop_pct is {self.crop_pct}, not between 0.1 and 2")
        if self.pixel_max is not None and not self.pixel_max > 0:
            raise ValueError(f"pixel_max is {self.pixel_max}, but must be positive")

    def for_timm(self) -> dict[str, Any]:
        """Return the settings that belong in timm's `pretrained_cfg`."""
        names = (*ASSUMABLE, "interpolation", "crop_mode")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Edit:
    """One change to a layer, such as a swap. Loading replays each layer's edits in order."""

    op: Literal["swap", "freeze", "unfreeze", "sync", "unsync", "fold", "fold_affine", "add_bias", "out_of_place"]
    layer: str = ""
    to: Target | None = None
    groups: Int64 | None = None
    rank: Int64 | None = None
    parameters: bool = False
    drop_bias: bool = False


@dataclass(frozen=True)
class Manifest:
    """What normtools records beside the tensors. docs/checkpoints.md describes each field."""

    version: int = VERSION
    content: Literal["model", "statistics"] = "model"
    architecture: Architecture | None = None
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    norms: tuple[NormRecord, ...] = ()
    edits: tuple[Edit, ...] = ()
    weights_digest: str | None = None
    published: dict[str, str] = field(default_factory=dict)
    values: dict[str, Count] = field(default_factory=dict)
    batches: dict[str, Count] = field(default_factory=dict)

    @property
    def changes_tensors(self) -> bool:
        """True if the weights no longer fit the original architecture."""
        return any(edit.op in ("swap", "fold", "add_bias") for edit in self.edits)

    def dumps(self) -> str:
        text = json.dumps(plain(self), separators=(",", ":"))
        if len(text) > MAX_MANIFEST_BYTES:
            raise CheckpointError(f"the manifest would exceed {MAX_MANIFEST_BYTES:,} bytes; shorten the label names")
        return text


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
        if type(version) is not int or version < 1:
            raise ValueError("its version is not a whole number from 1")
        return from_json(Manifest, data)
    except ValueError as error:
        raise CheckpointError(f"{what} is malformed: {error}; {remedy}") from None


def from_json(record: type[Record], data: object) -> Record:
    """Build a dataclass from JSON data, checking every field against its annotation. Raises ValueError."""
    try:
        return msgspec.convert(data, record)
    except msgspec.ValidationError as error:
        text = re.sub(r"`float` [<>]= \S+", "a finite number", brief(error))
        raise ValueError(text.replace("`$.", "`")) from None
