"""Remember which files each model was loaded from, so that writing it back can tell what has changed since.

The record is kept beside the model and not on it, since a pickle of the model must not hold our paths.
"""

from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from normtools.formats.manifest import Edit
from normtools.formats.stamps import Stamps
from normtools.formats.weight_sets import Weights
from normtools.layers.history import all_edits
from normtools.layers.walk import unwrap


class Origin(NamedTuple):
    """The stamps of a model's files, the edits that it had when it was loaded, and the prefix that was chosen."""

    stamps: Stamps
    edits: tuple[Edit, ...]
    part: str | None


_ORIGINS: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()


def remember_origin(model: nn.Module, stamps: Stamps, weights: Weights | None = None) -> None:
    part = weights.name if weights and weights.prefix else None
    _ORIGINS[unwrap(model)] = Origin(stamps, all_edits(unwrap(model)), part)


def origin_in(model: nn.Module, file: Path) -> Origin | None:
    """Return the model's origin if it was loaded from this file, and otherwise None."""
    origin = _ORIGINS.get(unwrap(model))
    return origin if origin and file.resolve() in (each.resolve() for each in origin.stamps) else None
