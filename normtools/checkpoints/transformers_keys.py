"""Translate between a transformers model's keys in memory and those that `save_pretrained` writes to files."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from normtools.layers.versions import require_supported_transformers
from normtools.layers.walk import is_transformers, unwrap

Value = TypeVar("Value")


def with_file_keys(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a model's tensors as `save_pretrained` would write them."""
    if not is_transformers(model):
        return state
    require_supported_transformers()
    # Only save_pretrained is public, and it neither says what it renames nor keeps tied tensors.
    from transformers.core_model_loading import revert_weight_conversion

    published: dict[str, Tensor] = revert_weight_conversion(unwrap(model), dict(state))
    return published


def _model_keys(model: nn.Module) -> dict[str, str]:
    """Map each file key to the model's key. Tensors that loading also splits or joins are left out."""
    if not is_transformers(model):
        return {}
    state = {key: torch.empty_like(tensor, device="meta") for key, tensor in unwrap(model).state_dict().items()}
    keys = {id(tensor): key for key, tensor in state.items()}
    return {name: keys[id(tensor)] for name, tensor in with_file_keys(model, state).items() if id(tensor) in keys}


def with_model_keys(model: nn.Module, state: Mapping[str, Value]) -> dict[str, Value]:
    """Return a file's tensors under the model's keys, if it uses those of `save_pretrained`."""
    keys = _model_keys(model)
    if len(keys.keys() & state.keys()) <= len(state.keys() & keys.values()):
        return dict(state)
    return {keys.get(key, key): value for key, value in state.items()}


def file_paths(model: nn.Module) -> dict[str, str]:
    """Map the path of each layer that `save_pretrained` renames to its path in the file."""
    pairs = ((own.rpartition(".")[0], name.rpartition(".")[0]) for name, own in _model_keys(model).items())
    return {own: name for own, name in pairs if own != name}
