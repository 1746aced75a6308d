"""Merge BatchNorm layers into the layers that feed them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.batches import Forward, ModelRunner
from normtools.engine.outputs import Comparison
from normtools.errors import ModelError
from normtools.formats.manifest import Edit
from normtools.layers.catalog import own_tensor
from normtools.layers.devices import float64, float_bytes, resolve_device, uses_tf32
from normtools.layers.state import sandbox, transaction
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
_TF32_TOLERANCE = 1e-2  # Switching TF32 off for the check would change it for other threads too.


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
    runner = ModelRunner(model, resolve_device(None, model), forward, False)
    batch = runner.adapt(0, example)

    def outputs() -> Any:
        with sandbox(model):
            return map_tensors(torch.clone, runner(batch))

    before, wires, names = outputs(), wiring(model, norms, lambda: runner(batch)), paths(model)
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
        agreement = Comparison().add(before, after, batch.samples).result()
        if not _same(before, after, _tolerance(model, runner.device)):
            raise ModelError(
                f"folding changed the outputs ({agreement}), so it was undone; narrow it down with layers="
            )
    return SurgeryReport("fold", tuple(done), tuple(skipped), agreement=agreement if done else None)


def scale_and_shift(norm: Norm, statistics: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """With its stored statistics, or these, the layer computes `scale * x + shift`."""
    mean, var = (float64(t).flatten() for t in statistics or norm.statistics)
    weight, bias = (own_tensor(norm.module, name) for name in ("weight", "bias"))
    scale = (var + (norm.eps or 0)).rsqrt() * (1 if weight is None else float64(weight).flatten())
    return scale, (0 if bias is None else float64(bias).flatten()) - mean * scale


def _objection(norm: Norm) -> str | None:
    if norm.module._forward_pre_hooks:
        return "it has a forward pre-hook, which would see other values afterwards"
    return without_statistics(norm)


def _tolerance(model: nn.Module, device: torch.device) -> float:
    size = float_bytes(model, device)
    return _TF32_TOLERANCE if size == 4 and uses_tf32(device) else _TOLERANCE[size]


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _same(before: object, after: object, tolerance: float) -> bool:
    """Each output on its own, so that a large one cannot hide a change in a small one."""
    old, new = tensors(before), tensors(after)
    if [t.shape for t in old] != [t.shape for t in new]:
        return False
    pairs = list(zip(old, new, strict=True))
    floats = [pair for pair in pairs if _is_float(pair[0])] or [(float64(a), float64(b)) for a, b in pairs]
    errors = [Comparison().add(a, b, 1).result().relative_error for a, b in floats]
    return all(error is not None and error <= tolerance for error in errors)
