"""`diff`, for models and files alike. torch is imported only if two files name their layers differently."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from normtools.formats.keys import STATISTICS, by_module, unwrapped
from normtools.formats.locate import Source, locate
from normtools.inspection.contents import read_contents, transformers_file_paths
from normtools.inspection.files import Contents, norms_in_file
from normtools.inspection.findings import StoredNorm

if TYPE_CHECKING:
    from torch import nn

    from normtools.reports.diagnosis import DiffReport


def diff(before: nn.Module | Source, after: nn.Module | Source, *, weights: str | None = None) -> DiffReport:
    """Say which norms differ in kind, settings, statistics or affine values between two models or checkpoints.

    Example:
        >>> nt.save(model, "before.safetensors")
        >>> _ = nt.recalibrate(model, loader)
        >>> nt.diff("before.safetensors", model).layers[0].changes
        ('statistics',)
    """
    from normtools.inspection.comparison import compare

    sides = [_side(before, weights), _side(after, weights)]
    if any(map(_is_statistics_file, sides)):
        sides = [side._replace(norms=_statistics_alone(side.norms)) for side in sides]
    first, second = ({norm.info.name for norm in side.norms} for side in sides)
    if first - second and second - first:
        sides = _under_one_naming(sides)
    a, b = sides
    return compare((a.name, b.name), _without_lookalikes(a, b), _without_lookalikes(b, a))


class _Side(NamedTuple):
    """One of the two things compared. `others` are its layers that have tensors but are known to be no norms."""

    name: str
    norms: list[StoredNorm]
    others: set[str]
    subject: nn.Module | Contents


def _side(subject: nn.Module | Source, weights: str | None) -> _Side:
    name = os.fspath(subject) if isinstance(subject, (str, os.PathLike)) else type(subject).__name__
    if isinstance(subject, (str, os.PathLike)):
        if path := locate(subject):
            contents = read_contents(path, weights, optional=True)
            found = norms_in_file(contents)
            return _Side(name, found, _others(by_module(contents.weights.tensors), found), contents)
        from normtools.checkpoints.loading import load

        subject = load(subject)
    from normtools.inspection.modules import describe
    from normtools.layers.walk import norms, require_network, walk

    found = [describe(norm) for norm in norms(subject)]
    require_network(subject)
    paths = [path for path, module in walk(subject) if list(module.parameters(recurse=False))]
    return _Side(name, found, _others(paths, found), subject)


def _is_statistics_file(side: _Side) -> bool:
    manifest = side.subject.manifest if isinstance(side.subject, Contents) else None
    return manifest is not None and manifest.content == "statistics"


def _statistics_alone(norms: list[StoredNorm]) -> list[StoredNorm]:
    """Reduce the norms to their running statistics, which is all that a statistics file can be compared on."""
    kept = [norm for norm in norms if all(leaf in norm.tensors for leaf in STATISTICS)]
    return [norm._replace(tensors={leaf: norm.tensors[leaf] for leaf in STATISTICS}) for norm in kept]


def _others(paths: Iterable[str], norms: list[StoredNorm]) -> set[str]:
    return set(paths) - {name for norm in norms for name in (norm.info.name, *norm.info.aliases)}


def _without_lookalikes(side: _Side, other: _Side) -> list[StoredNorm]:
    """Return the side's norms without those that would differ only because bare keys say too little.

    In a file without a manifest, any lone vector looks like a norm, and a norm without tensors does not show.
    """
    norms = [norm for norm in side.norms if norm.info.kind != "unknown" or norm.info.name not in other.others]
    if isinstance(other.subject, Contents) and not (other.subject.manifest or other.subject.weights.modules):
        theirs = {unwrapped(norm.info.name) for norm in other.norms}
        return [norm for norm in norms if norm.tensors or unwrapped(norm.info.name) in theirs]
    return norms


def _under_one_naming(sides: list[_Side]) -> list[_Side]:
    """Rename a transformers file's layers to their paths in memory, so that both sides use the same names."""
    published = next(filter(None, (transformers_file_paths(side.subject) for side in sides)), {})
    own = {path: name for name, path in published.items()}
    renamed = []
    for side in sides:
        names = {norm.info.name for norm in side.norms}
        if len(names & own.keys()) > len(names & published.keys()):
            norms = [n._replace(info=replace(n.info, name=own.get(n.info.name, n.info.name))) for n in side.norms]
            side = side._replace(norms=norms)
        renamed.append(side)
    return renamed
