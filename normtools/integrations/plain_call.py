"""The plain call: the one that `recalibrate` makes of a batch when it has no `forward`."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.runner import ModelRunner
from normtools.errors import DataError
from normtools.integrations.steps import Call
from normtools.layers.walk import unwrap
from normtools.running.trees import leaves


def is_plain(call: Call, batch: Any, ignored: Collection[str]) -> bool:
    """Return True if the call has the arguments of the plain call on the batch, apart from `ignored` keywords."""
    try:
        args, kwargs = ModelRunner(call.module, torch.device("cpu"), None, False).adapt(0, batch).payload
    except DataError:
        return False
    plain = _by_name(call.module, args, kwargs, ignored)
    real = _by_name(call.module, call.args, call.kwargs, ignored)
    return plain.keys() == real.keys() and all(_same(plain[name], real[name]) for name in plain)


def _by_name(module: nn.Module, args: Any, kwargs: dict[str, Any], ignored: Collection[str]) -> dict[object, Any]:
    parameters = inspect.signature(unwrap(module).forward).parameters.values()
    names = {i: each.name for i, each in enumerate(parameters) if each.kind <= each.POSITIONAL_OR_KEYWORD}
    named = [*((names.get(i, i), value) for i, value in enumerate(args)), *kwargs.items()]
    return {name: value for name, value in named if value is not None and name not in ignored}


def _same(first: object, second: object) -> bool:
    left, right = list(leaves(first)), list(leaves(second))
    return len(left) == len(right) and all(map(_same_leaf, left, right))


def _same_leaf(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        dense = first.layout == second.layout == torch.strided
        return dense and first.dtype == second.dtype and torch.equal(first, second)
    return first is second
