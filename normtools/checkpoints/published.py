"""transformers renames keys when it loads a file, and renames them back when it saves one."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from normtools.layers.walk import is_transformers, unwrap

Value = TypeVar("Value")


def as_published(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model's tensors as `save_pretrained` would write them."""
    if not is_transformers(model):
        return state
    # Only save_pretrained is public, and it neither says what it renames nor keeps tied tensors.
    from transformers.core_model_loading import revert_weight_conversion

    published: dict[str, Tensor] = revert_weight_conversion(unwrap(model), dict(state))
    return published


def own_keys(model: nn.Module) -> dict[str, str]:
    """The model's key for each published one. Tensors that loading also splits or joins have none."""
    if not is_transformers(model):
        return {}
    state = {key: torch.empty_like(tensor, device="meta") for key, tensor in unwrap(model).state_dict().items()}
    keys = {id(tensor): key for key, tensor in state.items()}
    return {name: keys[id(tensor)] for name, tensor in as_published(model, state).items() if id(tensor) in keys}


def under_own_keys(model: nn.Module, state: Mapping[str, Value]) -> dict[str, Value]:
    """A file's tensors, renamed if it has the published keys."""
    keys = own_keys(model)
    if len(keys.keys() & state.keys()) <= len(state.keys() & keys.values()):
        return dict(state)
    return {keys.get(key, key): value for key, value in state.items()}


def published_paths(model: nn.Module) -> dict[str, str]:
    """For each layer that is published under another path, that path."""
    pairs = ((own.rpartition(".")[0], name.rpartition(".")[0]) for name, own in own_keys(model).items())
    return {own: name for own, name in pairs if own != name}
