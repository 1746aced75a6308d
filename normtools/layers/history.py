"""What normtools remembers on modules, so that it follows them through copies and into larger models.

It is stored as plain data, so that a pickled model opens without normtools. Older pickles hold the records themselves.
"""

import math
from collections.abc import Iterable
from dataclasses import asdict, replace

from torch import nn

from normtools.formats.config import Description
from normtools.formats.manifest import EDITS_ATTRIBUTE, RECALIBRATED_ATTRIBUTE, Architecture, Edit, Preprocessing
from normtools.layers.catalog import running_statistics
from normtools.layers.walk import Norm, paths, unwrap

_DESCRIPTION, _MEASURED = "_normtools_description", "_normtools_measured"


def edits_of(module: nn.Module) -> tuple[Edit, ...]:
    """Return the edits that led from the architecture's own layer to this one."""
    return tuple(edit if isinstance(edit, Edit) else Edit(**edit) for edit in vars(module).get(EDITS_ATTRIBUTE, ()))


def set_edits(module: nn.Module, edits: tuple[Edit, ...]) -> None:
    vars(module).pop(EDITS_ATTRIBUTE, None)
    if edits:
        vars(module)[EDITS_ATTRIBUTE] = tuple(map(asdict, edits))


def add_edit(module: nn.Module, edit: Edit) -> None:
    """Record an edit that leaves the module in its place."""
    set_edits(module, (*edits_of(module), edit))


def all_edits(model: nn.Module) -> tuple[Edit, ...]:
    return tuple(replace(edit, layer=names[0]) for m, names in paths(model).items() for edit in edits_of(m))


def is_recalibrated(module: nn.Module) -> bool:
    """Return True if the statistics were replaced whole, so that the batch counter says nothing about them."""
    return RECALIBRATED_ATTRIBUTE in vars(module)


def mark_recalibrated(module: nn.Module) -> None:
    vars(module)[RECALIBRATED_ATTRIBUTE] = True


def measured_values(module: nn.Module) -> int | None:
    """Return on how many values per channel the statistics were measured, or None if they have changed since."""
    return _counts(module)[0]


def measured_values_by_layer(layers: Iterable[Norm]) -> dict[str, int]:
    return {norm.name: size for norm in layers if (size := measured_values(norm.module))}


def applied_batches(module: nn.Module) -> int | None:
    """Return how many training batches of another model gave the statistics, or None if they have changed since."""
    return _counts(module)[1]


def _counts(module: nn.Module) -> tuple[int | None, int | None]:
    size, batches, checksum = vars(module).get(_MEASURED, (None, None, None))
    return (size, batches) if checksum is not None and checksum == _checksum(module) else (None, None)


def set_measured_values(module: nn.Module, size: int | None, batches: int | None = None) -> None:
    vars(module).pop(_MEASURED, None)
    if size or batches is not None:
        vars(module)[_MEASURED] = size or None, batches, _checksum(module)


def _checksum(module: nn.Module) -> float:
    return math.fsum(
        v for t in running_statistics(module) or () for v in t.detach().nan_to_num(0, 0, 0).flatten().tolist()
    )


def description_of(model: nn.Module) -> Description:
    """Return what the checkpoint that the model came from said about it."""
    stored = vars(unwrap(model)).get(_DESCRIPTION, Description())
    if isinstance(stored, Description):
        return stored
    architecture, preprocessing, labels = stored
    return Description(
        architecture and Architecture(**architecture), preprocessing and Preprocessing(**preprocessing), labels
    )


def set_description(model: nn.Module, description: Description) -> None:
    architecture, preprocessing, labels = description
    records = (None if record is None else asdict(record) for record in (architecture, preprocessing))
    vars(unwrap(model))[_DESCRIPTION] = (*records, labels)
