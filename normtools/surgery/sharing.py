"""Spare other models that hold some of the same layers, as a feature extractor and its network do."""

import gc
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from normtools.errors import count, some
from normtools.layers.catalog import lookup
from normtools.layers.walk import live_modules
from normtools.running.transaction import Transaction


class Unshared(NamedTuple):
    """The copies that the model now holds, by their originals."""

    copies: dict[nn.Module, nn.Module]
    notes: list[str]

    def own(self, module: nn.Module) -> nn.Module:
        return self.copies.get(module, module)


def unshare(changes: Transaction, model: nn.Module, units: Sequence[Collection[nn.Module]]) -> Unshared:
    """Give the model its own copies of the layers that another model would see half edited.

    A unit is a norm with the layers whose tensors change along with it. A block that holds a whole unit stays
    shared, and is edited for both models. Copying always would need no search for other models, but an optimiser
    that exists already would then stop training these layers, without a sign.
    """
    unit_of = {member: set(unit) for unit in units for member in unit}
    held = _held_outside(model, unit_of) if units else {}
    if held:  # Some holders may be garbage.
        held.clear()
        gc.collect()
        held = _held_outside(model, unit_of)
    copies: dict[nn.Module, nn.Module] = {}
    whole, size = [], len(list(model.modules()))
    for module, holder in held.items():
        inside = set(module.modules())
        members = inside & unit_of.keys()
        if module in unit_of or any(not unit_of[member] <= inside for member in members):
            _copy(module, unit_of, copies)
        elif members and len(inside) < size:
            whole.append(holder)
    changes.replace_shared(copies)
    notes = []
    if copied := copies.keys() & unit_of.keys():
        notes.append(
            f"Another model holds {count(len(copied), 'layer')} too, and keeps them as they were. This one got "
            "copies, with new parameters, so build its optimiser afterwards."
        )
    if whole:
        notes.append(f"The edit also reaches the blocks that this model shares with {some(sorted(set(whole)))}.")
    return Unshared(copies, notes)


def _held_outside(model: nn.Module, members: Collection[nn.Module]) -> dict[nn.Module, str]:
    """Return the model's modules that an outside module holds or shares parameters with, and that holder's class."""
    own = set(model.modules())
    owners = {id(p): member for member in members for p in member.parameters(recurse=False)}
    others = [each for each in live_modules(nn.Module) if each not in own]
    children = {other: list(vars(other).get("_modules", {}).values()) for other in others}
    # A norm that an earlier edit replaced still holds its parameters, but is no part of any model.
    parts = {child for found in children.values() for child in found}
    held = {}
    for other in others:
        tied = [owners[id(p)] for p in vars(other).get("_parameters", {}).values() if id(p) in owners]
        if tied and other not in parts and not isinstance(other, torch.jit.ScriptModule) and lookup(other):
            tied = []
        held.update(dict.fromkeys([*(child for child in children[other] if child in own), *tied], type(other).__name__))
    return held


def _copy(module: Any, members: Collection[nn.Module], copies: dict[nn.Module, nn.Module]) -> Any:
    """Return the module with copies of the members, and of the containers that lead to them."""
    if module is None or module in copies or not any(inner in members for inner in module.modules()):
        return copies.get(module, module)
    twin: Any = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=dict(module._parameters), _buffers=dict(module._buffers))
    copies[module] = twin
    twin._modules = {name: _copy(child, members, copies) for name, child in module._modules.items()}
    if module in members:
        for name, parameter in module.named_parameters(recurse=False):
            twin._parameters[name] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
        twin._buffers.update({name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)})
    return twin
