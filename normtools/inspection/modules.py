"""Inspect a live model: its classes, settings and modes, and with an input what it does."""

from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from normtools.data.batches import Batch
from normtools.data.progress import progress_bar
from normtools.data.runner import Forward, ModelRunner
from normtools.data.source import MaxSamples
from normtools.engine.communicator import Communicator
from normtools.engine.confirming import confirm_guesses
from normtools.engine.engine import Engine
from normtools.errors import count
from normtools.inspection.behaviour import Observation, observe
from normtools.inspection.findings import StoredNorm, check_buffers, stored_norm
from normtools.inspection.headroom import Headroom
from normtools.layers.graphs import GraphNorm, graph_norms, is_holder
from normtools.layers.records import own_tensors, record
from normtools.layers.walk import Norm, is_frozen, norms, require_network, require_values, trained_with, unwrap
from normtools.reports.inspection import Finding, InspectionReport, LayerInfo
from normtools.running.devices import Device, resolve_device
from normtools.running.sandbox import sandbox
from normtools.running.undo import interruptible

_NONE_KNOWN = "Hand-written norms may be found only by their behaviour; inspect with an example (--deep)."
_EXAMPLE_ONLY = "This ran on one example, which --deep makes up. Real inputs may be larger; --data measures them."


def describe(norm: Norm, node: GraphNorm | None = None) -> StoredNorm:
    """Return a live norm's description and tensors. For a layer of a graph, `node` has the settings."""
    settings, training = record(norm), None if is_holder(norm.module) else norm.module.training
    if node:
        settings = replace(settings, class_name=node.operator, momentum=node.momentum, groups=node.groups)
        training = node.training
    info, tensors, *_ = stored_norm(settings, own_tensors(norm.module))
    flags = [parameter.requires_grad for parameter in norm.module.parameters(recurse=False)]
    info = replace(
        info,
        mode=None if training is None else "train" if training else "eval",
        requires_grad=any(flags) if flags else None,
    )
    return StoredNorm(info, tensors)


def _in_model(model: nn.Module, norm: Norm, node: GraphNorm | None) -> StoredNorm:
    """Describe a norm, and note whether it is frozen and yet updates its statistics."""
    stored = describe(norm, node)
    info = stored.info
    if info.kind != "batch" or info.mode != "train" or not info.buffers:
        return stored
    frozen = is_frozen(trained_with(model, norm)) if info.requires_grad is None else not info.requires_grad
    return stored._replace(moves=frozen and (bool(info.momentum) if node else _updates(norm)))


def _updates(norm: Norm) -> bool:
    """Return True if a call in train mode moves the statistics. An unknown forward is tried on a scratch copy."""
    module: Any = norm.module
    if norm.is_plain_batch_norm:
        return bool(module.track_running_stats) and module.momentum != 0
    for rank in (4, 2, 3, 5):
        with sandbox(module), suppress(Exception):  # It may take another rank, or other arguments.
            module.training = True
            before = [tensor.clone() for tensor in norm.statistics]
            module(1 + torch.randn(4, norm.size, *[3] * (rank - 2), device="cpu").to(before[0]))
            return not all(map(torch.equal, before, norm.statistics))
    return False


def _left_alone(runner: ModelRunner, suspects: list[Norm], batch: Batch, device: Device) -> list[Norm]:
    """Return the suspects whose statistics stay when the model runs, as when forward switches them to eval."""
    modes = [(module, module.training) for module in runner.model.modules()]
    with sandbox(runner.model, device), suppress(Exception):  # In train mode it may want targets, or a larger batch.
        for module, training in modes:
            module.training = training
        before = [torch.stack(norm.statistics) for norm in suspects]
        runner(batch)
        return [norm for norm, old in zip(suspects, before, strict=True) if old.equal(torch.stack(norm.statistics))]
    return []


