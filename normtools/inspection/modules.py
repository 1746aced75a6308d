"""Module-level inspection: classes, settings and modes."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from normtools.data.runner import Forward, example_call
from normtools.inspection.behaviour import observe
from normtools.inspection.findings import StoredNorm, check_buffers, stored_norm
from normtools.layers.graphs import GraphNorm, graph_norms, is_holder
from normtools.layers.records import own_tensors, record
from normtools.layers.walk import Norm, is_frozen, norms, trained_with, unwrap
from normtools.reports.inspection import InspectionReport
from normtools.running.devices import Device, resolve_device
from normtools.running.sandbox import sandbox
from normtools.running.undo import interruptible

_NONE_KNOWN = "Hand-written norms may be found only by their behaviour; inspect with an example (--deep)."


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


def _left_alone(
    model: nn.Module, suspects: list[Norm], example: Any, forward: Forward | None, device: Device
) -> list[Norm]:
    """Return the suspects whose statistics stay when the model runs, as when forward switches them to eval."""
    modes = [(module, module.training) for module in model.modules()]
    with sandbox(model, device), suppress(Exception):  # In train mode it may want targets, or a larger batch.
        for module, training in modes:
            module.training = training
        before = [torch.stack(norm.statistics) for norm in suspects]
        example_call(model, example, resolve_device(device, model), forward)()
        return [norm for norm, old in zip(suspects, before, strict=True) if old.equal(torch.stack(norm.statistics))]
    return []


@interruptible
def inspect_module(model: nn.Module, example: Any, forward: Forward | None, device: Device) -> InspectionReport:
    known = norms(model)
    source = type(unwrap(model)).__name__
    in_graphs = {node.module: node for node in graph_norms(model)}
    if example is None:
        described = [_in_model(model, norm, in_graphs.get(norm.module)) for norm in known]
        layers, notes = tuple(d.info for d in described), () if known else (_NONE_KNOWN,)
        return InspectionReport(source, "module", layers, tuple(check_buffers(described)), notes=notes)
    seen = observe(model, known, example, forward, device)
    described = [_in_model(model, norm, in_graphs.get(norm.module)) for norm in seen.norms]
    suspects = [norm for norm, d in zip(seen.norms, described, strict=True) if d.moves and norm.module not in in_graphs]
    still = _left_alone(model, suspects, example, forward, device) if suspects else []
    described = [d._replace(moves=False) if n in still else d for n, d in zip(seen.norms, described, strict=True)]
    pairs = [seen.complete(norm, d.info) for norm, d in zip(seen.norms, described, strict=True)]
    described = [
        d._replace(info=replace(d.info, calls=info.calls, behaviour=info.behaviour), unreached=not seen.uses(norm))
        for norm, d, (info, _) in zip(seen.norms, described, pairs, strict=True)
    ]
    findings = (*check_buffers(described), *(finding for _, found in pairs for finding in found))
    return InspectionReport(source, "behaviour", tuple(info for info, _ in pairs), findings)
