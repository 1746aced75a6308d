"""Merge BatchNorm layers into the layers that feed them."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.batches import Caller, Forward
from normtools.engine.outputs import compare
from normtools.errors import ModelError
from normtools.formats.manifest import Edit
from normtools.layers.catalog import own_tensor
from normtools.layers.state import resolve_device, sandbox, transaction
from normtools.layers.trees import map_tensors, tensors
from normtools.layers.walk import Norm, Patterns, paths
from normtools.reports.base import Skipped
from normtools.reports.surgery import SurgeryReport
from normtools.surgery.editing import edited
from normtools.surgery.eligibility import replaceable, without_statistics
from normtools.surgery.feeders import absorb, wiring
from normtools.surgery.replace import apply_edit

# The relative L2 distance that rounding can explain, by the bytes of the narrowest float in the model.
_TOLERANCE = {2: 5e-2, 4: 1e-3, 8: 1e-6}


def fold(model: nn.Module, example: Any, *, layers: Patterns = None, forward: Forward | None = None) -> SurgeryReport:
    """Merge each BatchNorm into the convolution or linear layer before it, for inference.

    A pair is folded only if, in an eval pass over `example`, neither layer is used without the other.
    Fused activations stay. If the outputs then differ, everything is rolled back.

    Args:
        example: One batch, in any form that `recalibrate` takes.

    Example:
        >>> report = nt.fold(model, torch.randn(2, 3, 32, 32))
    """
    norms, skipped = replaceable(model, layers, "fold", _objection)
    caller = Caller(model, resolve_device(None, model), forward, False)
    batch = caller.adapt(0, example)

    def outputs() -> Any:
        cudnn = torch.backends.cudnn  # Its TF32 rounds far more than the tolerance allows.
        precise = (
            cudnn.flags(enabled=cudnn.enabled, allow_tf32=False) if caller.device.type == "cuda" else nullcontext()
        )
        with sandbox(model), precise:
            return map_tensors(torch.clone, caller(batch))

    before, wires, names = outputs(), wiring(model, norms, lambda: caller(batch)), paths(model)
    if not tensors(before) or any(t.isnan().any() for t in tensors(before)):
        raise ModelError(
            "the example gives NaN or no tensors, so folding cannot be checked; "
            "try another example, or inspect the model"
        )
    done = []
    with transaction(model) as changes:
        for norm, wire in wires.items():
            if wire.feeder is None:
                skipped.append(Skipped(norm.name, wire.reason))
                continue
            absorb(changes, wire.feeder, *scale_and_shift(norm))
            new = apply_edit(changes, model, norm, Edit("fold"))
            done.append(replace(edited(norm, new), into=names[wire.feeder][0]))
        after = outputs()
        agreement = compare([before], [after], batch.samples)
        width = min((t.element_size() for t in model.state_dict().values() if _is_float(t)), default=4)
        if not _same(before, after, _TOLERANCE[2 if torch.is_autocast_enabled(caller.device.type) else max(width, 2)]):
            raise ModelError(
                f"folding changed the outputs ({agreement}), so it was undone; narrow it down with layers="
            )
    return SurgeryReport("fold", tuple(done), tuple(skipped), agreement=agreement if done else None)


def scale_and_shift(norm: Norm, statistics: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """With its stored statistics, or these, the layer computes `scale * x + shift`."""
    mean, var = (t.detach().double().flatten() for t in statistics or norm.statistics)
    weight, bias = (own_tensor(norm.module, name) for name in ("weight", "bias"))
    scale = (var + (norm.eps or 0)).rsqrt() * (1 if weight is None else weight.detach().double().flatten())
    return scale, (0 if bias is None else bias.detach().double().flatten()) - mean * scale


def _objection(norm: Norm) -> str | None:
    if norm.module._forward_pre_hooks:
        return "it has a forward pre-hook, which would see other values afterwards"
    return without_statistics(norm)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _same(before: object, after: object, tolerance: float) -> bool:
    """Each output on its own, so that a large one cannot hide a change in a small one."""
    old, new = tensors(before), tensors(after)
    if [t.shape for t in old] != [t.shape for t in new]:
        return False
    pairs = list(zip(old, new, strict=True))
    floats = [pair for pair in pairs if _is_float(pair[0])] or [(a.double(), b.double()) for a, b in pairs]
    errors = [compare([a], [b], 0).relative_error for a, b in floats]
    return all(error is not None and error <= tolerance for error in errors)
