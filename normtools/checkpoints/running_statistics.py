"""`statistics`: copy a model's running statistics, as a value or for a small file."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from normtools.checkpoints.weights import State
from normtools.errors import ModelError, count
from normtools.formats.keys import COUNTER, join
from normtools.formats.manifest import Manifest
from normtools.layers.catalog import own_tensor, running_statistics
from normtools.layers.history import applied_batches, is_recalibrated, measured_values_by_layer
from normtools.layers.records import record
from normtools.layers.walk import Norm, norms, require_values

_SAMPLED_WEIGHTS = 64


@dataclass(frozen=True, eq=False, repr=False)
class RunningStatistics:
    """A copy of a model's running statistics, on the CPU.

    Attributes:
        tensors: The running means and variances, under their state dict keys.
        values: For each layer that was recalibrated, on how many values per channel.
        batches: For each layer that has a batch counter, its count.
    """

    tensors: Mapping[str, Tensor]
    values: Mapping[str, int] = field(default_factory=dict)
    batches: Mapping[str, int] = field(default_factory=dict)
    _recalibrated: bool = False
    _digest: str | None = None  # Of the weights that they belong to.
    _file: str | None = None
    _matrices: Mapping[str, Tensor] = field(default_factory=dict)  # The weights themselves, if the file has them.

    def __repr__(self) -> str:
        return f"<running statistics of {count(len(self.tensors) // 2, 'layer')}>"


def statistics(model: nn.Module) -> RunningStatistics:
    """Copy the model's running statistics, for `apply`.

    Example:
        >>> day = nt.statistics(model)
        >>> _ = nt.recalibrate(model, loader)
        >>> _ = nt.apply(model, day)
    """
    layers = layers_with_statistics(model)
    require_values(model)
    tensors = {
        join(norm.name, leaf): tensor.detach().to("cpu", copy=True)
        for norm in layers
        for leaf, tensor in zip(norm.entry.statistics, norm.statistics, strict=True)
    }
    fresh = all(is_recalibrated(norm.module) for norm in layers)
    return RunningStatistics(
        tensors, measured_values_by_layer(layers), _batches(layers), fresh, weights_digest(model, sampled=True)
    )


def statistics_file(model: nn.Module, state: State) -> tuple[Manifest, State]:
    """Return the manifest and tensors of a file that holds only the model's statistics."""
    layers = layers_with_statistics(model)
    manifest = Manifest(
        content="statistics",
        norms=tuple(map(record, layers)),
        weights_digest=weights_digest(model, sampled=False),
        values=measured_values_by_layer(layers),
        batches=_batches(layers),
    )
    return manifest, {key: state.get(key, tensor) for key, tensor in statistics(model).tensors.items()}


def layers_with_statistics(model: nn.Module) -> list[Norm]:
    layers = [norm for norm in norms(model) if running_statistics(norm.module)]
    if not layers:
        raise ModelError("the model has no running statistics; use a model with BatchNorm layers")
    return layers


def _batches(layers: Sequence[Norm]) -> dict[str, int]:
    counters = {norm.name: own_tensor(norm.module, COUNTER) for norm in layers}
    own = {name: max(int(t), 0) for name, t in counters.items() if t is not None and t.numel() == 1}
    return own | {norm.name: number for norm in layers if (number := applied_batches(norm.module)) is not None}


def weights_digest(model: nn.Module, sampled: bool) -> str:
    """Hash the weight matrices and kernels, which neither freezing nor a wrapper changes.

    `sampled` takes only a few weights from across each, so that a server can switch domains quickly.
    """
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if is_matrix(parameter):
            weights = parameter.detach().flatten()
            weights = weights[:: len(weights) // _SAMPLED_WEIGHTS + 1] if sampled else weights
            digest.update(weights.to("cpu", torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()


def is_matrix(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.is_floating_point()
