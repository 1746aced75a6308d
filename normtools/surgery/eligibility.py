"""Which layers can be replaced without losing anything that they do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from normtools.errors import ModelError
from normtools.formats.classes import BATCH_KINDS, FUSED, PER_POSITION_KINDS, groups_of, trailing_dims
from normtools.formats.keys import COUNTER, STATISTICS
from normtools.layers.catalog import own_tensor, running_statistics
from normtools.layers.walk import (
    Norm,
    Patterns,
    batch_norms,
    fused_for_qat,
    require_eager,
    unwrap,
    without_fixed_statistics,
)
from normtools.reports.base import Skipped
from normtools.reports.inspection import Kind
from normtools.running.devices import CPU
from normtools.running.sandbox import sandbox, substitute

Objection = Callable[[Norm], str | None]
_WELL_KNOWN = ("torch.", "torchvision.", "timm.", "normtools.")
_TRIAL_SAMPLES = 512  # More than a ghost BatchNorm puts in one chunk.


def replaceable(
    model: nn.Module, layers: Patterns, verb: str, objection: Objection, kinds: Sequence[Kind] = ()
) -> tuple[list[Norm], list[Skipped]]:
    """Return the selected layers that can be replaced, and the others with their reasons.

    They are the BatchNorm layers, or else the norms of these `kinds` that have no running statistics.
    """
    require_eager(model)
    found, skipped = (without_fixed_statistics(model, layers, kinds), []) if kinds else batch_norms(model, layers, verb)
    if any(norm.module is unwrap(model) for norm in found):
        raise ModelError(
            "the model is itself a norm, which cannot be replaced in place; wrap it in torch.nn.Sequential"
        )
    usable, fused = [], fused_for_qat(model)
    for norm in found:
        if norm.module in fused:
            skipped.append(Skipped(norm.name, "it is fused for quantisation-aware training; run this first"))
        elif verb != "fold" and norm.entry.kind in BATCH_KINDS and norm.channel_axis == -1:
            skipped.append(
                Skipped(norm.name, "its channels are on the last axis, which only fold and recalibrate allow")
            )
        elif reason := objection(norm) or _not_understood(norm):
            skipped.append(Skipped(norm.name, reason))
        else:
            usable.append(norm)
    return usable, skipped


def without_statistics(norm: Norm) -> str | None:
    return None if running_statistics(norm.module) else "it has no running statistics (track_running_stats=False)"


def with_other_keys(norm: Norm) -> str | None:
    """Return why an edit that promises to keep state dict keys must skip the layer, or None."""
    if norm.entry.statistics == STATISTICS:
        return None
    return f"a replacement would rename its {' and '.join(norm.entry.statistics)}, so checkpoints would no longer fit"


def without_synchronisation(norm: Norm) -> str | None:
    """Return why `unsync` must skip the layer, or None for a SyncBatchNorm or what may be a hand-written one."""
    if isinstance(norm.module, nn.SyncBatchNorm):
        return None
    if norm.entry.kind != "batch" or norm.is_plain_batch_norm:
        return "not synchronised"
    # In a process group, a trial could wait forever for the other ranks.
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if norm.entry.trusted and not in_group and _trains_otherwise(norm):
        return "in train mode it is no plain BatchNorm, and a replacement would lose the difference"
    return None


def _trains_otherwise(norm: Norm) -> bool:
    """Return True if the layer runs in train mode, and gives other outputs than BatchNorm does."""
    weight, bias = (own_tensor(norm.module, name) for name in ("weight", "bias"))
    weight, bias = (None if t is None else t.detach().flatten().to(CPU, torch.float32) for t in (weight, bias))
    with sandbox(norm.module, CPU), CPU:
        substitute(norm.module, lambda t: t.float() if t.is_floating_point() else t)
        norm.module.training = True
        for rank in [norm.entry.rank] if norm.entry.rank else [4, 2, 3, 5]:
            x = 2 * torch.randn(_TRIAL_SAMPLES, norm.size, *[1] * (rank - 2)) + 1
            try:
                actual = norm.module.forward(x.clone())
            except Exception:  # It takes another rank, or needs a process group.
                continue
            expected = F.batch_norm(x, None, None, weight, bias, training=True, eps=norm.eps or 1e-30)
            return not _gives(norm, actual, expected, tolerance=2e-3)
    return False


def _gives(norm: Norm, actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return True if the layer's output is the expected one, once that has passed its fused children."""
    for child in norm.fused_children.values():
        expected = child(expected)
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)


def _not_understood(norm: Norm) -> str | None:
    module, name = norm.module, type(norm.module).__name__
    if not norm.entry.trusted:
        return f"the forward of {name} is not understood; if it is a plain norm, say so with nt.register"
    if trailing_dims(module) > 1:
        return "it normalises several axes together"
    if norm.eps is None:
        return f"the eps of {name} is unknown; name it with nt.register"
    allowed = {"weight", "bias", *norm.entry.statistics, COUNTER, *(FUSED if norm.entry.fused else ())}
    if extra := sorted({*module._parameters, *module._buffers, *module._modules} - allowed):
        return f"it also holds {', '.join(extra)}, which would be lost; make pruning or parametrisations permanent"
    if not type(module).__module__.startswith(_WELL_KNOWN) and not _acts_as_catalogued(norm):
        return f"{name} does not compute what its catalog entry says; check its forward and nt.register"
    return None


def as_catalogued(norm: Norm, x: Tensor) -> Tensor:
    """Return what a norm computes in eval mode, before any fused activation. The channels are on axis 1."""
    held = [own_tensor(norm.module, name) for name in (*STATISTICS, "weight", "bias")]
    mean, var, weight, bias = (None if t is None else t.flatten() for t in held)
    if norm.entry.kind in ("instance", "group"):
        return F.group_norm(x, groups_of(norm.module, norm.entry) or x.shape[1], weight, bias, norm.eps or 0.0)
    if norm.entry.kind in PER_POSITION_KINDS:
        rows = x.movedim(1, -1)
        rows = rows - rows.mean(-1, keepdim=True) if norm.entry.centered else rows
        rows = F.rms_norm(rows, [x.shape[1]], None if weight is None else weight.to(x), norm.eps)
        return (rows if bias is None else rows + bias).movedim(-1, 1)
    return F.batch_norm(x, mean, var, weight, bias, training=mean is None, eps=norm.eps or 1e-30)


def _acts_as_catalogued(norm: Norm) -> bool:
    """Return True if the layer computes what its catalog entry says, on random values."""
    generator, axis = torch.Generator().manual_seed(0), norm.channel_axis or 1
    with sandbox(norm.module, CPU), CPU:
        # Small variances, so that a wrong eps shows.
        substitute(
            norm.module,
            lambda t: torch.rand(t.shape, generator=generator, device=CPU) / 100 if t.is_floating_point() else t,
        )
        for rank in [norm.entry.rank] if norm.entry.rank else [4, 2, 3, 5]:
            x = torch.randn(4, norm.size, *[2] * (rank - 2), generator=generator, device=CPU)
            try:
                actual = norm.module.forward(x.movedim(1, axis).clone()).movedim(axis, 1)
            except Exception:  # Its way of saying that it takes another rank.
                continue
            if _gives(norm, actual, as_catalogued(norm, x), tolerance=1e-4):
                return True
    return False