@interruptible
def inspect_module(
    model: nn.Module,
    example: Any,
    data: Any,
    forward: Forward | None,
    device: Device,
    max_samples: MaxSamples,
    memory: float | None,
    progress: bool,
) -> InspectionReport:
    if example is None and data is None:
        known, in_graphs = norms(model), {node.module: node for node in graph_norms(model)}
        described = [_in_model(model, norm, in_graphs.get(norm.module)) for norm in known]
        layers, notes = tuple(d.info for d in described), () if known else (_NONE_KNOWN,)
        source = type(unwrap(model)).__name__
        return InspectionReport(source, "module", layers, tuple(check_buffers(described)), notes=notes)
    require_network(model)
    require_values(model)
    runner = ModelRunner(model, resolve_device(device, model), forward, False)
    cap = None if max_samples == "auto" else max_samples  # Any later sample may hold the largest value.
    # Padding is not masked, since a runtime computes it too.
    with closing(Engine(runner, Communicator(False), memory, progress)) as engine:
        if data is not None:
            engine.source = engine.open(data, cap, reorder=False)
            with sandbox(model, device):
                engine.require_data()
                confirm_guesses(engine)
        batch = engine.source.head(1)[0] if example is None else runner.adapt(0, example)
        seen, infos, findings = _behaviour(runner, batch, device)
        headroom = Headroom(infos)
        with sandbox(model, device), headroom.watching():
            remarks = _run_example(runner, batch, headroom) if data is None else _run_data(engine, headroom)
    return _report(model, seen, headroom, findings, remarks)


def _behaviour(
    runner: ModelRunner, batch: Batch, device: Device
) -> tuple[Observation, dict[nn.Module, LayerInfo], list[Finding]]:
    """Trace one batch and probe the norms. Return what that showed, each norm's description, and the findings."""
    model = runner.model
    seen, in_graphs = observe(runner, norms(model), batch, device), {node.module: node for node in graph_norms(model)}
    described = [_in_model(model, norm, in_graphs.get(norm.module)) for norm in seen.norms]
    suspects = [norm for norm, d in zip(seen.norms, described, strict=True) if d.moves and norm.module not in in_graphs]
    still = _left_alone(runner, suspects, batch, device) if suspects else []
    described = [d._replace(moves=False) if n in still else d for n, d in zip(seen.norms, described, strict=True)]
    pairs = [seen.complete(norm, d.info) for norm, d in zip(seen.norms, described, strict=True)]
    described = [
        d._replace(info=replace(d.info, calls=info.calls, behaviour=info.behaviour), unreached=not seen.uses(norm))
        for norm, d, (info, _) in zip(seen.norms, described, pairs, strict=True)
    ]
    findings = [*check_buffers(described), *(finding for _, found in pairs for finding in found)]
    return seen, {norm.module: info for norm, (info, _) in zip(seen.norms, pairs, strict=True)}, findings


def _run_example(runner: ModelRunner, batch: Batch, headroom: Headroom) -> tuple[str, ...]:
    """Run the example, and return the report's notes on it."""
    headroom.end_pass(runner(batch))
    return _EXAMPLE_ONLY, *runner.notes


def _run_data(engine: Engine, headroom: Headroom) -> tuple[str, ...]:
    """Run all the data, and return the report's notes on it."""
    with progress_bar(engine.progress, "Measuring", engine.source.expected) as bar:

        def done(batch: Batch, output: object) -> None:
            headroom.end_pass(output)
            bar.update(batch.samples)

        engine.run(engine.steps(), done)
    measured = f"The largest inputs are those of {count(engine.source.samples, 'sample')}."
    return measured, *engine.source.notes, *engine.notes


def _report(
    model: nn.Module, seen: Observation, headroom: Headroom, findings: list[Finding], notes: tuple[str, ...]
) -> InspectionReport:
    layers, keep = [], []
    for norm in seen.norms:
        info, found = headroom.complete(norm.module)
        layers.append(info)
        findings += found
        if info.overflow == "input":
            keep += seen.feeders(norm)
        if info.overflow not in (None, "sum"):
            keep.append(norm.name)
    reached = {layer.name for layer in layers if layer.largest_input is not None}  # Perhaps only by a later batch.
    findings = [
        f for f in (headroom.non_finite, *findings) if f and not (f.code == "not-reached" and f.layer in reached)
    ]
    source, paths = type(unwrap(model)).__name__, tuple(dict.fromkeys(keep))
    return InspectionReport(source, "behaviour", tuple(layers), tuple(findings), notes=notes, keep_in_float32=paths)
