"""`inspect` and `diff`, for models and files alike. Safetensors files are read without importing torch."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normtools.formats.checkpoint import open_checkpoint
from normtools.formats.config import Description
from normtools.formats.locate import Source, locate
from normtools.formats.manifest import Manifest
from normtools.inspection.files import Tensors, inspect_tensors, norms_in_file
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
) -> InspectionReport:
    """List the norm layers of a model or checkpoint, and what is wrong with them. Nothing is changed.

    Args:
        example: One batch. The model then runs once, and every norm is probed for what it really does.
        arch: Like `factory` and `weights`, as for `load`. With an architecture, a file is checked against it.

    Example:
        >>> report = nt.inspect(model, example=torch.randn(8, 3, 32, 32))
        >>> report.layers[0].kind, report.layers[0].axes
        ('batch', (0, 2, 3))
    """
    if not isinstance(model_or_path, (str, os.PathLike)):
        from normtools.inspection.modules import inspect_module

        return inspect_module(model_or_path, example, forward, device)
    path = locate(model_or_path) if example is None and arch is None and factory is None else None
    if path is not None:
        return inspect_tensors(os.fspath(model_or_path), *_contents(path, weights))
    from normtools.checkpoints.loading import open_model

    loaded = open_model(model_or_path, arch=arch, model=None, factory=factory, weights=weights, lenient=True)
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

    (name_a, norms_a), (name_b, norms_b) = _norms(before, weights), _norms(after, weights)
    return compare((name_a, name_b), norms_a, norms_b)


def _norms(subject: nn.Module | Source, weights: str | None) -> tuple[str, list[StoredNorm]]:
    name = os.fspath(subject) if isinstance(subject, (str, os.PathLike)) else type(subject).__name__
    if isinstance(subject, (str, os.PathLike)):
        if path := locate(subject):
            return name, norms_in_file(*_contents(path, weights))
        from normtools.checkpoints.loading import load

        subject = load(subject)
    from normtools.inspection.modules import describe
    from normtools.layers.walk import norms

    return name, [describe(norm) for norm in norms(subject)]


def _contents(path: Path, weights: str | None) -> tuple[Tensors, Manifest | None, Description]:
    checkpoint = open_checkpoint(path)
    tensors = checkpoint.tensors
    if tensors is None:
        from normtools.checkpoints.weights import read_state
        from normtools.layers.records import stored

        tensors = {key: stored(tensor) for key, tensor in read_state(checkpoint, weights).items()}
    return tensors, checkpoint.manifest, checkpoint.describe()
