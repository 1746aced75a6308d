"""`inspect`, for models and files alike. Files are read without importing torch."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from normtools.formats.locate import Source, locate
from normtools.inspection.contents import read_contents
from normtools.inspection.files import inspect_contents
from normtools.inspection.findings import finding, missing_buffers
from normtools.reports.inspection import InspectionReport

if TYPE_CHECKING:
    from torch import nn

    from normtools.checkpoints.loading import Factory, Opened
    from normtools.data.runner import Forward
    from normtools.data.source import MaxSamples
    from normtools.running.devices import Device


def inspect(
    model_or_path: nn.Module | Source,
    *,
    example: Any = None,
    data: Any = None,
    forward: Forward | None = None,
    max_samples: MaxSamples = None,
    device: Device = None,
    memory: float | None = None,
    progress: bool = False,
    arch: str | None = None,
    factory: Factory | None = None,
    weights: str | None = None,
    trust_pickle: bool = False,
    edits: Source | None = None,
) -> InspectionReport:
    """List the norm layers of a model or checkpoint, and what is wrong with them. Nothing is changed.

    Args:
        example: One batch. The model then runs, and every norm is probed for what it really does and for
            how near its input comes to overflowing in fp16.
        data: Real inputs on which to measure that, as for `recalibrate`, like the options up to `progress`.
            Padding counts. Without an `example`, the first batch serves as one.
        arch: Like the options after it, as for `load`. With any but `weights`, the file is loaded and checked.

    Example:
        >>> report = nt.inspect(model, example=torch.randn(8, 3, 32, 32))
        >>> report.layers[0].kind, report.layers[0].axes
        ('batch', (0, 2, 3))
    """
    running: dict[str, Any] = {"example": example, "data": data, "forward": forward, "device": device}
    running |= {"max_samples": max_samples, "memory": memory, "progress": progress}
    if not isinstance(model_or_path, (str, os.PathLike)):
        from normtools.inspection.modules import inspect_module

        return inspect_module(model_or_path, **running)
    loads = trust_pickle or any(option is not None for option in (example, data, arch, factory, edits))
    path = None if loads else locate(model_or_path)
    if path is not None:
        return inspect_contents(os.fspath(model_or_path), read_contents(path, weights))
    from normtools.checkpoints.loading import open_model

    opened = open_model(
        model_or_path,
        arch=arch,
        model=None,
        factory=factory,
        weights=weights,
        trust_pickle=trust_pickle,
        edits=edits,
        lenient=True,
    )
    return inspect_opened(model_or_path, opened, **running)


def inspect_opened(source: Source, opened: Opened, **running: Any) -> InspectionReport:
    """Inspect a loaded checkpoint, with those options of `inspect` that say how to run it."""
    report = inspect(opened.model, **running)
    lacking: dict[str, list[str]] = {}
    for key in opened.missing_statistics:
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
