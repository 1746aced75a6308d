"""Narrow a newly built network to the widths of a file whose channels were pruned."""

from typing import Any

import torch
from torch import Tensor, nn

from normtools.checkpoints.backbones import own_tensors
from normtools.checkpoints.weights import State
from normtools.data.model_info import declared_example
from normtools.errors import CheckpointError, brief
from normtools.formats.keys import join
from normtools.layers.walk import derives_from, walk

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HEAD_COUNTS = {"num_heads", "n_heads", "heads"}


def narrow(model: nn.Module, state: State) -> list[str]:
    """Shrink each convolution, linear layer and BatchNorm that has fewer channels in the file. Return their paths.

    Any other difference stays, for loading to refuse. So does one inside attention, since shapes do not show whether
    heads were removed or made smaller.
    """
    stored, narrowed = own_tensors(model, state), []
    attention = tuple(f"{path}." for path, module in walk(model) if path and vars(module).keys() & _HEAD_COUNTS)
    for path, layer in walk(model):
        is_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm) or derives_from(layer, "FrozenBatchNorm2d")
        if not (is_norm or isinstance(layer, (nn.Linear, *_CONVOLUTIONS))) or path.startswith(attention):
            continue
        leaf = "running_var" if layer.weight is None else "weight"
        saved = stored.get(join(path, leaf))
        if saved is not None and _is_narrower(saved.shape, getattr(layer, leaf).shape):
            _resize(layer, saved.shape)
            narrowed.append(path)
    return narrowed


def _is_narrower(saved: torch.Size, own: torch.Size) -> bool:
    same_kernel = len(saved) == len(own) and saved[2:] == own[2:]
    return same_kernel and saved != own and all(0 < new <= old for new, old in zip(saved, own, strict=True))


def _resize(layer: Any, shape: torch.Size) -> None:
    if isinstance(layer, _CONVOLUTIONS):
        if layer.groups == layer.in_channels > 1:  # A depthwise layer loses whole groups, and any other keeps them.
            layer.groups = max(1, shape[0] * layer.groups // layer.out_channels)
        layer.out_channels, layer.in_channels = shape[0], shape[1] * layer.groups
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = shape
    elif hasattr(layer, "num_features"):
        layer.num_features = shape[0]
    for name in ("weight", "bias", "running_mean", "running_var"):
        if isinstance(tensor := getattr(layer, name, None), Tensor):
            part = tensor.detach()[tuple(map(slice, shape[: tensor.ndim]))].clone()
            setattr(layer, name, nn.Parameter(part, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else part)


def require_widths_agree(model: nn.Module, name: str, source: object) -> None:
    """Raise CheckpointError unless the narrowed model runs.

    A weight's shape does not show its groups, so a ResNeXt looks like a pruned ResNet until one layer feeds the next.
    """
    remedy = "check --arch, or build the network with --factory or model="
    example = declared_example(model, samples=1)
    if example is None:
        raise CheckpointError(f"{source} has fewer channels than {name}, which has no input size to try; {remedy}")
    try:
        with torch.no_grad():
            model(example.to(next(model.parameters())))
    except Exception as error:  # Networks check their channels in many ways.
        raise CheckpointError(
            f"{source} does not fit the model: it has fewer channels than {name}, and that does not run with them "
            f"({brief(error)}); {remedy}"
        ) from None
