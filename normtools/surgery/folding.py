"""Merge BatchNorm layers, and the weights of layer and RMS norms, into the layers next to them."""

import glob
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.runner import Forward, ModelRunner
from normtools.errors import ModelError, some
from normtools.formats.manifest import Edit
from normtools.layers.config_edits import note_edits
from normtools.layers.walk import Norm, Patterns, paths, select, with_batch_statistics
from normtools.reports.base import Skipped
from normtools.reports.surgery import LayerEdit, SurgeryReport
from normtools.running.devices import float64, resolve_device
from normtools.running.transaction import Transaction, transaction
from normtools.running.undo import interruptible
from normtools.scoring.comparison import Comparison
from normtools.surgery.absorbing import absorb_after, absorb_before, scale_and_shift
from normtools.surgery.affine import Affine, find_affines
from normtools.surgery.checking import CheckFailed, EditCheck, comparable
from normtools.surgery.eligibility import replaceable, without_statistics
from normtools.surgery.freezing import edited
from normtools.surgery.linear_layers import input_parameters
from normtools.surgery.replace import apply_edit, output_channels
from normtools.surgery.sharing import unshare
from normtools.surgery.wiring import Wiring, wiring

_FAILED = "folding it, or another of its kind, into the next layer or into several did not keep the outputs"
_OFF_CENTRE = "its mean is so large beside its deviation that the layer after it would lose precision in 16 bits"
_NO_AFFINE = "it does not end by applying a weight and bias of its own to each channel"
_MOST_DEVIATIONS = 25
_MOST_IN_BFLOAT16 = 3


@interruptible
def fold(
    model: nn.Module, example: Any, *, affine: bool = False, layers: Patterns = None, forward: Forward | None = None
) -> SurgeryReport:
    """Merge each BatchNorm into the convolutions or linear layers before it, or else after it, for inference.

    Layers are folded only if, in passes over `example`, none is used without the other. Fused activations
    stay. If the outputs then differ, in eval or train mode, everything is rolled back.

    Args:
        example: One batch, in any form that `recalibrate` takes.
        affine: Also move the weight and bias of each layer or RMS norm into the linear layers after it. The norm
            stays, and then only normalises.

    Example:
        >>> report = nt.fold(model, torch.randn(2, 3, 32, 32))
    """
    affines = find_affines(model) if affine else {}
    norms, skipped = _select(model, layers, affines)
    runner = ModelRunner(model, resolve_device(None, model), forward, False)
    batch = runner.adapt(0, example)
    check = EditCheck(model, lambda: runner(batch), None)
    if not comparable(check.expected):
        raise ModelError(
            "the example gives NaN or no tensors, so folding cannot be checked; "
            "try another example, or inspect the model"
        )

    def attempt(wires: dict[Norm, Wiring]) -> SurgeryReport:
        foldable = {norm: wire for norm, wire in wires.items() if wire.producers or wire.consumers}
        with transaction(model) as changes:
            done, notes = _fold_all(changes, foldable, affines)
            outputs = check.verify("folding", foldable.keys() - affines.keys())
            agreement = Comparison().add(check.expected, outputs, batch.samples).result()
            note_edits(model)
        left = (*skipped, *(Skipped(norm.name, wire.reason) for norm, wire in wires.items() if norm not in foldable))
        notes += check.notes if done else []
        return SurgeryReport(
            "fold", done, left, agreement=agreement if done else None, notes=tuple(notes), outcome="same"
        )

    found = wiring(model, norms, lambda: runner(batch), lambda: runner(batch.map(_one_larger)))
    found |= {
        n: Wiring([], reason=_OFF_CENTRE)
        for n, w in found.items()
        if w.consumers and not w.producers and n not in affines and _off_centre(n)
    }
    # The other folds change what the code between the layers sees. If that fails, it must not cost the simple ones.
    simple = {
        norm: wire if len(wire.producers) == 1 or not (wire.producers or wire.consumers) else Wiring([], reason=_FAILED)
        for norm, wire in found.items()
    }
    try:
        return attempt(found)
    except CheckFailed:
        if simple == found:
            raise
    return attempt(simple)


def _select(
    model: nn.Module, layers: Patterns, affines: Mapping[Norm, Affine | None]
) -> tuple[list[Norm], list[Skipped]]:
    """Return the selected norms that may be folded, and the others with their reasons."""
    if not affines:
        return replaceable(model, layers, "fold", _objection)
    chosen = select([*with_batch_statistics(model), *affines], layers)
    batch_norms = [glob.escape(norm.name) for norm in chosen if norm not in affines]
    usable, skipped = replaceable(model, batch_norms, "fold", _objection) if batch_norms else ([], [])
    skipped += [Skipped(norm.name, _NO_AFFINE) for norm in chosen if norm in affines and not affines[norm]]
    return [*usable, *filter(affines.get, chosen)], skipped


def _fold_all(
    changes: Transaction, wires: dict[Norm, Wiring], affines: Mapping[Norm, Affine | None]
) -> tuple[tuple[LayerEdit, ...], list[str]]:
    names, done = paths(changes.model), []
    units = [(norm.module, *(wire.producers or wire.consumers)) for norm, wire in wires.items()]
    shared = unshare(changes, changes.model, units)
    after_affines = (layer for norm, wire in wires.items() if norm in affines for layer in wire.consumers)
    unbiased = [layer for layer in after_affines if input_parameters(layer)[1] is None]
    for norm, wire in wires.items():
        own, affine = replace(norm, module=shared.own(norm.module)), affines.get(norm)
        scale, shift = affine.scale_and_shift(own.module) if affine else scale_and_shift(norm)
        widths = [output_channels(layer) for layer in wire.producers]
        for index, layer in enumerate(wire.producers):
            absorb_after(changes, shared.own(layer), scale.split(widths)[index], shift.split(widths)[index])
        for layer in () if wire.producers else wire.consumers:
            absorb_before(changes, shared.own(layer), scale, shift)
        new = affine.reset(changes, own.module) if affine else apply_edit(changes, own, Edit("fold"))
        into = ", ".join(names[layer][0] for layer in wire.producers or wire.consumers)
        done.append(replace(edited(norm, new), into=into))
    gained = [names[layer][0] for layer in unbiased if input_parameters(shared.own(layer))[1] is not None]
    notes = [f"{some(gained)} gained a bias, so open the saved model with normtools, or use its recipe."]
    return tuple(done), shared.notes + (notes if gained else [])


def _one_larger(tensor: Tensor) -> Tensor:
    """Return the tensor with one more position along each spatial axis."""
    for axis in range(2, tensor.ndim):
        tensor = torch.cat([tensor, tensor.narrow(axis, 0, min(1, tensor.shape[axis]))], axis)
    return tensor


def _off_centre(norm: Norm) -> bool:
    """Return True if a mean is so many deviations from 0 that folding into the next layer would lose precision.

    The mean would be subtracted after the product, and so after rounding. An example may not show that.
    """
    mean, var = norm.statistics
    limit = _MOST_IN_BFLOAT16 if mean.dtype == torch.bfloat16 else _MOST_DEVIATIONS
    return bool((float64(mean).square() > limit**2 * (float64(var) + (norm.eps or 0))).any())


def _objection(norm: Norm) -> str | None:
    if norm.module._forward_pre_hooks:
        return "it has a forward pre-hook, which would see other values afterwards"
    return without_statistics(norm)
