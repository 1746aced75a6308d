"""Describe modules in the torch-free terms of manifests and file inspection."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from normtools.formats import classes
from normtools.formats.keys import COUNTER, STATISTICS
from normtools.formats.storage import StoredTensor
from normtools.layers import catalog
from normtools.layers.history import is_recalibrated
from normtools.layers.walk import Norm
from normtools.reports.inspection import NormRecord


def record(norm: Norm, rank: int | None = None) -> NormRecord:
    return replace(
        classes.settings_of(norm.name, norm.module, norm.entry, norm.channels or None, rank),
        class_name=type(norm.module).__name__,
        aliases=norm.names[1:],
        activation=norm.activation,
        recalibrated=is_recalibrated(norm.module) if norm.entry.kind in classes.BATCH_KINDS else None,
    )


def stored(tensor: Tensor) -> StoredTensor:
    return StoredTensor(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), partial(_values, tensor))


def _values(tensor: Tensor) -> list[float] | None:
    if tensor.is_meta or tensor.is_quantized or tensor.is_complex() or tensor.layout != torch.strided:
        return None
    return tensor.detach().flatten().tolist()


def own_tensors(module: nn.Module) -> dict[str, StoredTensor]:
    found = {name: catalog.own_tensor(module, name) for name in (*STATISTICS, COUNTER)}
    found["weight"] = catalog.own_tensor(module, "weight", "gamma", "scale", "g")
    found["bias"] = catalog.own_tensor(module, "bias", "beta", "shift", "b")
    return {name: stored(t) for name, t in found.items() if t is not None and not nn.parameter.is_lazy(t)}
