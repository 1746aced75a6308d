"""`inspect` and `diff`, for models and files alike. Files are read without importing torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from normtools.errors import CheckpointError
from normtools.formats.checkpoint import open_checkpoint
from normtools.formats.keys import by_module, unwrapped
from normtools.formats.locate import Source, locate
from normtools.inspection.files import Contents, inspect_contents, norms_in_file
from normtools.inspection.findings import StoredNorm, finding, missing_buffers
from normtools.reports.inspection import InspectionReport

if TYPE_CHECKING:
    from torch import nn

    from normtools.checkpoints.loading import Factory, Loaded
    from normtools.data.batches import Forward
    from normtools.layers.devices import Device
    from normtools.reports.diagnosis import DiffReport


def inspect(
    model_or_path: nn.Module | Source,
    *,
    example: Any = None,
    forward: Forward | None = None,
    device: Device = None,
    arch: str | None = None,
    factory: Factory | None = None,
    weights: str | None = None,
    trust_pickle: bool = False,
    edits: Source | None = None,
) -> InspectionReport:
    """List the norm layers of a model or checkpoint, and what is wrong with them. Nothing is changed.

    Args:
        example: One batch. The model then runs once, and every norm is probed for what it really does.
        arch: Like the options after it, as for `load`. With any but `weights`, the file is loaded and checked.

    Example:
        >>> report = nt.inspect(model, example=torch.randn(8, 3, 32, 32))
        >>> report.layers[0].kind, report.layers[0].axes
        ('batch', (0, 2, 3))
    """
    if not isinstance(model_or_path, (str, os.PathLike)):
        from normtools.inspection.modules import inspect_module

        return inspect_module(model_or_path, example, forward, device)
    loads = trust_pickle or any(option is not None for option in (example, arch, factory, edits))
    path = None if loads else locate(model_or_path)
    if path is not None:
        return inspect_contents(os.fspath(model_or_path), _contents(path, weights))
    from normtools.checkpoints.loading import open_model

    loaded = open_model(
        model_or_path,
        arch=arch,
        model=None,
        factory=factory,
        weights=weights,
        trust_pickle=trust_pickle,
        edits=edits,
        lenient=True,
    )
    return inspect_loaded(model_or_path, loaded, example, forward, device)


def inspect_loaded(
    source: Source, loaded: Loaded, example: Any, forward: Forward | None, device: Device
) -> InspectionReport:
    report = inspect(loaded.model, example=example, forward=forward, device=device)
    lacking: dict[str, list[str]] = {}
    for key in loaded.missing_statistics:
        layer, _, leaf = key.rpartition(".")
        lacking.setdefault(layer, []).append(leaf)
    findings = [
        finding(code, layer, message)
        for layer, leaves in lacking.items()
        for code, message in [missing_buffers(leaves)]
    ]
    # What those layers hold are the constructor's values, not the file's.
    findings += [f for f in report.findings if f.layer not in lacking or f.code not in ("never-updated", "untrained")]
    layers = tuple(replace(layer, buffers=None) if layer.name in lacking else layer for layer in report.layers)
    return replace(
        report, source=os.fspath(source), architecture=report.source, layers=layers, findings=tuple(findings)
    )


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
    first, second = ({norm.info.name for norm in side.norms} for side in sides)
    if first - second and second - first:
        sides = _under_one_naming(sides)
    a, b = sides
    return compare((a.name, b.name), _without_lookalikes(a, b), _without_lookalikes(b, a))


class _Side(NamedTuple):
    """`others` are the layers with tensors that are known to be no norms."""

    name: str
    norms: list[StoredNorm]
    others: set[str]
    subject: nn.Module | Contents


def _side(subject: nn.Module | Source, weights: str | None) -> _Side:
    name = os.fspath(subject) if isinstance(subject, (str, os.PathLike)) else type(subject).__name__
    if isinstance(subject, (str, os.PathLike)):
        if path := locate(subject):
            contents = _contents(path, weights, optional=True)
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


def _others(paths: Iterable[str], norms: list[StoredNorm]) -> set[str]:
    return set(paths) - {name for norm in norms for name in (norm.info.name, *norm.info.aliases)}


def _without_lookalikes(side: _Side, other: _Side) -> list[StoredNorm]:
    """Bare keys make a norm of any lone vector, and cannot show a norm that has no tensors."""
    norms = [norm for norm in side.norms if norm.info.kind != "unknown" or norm.info.name not in other.others]
    if isinstance(other.subject, Contents) and not (other.subject.manifest or other.subject.weights.modules):
        theirs = {unwrapped(norm.info.name) for norm in other.norms}
        return [norm for norm in norms if norm.tensors or unwrapped(norm.info.name) in theirs]
    return norms


def _under_one_naming(sides: list[_Side]) -> list[_Side]:
    """A transformers model has other paths in a published file than in memory."""
    published = next(filter(None, (_published_paths(side.subject) for side in sides)), {})
    own = {path: name for name, path in published.items()}
    renamed = []
    for side in sides:
        names = {norm.info.name for norm in side.norms}
        if len(names & own.keys()) > len(names & published.keys()):
            norms = [n._replace(info=replace(n.info, name=own.get(n.info.name, n.info.name))) for n in side.norms]
            side = side._replace(norms=norms)
        renamed.append(side)
    return renamed


def _published_paths(subject: nn.Module | Contents) -> dict[str, str]:
    if isinstance(subject, Contents):
        architecture = subject.description.architecture
        if subject.manifest and subject.manifest.published:
            return subject.manifest.published
        if architecture is None or architecture.library != "transformers":
            return {}
        from normtools.checkpoints.architectures import skeleton

        try:
            subject = skeleton(subject.description, architecture)
        except CheckpointError:  # Without the library, the keys are all that there is to go by.
            return {}
    from normtools.checkpoints.published import published_paths

    return published_paths(subject)


def _contents(path: Path, weights: str | None, optional: bool = False) -> Contents:
    """With `optional`, a file of one set need not have the name."""
    checkpoint = open_checkpoint(path)
    try:
        chosen = checkpoint.weights(weights)
    except CheckpointError:
        if len(checkpoint.sets) > 1 or (checkpoint.is_torch and not optional):
            raise
        chosen = checkpoint.sets[0]
    contents = Contents(chosen, checkpoint.manifest, checkpoint.describe())
    manifest = contents.manifest
    if manifest and contents.description.architecture and not manifest.published:
        stored = by_module(contents.weights.tensors)
        if any(norm.name not in stored for norm in manifest.norms):  # A Trainer saves under the published keys.
            paths = {name: path for name, path in _published_paths(contents).items() if path in stored}
            return contents._replace(manifest=replace(manifest, published=paths))
    return contents
