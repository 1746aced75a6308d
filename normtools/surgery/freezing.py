"""Edits that keep what a layer computes: freeze, unfreeze, sync and unsync."""

from torch import nn

from normtools.formats.manifest import Edit
from normtools.layers.config_edits import note_edits
from normtools.layers.walk import Norm, Patterns
from normtools.reports.surgery import LayerEdit, SurgeryReport
from normtools.running.transaction import transaction
from normtools.running.undo import interruptible
from normtools.surgery.eligibility import (
    Objection,
    replaceable,
    with_other_keys,
    without_statistics,
    without_synchronisation,
)
from normtools.surgery.replace import apply_edit

_STILL_LEARNING = (
    "Weights and biases keep their requires_grad; --parameters (parameters=True in Python) freezes them too. "
    "Opacus needs that, since it refuses trainable layers that hold buffers."
)


@interruptible
def freeze(model: nn.Module, *, layers: Patterns = None, parameters: bool = False) -> SurgeryReport:
    """Replace BatchNorm layers by ones that use their stored statistics even after `model.train()`.

    Eval outputs and state dict keys stay the same, and `unfreeze` restores the layers exactly.

    Args:
        layers: Glob patterns over dotted paths.
        parameters: Also stop the gradients of the layers' weights and biases.

    Example:
        >>> report = nt.freeze(model)
    """

    def objection(norm: Norm) -> str | None:
        return "already frozen" if norm.entry.kind == "frozen_batch" else without_statistics(norm)

    note = () if parameters else (_STILL_LEARNING,)
    return _edit(model, layers, Edit("freeze", parameters=parameters), objection, note)


@interruptible
def unfreeze(model: nn.Module, *, layers: Patterns = None) -> SurgeryReport:
    """Undo `freeze`. The frozen layers of torchvision, timm and transformers become trainable BatchNorm.

    Example:
        >>> _ = nt.freeze(model)
        >>> report = nt.unfreeze(model)
    """
    return _edit(
        model, layers, Edit("unfreeze"), lambda norm: None if norm.entry.kind == "frozen_batch" else "not frozen"
    )


@interruptible
def sync(model: nn.Module, *, layers: Patterns = None, process_group: object = None) -> SurgeryReport:
    """Replace BatchNorm layers by SyncBatchNorm, keeping fused activations. Call it before wrapping in DDP.

    Example:
        >>> report = nt.sync(model)
    """

    def objection(norm: Norm) -> str | None:
        if isinstance(norm.module, nn.SyncBatchNorm):
            return "already synchronised"
        return "frozen, so there is nothing to synchronise" if norm.entry.kind == "frozen_batch" else None

    return _edit(model, layers, Edit("sync"), objection, process_group=process_group)


@interruptible
def unsync(model: nn.Module, *, layers: Patterns = None) -> SurgeryReport:
    """Replace SyncBatchNorm layers by plain BatchNorm, keeping fused activations.

    A class of your own is replaced too, once it is registered as `batch`, unless it trains otherwise than BatchNorm.

    Example:
        >>> _ = nt.sync(model)
        >>> report = nt.unsync(model)
    """
    return _edit(model, layers, Edit("unsync"), without_synchronisation)


def _edit(
    model: nn.Module,
    layers: Patterns,
    edit: Edit,
    objection: Objection,
    notes: tuple[str, ...] = (),
    process_group: object = None,
) -> SurgeryReport:
    norms, skipped = replaceable(model, layers, edit.op, lambda norm: objection(norm) or with_other_keys(norm))
    done = []
    with transaction(model) as changes:
        for norm in norms:
            new = apply_edit(changes, norm, edit)
            if edit.op == "sync":
                vars(new)["process_group"] = process_group
            done.append(edited(norm, new))
        note_edits(model)
    return SurgeryReport(edit.op, tuple(done), tuple(skipped), notes=notes if done else (), outcome="same")


def edited(norm: Norm, new: nn.Module) -> LayerEdit:
    groups = getattr(new, "num_groups", None)
    return LayerEdit(norm.name, type(norm.module).__name__, type(new).__name__, norm.size, groups, norm.activation)
