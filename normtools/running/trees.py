"""Tensors inside nested batches and outputs, and inside objects such as graphs and sparse feature maps."""

import copy
import dataclasses
import enum
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

_OBJECT_DEPTH = 2  # Objects within objects. The limit also ends any cycle.
_NOT_DATA = (
    *(Tensor, nn.Module, Dataset, DataLoader, enum.Enum),
    *(type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial),
)
ATOMS = {type(None), bool, int, float, str, Tensor, nn.Parameter}  # Common, and quick to pass over.


def leaves(tree: object, depth: int = _OBJECT_DEPTH) -> Iterator[object]:
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif not isinstance(tree, (list, tuple)) and (names := _fields(tree, depth)):
        tree, depth = [getattr(tree, name) for name in names], depth - (not dataclasses.is_dataclass(tree))
    if isinstance(tree, (list, tuple)):
        for item in tree:
            yield from (item,) if type(item) in ATOMS else leaves(item, depth)
    else:
        yield tree


def tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def named_tensors(tree: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its innermost key or field, if it has one."""
    if isinstance(tree, Mapping):
        items = list(tree.items())
    elif isinstance(tree, (list, tuple)):
        items = list(zip(getattr(tree, "_fields", itertools.repeat(name)), tree, strict=False))
    else:
        fields = _fields(tree, _OBJECT_DEPTH)
        yield from ((field, t) for field in fields for t in tensors(getattr(tree, field)))
        yield from [(name, tree)] if isinstance(tree, Tensor) else ()
        return
    for key, value in items:
        yield from named_tensors(value, str(key))


def map_tensors(
    function: Callable[[Tensor], Any], tree: Any, other: Callable[[Any], Any] | None = None, depth: int = _OBJECT_DEPTH
) -> Any:
    """Return a copy of the structure with each tensor replaced, and any other leaf passed through `other`."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        items = {key: map_tensors(function, value, other, depth) for key, value in tree.items()}
        if not hasattr(tree, "__setitem__"):
            return items
        twin: Any = copy.copy(tree)  # Keeps the class, so that attribute access still works.
        for name, inner in getattr(twin, "__dict__", {}).items():
            if isinstance(inner, dict) and inner is not tree:  # Where a wrapper keeps its items.
                vars(twin)[name] = copy.copy(inner)
        for key, value in items.items():
            twin[key] = value
        return twin
    if isinstance(tree, (list, tuple)):
        values = [map_tensors(function, item, other, depth) for item in tree]
        if isinstance(tree, tuple) and all(map(operator.is_, values, tree)):  # A subclass may be hard to build.
            return tree
        return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)
    if names := _fields(tree, depth):
        twin, depth = copy.copy(tree), depth - (not dataclasses.is_dataclass(tree))
        for name in names:
            object.__setattr__(twin, name, map_tensors(function, getattr(twin, name), other, depth))
        return twin
    return other(tree) if other else tree


def _fields(node: object, depth: int) -> list[str]:
    """Return the attribute names of a dataclass, or of any other object that holds a tensor."""
    if isinstance(node, _NOT_DATA):
        return []
    if dataclasses.is_dataclass(node):
        return [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    held = _attributes(node) if depth else None
    return list(held) if held and any(isinstance(leaf, Tensor) for leaf in leaves(held, depth - 1)) else []


def _attributes(node: object) -> dict[str, Any]:
    members = (item for cls in type(node).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items())
    slots = (name for name, member in members if isinstance(member, types.MemberDescriptorType))
    return {name: getattr(node, name) for name in slots if hasattr(node, name)} | dict(getattr(node, "__dict__", {}))
