"""The one replace primitive. Every edit, and every replay of an edit, goes through `apply_edit`."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normtools.errors import ModelError
from normtools.formats.classes import BATCH_KINDS, FUSED, PER_POSITION_KINDS, PER_SAMPLE_KINDS
from normtools.formats.keys import COUNTER, STATISTICS
from normtools.formats.manifest import Edit
from normtools.layers import history, modules
from normtools.layers.catalog import accelerate_hook, own_tensor
from normtools.layers.walk import Norm
from normtools.reports.inspection import Kind
from normtools.running.transaction import Transaction

_THAWED = "_normtools_thawed"
_HOOKS = [name for name in vars(nn.Module()) if "hook" in name and ("forward" in name or "backward" in name)]
_BATCH_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
_INSTANCE_NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}
# Some frozen layers have eps 0, with which a constant group gives NaN and torch refuses to train.
_INSTEAD_OF_ZERO = {"swap": 1e-5, "unfreeze": 1e-12}
_UNDOES = {"unfreeze": "freeze", "unsync": "sync"}


def apply_edit(changes: Transaction, norm: Norm, edit: Edit) -> nn.Module:
    """Put the edited layer wherever the model holds the old one, and return it."""
    old, steps = norm.module, history.edits_of(norm.module)
    undoing = bool(steps) and steps[-1].op == _UNDOES.get(edit.op) and _THAWED in vars(old)
    new: nn.Module
    if undoing:  # Bring back the very object, so that its class and any other attributes return.
        new, trainable = vars(old)[_THAWED]
        for name in trainable:
            changes.set_requires_grad(getattr(old, name), True)
    else:
        new = build_replacement(norm, edit)
    _inherit(norm, new, edit)
    if edit.op in _UNDOES.values():
        trainable = [name for name, p in old.named_parameters(recurse=False) if p.requires_grad and edit.parameters]
        vars(new)[_THAWED] = old, trainable
        for name in trainable:
            changes.set_requires_grad(getattr(new, name), False)
    history.set_edits(new, steps[:-1] if undoing else (*steps, replace(edit, layer="")))
    if edit.to == "batch":  # Its statistics are new, and perhaps its weight and bias.
        held = (*old.parameters(), *old.buffers(), *changes.model.parameters())
        if (like := next((tensor for tensor in held if tensor.is_floating_point()), None)) is not None:
            new.to(like.device, like.dtype)
    leave_fast_path(changes.model, norm)
    if hook := accelerate_hook(old):  # It brings inputs to the layer's device.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)
    changes.replace(old, new)
    return new


def leave_fast_path(model: nn.Module, norm: Norm) -> None:
    """Make torch's transformer encoders call this norm. Their fused kernel computes a LayerNorm in its place."""
    for module in model.modules() if norm.entry.kind == "layer" else ():
        if isinstance(module, nn.TransformerEncoderLayer) and norm.module in module.children():
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder) and norm.module in module.modules():
            module.use_nested_tensor = False


def output_channels(layer: Any) -> int:
    """Return the channels by the weight's shape, since pruning tools may leave `out_channels` as it was."""
    return int(layer.weight.shape[1] * layer.groups) if getattr(layer, "transposed", False) else len(layer.weight)


def add_bias(layer: Any) -> None:
    """Give a convolution or linear layer a bias of zero. Call inside a transaction or a sandbox."""
    layer.bias = nn.Parameter(layer.weight.new_zeros(output_channels(layer)), layer.weight.requires_grad)
    history.add_edit(layer, Edit("add_bias"))


class _Wanted(NamedTuple):
    """What a builder needs to know. `rank` is None where only our own classes, which take any rank, will do."""

    size: int
    eps: float
    rank: int | None
    groups: int | None
    fused: dict[str, nn.Module]
    last_axis: bool
    bias: bool


def _batch_norm(w: _Wanted) -> nn.Module:
    if w.last_axis and w.rank != 2:
        return modules.LastAxisBatchNorm(w.size, w.eps)
    return _BATCH_NORMS.get(w.rank or 0, modules.AnyRankBatchNorm)(w.size, w.eps)


def _rms_norm(w: _Wanted) -> nn.Module:
    if not w.last_axis:
        return modules.ChannelRMSNorm(w.size, w.eps)
    return (modules.BiasedRMSNorm if w.bias or w.fused else nn.RMSNorm)(w.size, w.eps)


def _group_norm(w: _Wanted) -> nn.Module | None:
    if not (w.groups and w.groups > 0 and w.size % w.groups == 0):
        return None
    return (modules.GroupNormAct if w.fused else nn.GroupNorm)(w.groups, w.size, w.eps)


def _instance_norm(w: _Wanted) -> nn.Module:
    if w.rank in _INSTANCE_NORMS:
        return _INSTANCE_NORMS[w.rank](w.size, w.eps, affine=True)
    return modules.InstanceNormAct(w.size, w.size, w.eps)


_FROM_BATCH_NORM: dict[str, Callable[[_Wanted], nn.Module | None]] = {
    "fold": lambda w: nn.Sequential(OrderedDict(w.fused)) if w.fused else nn.Identity(),
    "freeze": lambda w: modules.FrozenBatchNorm(w.size, w.eps),
    "unfreeze": _batch_norm,
    "sync": lambda w: (modules.SyncBatchNormAct if w.fused else nn.SyncBatchNorm)(w.size, w.eps),
    "unsync": _batch_norm,
    "group": _group_norm,
    "instance": _instance_norm,
    "layer": lambda w: (nn.LayerNorm if w.rank == 2 else modules.ChannelLayerNorm)(w.size, w.eps),
    "rms": _rms_norm,
}
# Every edit that exists, by the kind of the old layer and by a swap's target or another edit's name.
_BUILDERS = {
    **{(kind, target): build for kind in BATCH_KINDS for target, build in _FROM_BATCH_NORM.items()},
    **{(kind, "batch"): _batch_norm for kind in (*PER_SAMPLE_KINDS, *PER_POSITION_KINDS)},
    ("layer", "rms"): _rms_norm,
}


def can_edit(kind: Kind, edit: Edit) -> bool:
    """Return True if the edit replaces norms of this kind."""
    return (kind, _target(edit)) in _BUILDERS


def _target(edit: Edit) -> str:
    return (edit.to or "") if edit.op == "swap" else edit.op


def build_replacement(norm: Norm, edit: Edit) -> nn.Module:
    """Return the new layer before it inherits anything: one of torch's own classes wherever one fits."""
    if norm.eps is None:
        raise ModelError(f"the eps of {norm.name} is unknown; name it with nt.register(cls, eps=...)")
    eps, fused = norm.eps or _INSTEAD_OF_ZERO.get(edit.op, norm.eps), norm.fused_children
    rank = edit.rank if edit.op == "swap" else norm.entry.rank
    build = _BUILDERS.get((norm.entry.kind, _target(edit)))
    bias = inherited_affine(norm, edit)[1] is not None
    wanted = _Wanted(norm.size, eps, None if fused else rank, edit.groups, fused, norm.channel_axis == -1, bias)
    new = build(wanted) if build else None
    if new is None:
        raise ModelError(
            f"{norm.name} has {norm.size} channels and cannot take the edit {edit}; check that this is the right model"
        )
    return new


def _inherit(norm: Norm, new: Any, edit: Edit) -> None:
    old = norm.module
    new.training = old.training
    if hasattr(old, "num_features"):  # Parents read it, whatever the layer has become.
        new.num_features = norm.size
    for name in _HOOKS:  # The same dicts, so that the user's handles still remove their hooks.
        vars(new)[name] = vars(old)[name]
    for name, child in new._modules.items():
        child.training = old.training if name not in old._modules else getattr(old, name).training
    if edit.op == "fold":
        return
    new.eps = norm.eps or new.eps
    for name in FUSED:
        if name in new._modules and name in old._modules and norm.entry.fused:
            new._modules[name] = old._modules[name]
    _inherit_affine(norm, new, edit)
    if edit.op != "swap":
        _inherit_statistics(old, new, edit)
    elif edit.to == "batch":
        history.mark_recalibrated(new)


def inherited_affine(norm: Norm, edit: Edit) -> tuple[Tensor | None, Tensor | None]:
    """Return the weight and bias that the new layer starts with."""
    weight, bias = (own_tensor(norm.module, name) for name in ("weight", "bias"))
    if edit.to == "batch" and norm.entry.kind in PER_POSITION_KINDS:
        # It needs both, since the channels of such a norm's output have means and deviations of their own.
        weight = nn.Parameter(torch.ones(norm.size)) if weight is None else weight
        bias = nn.Parameter(torch.zeros_like(weight), weight.requires_grad) if bias is None else bias
    return weight, None if edit.drop_bias else bias


def _inherit_affine(norm: Norm, new: Any, edit: Edit) -> None:
    """Give the new layer the old weight and bias. Buffers become parameters, which learn after `unfreeze`."""
    for name, tensor in zip(("weight", "bias"), inherited_affine(norm, edit), strict=True):
        if tensor is not None and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=edit.op == "unfreeze")
        new._buffers.pop(name, None)
        new._parameters[name] = tensor
    for flag in {"affine", "elementwise_affine"} & vars(new).keys():
        setattr(new, flag, new.weight is not None)


def _inherit_statistics(old: nn.Module, new: Any, edit: Edit) -> None:
    for name in STATISTICS:
        new._buffers[name] = own_tensor(old, name)
    counter = own_tensor(old, COUNTER)
    if counter is None and new.running_mean is not None and edit.op != "freeze":
        counter = torch.zeros((), dtype=torch.long, device=new.running_mean.device)
    new._buffers[COUNTER] = counter
    for name in ("momentum", "track_running_stats"):
        if hasattr(old, name):
            setattr(new, name, getattr(old, name))
    if history.is_recalibrated(old):
        history.mark_recalibrated(new)
