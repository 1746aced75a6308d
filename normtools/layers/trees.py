"""Tensors inside nested batches and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
    if isinstance(tree, (list, tuple)):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """The same structure with each tensor replaced, and any other leaf passed through `other`."""

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return function(node)
        if isinstance(node, Mapping):
            items = {key: visit(value) for key, value in node.items()}
            if not hasattr(node, "__setitem__"):
                return items
            twin: Any = copy.copy(node)  # Keeps the class, so that attribute access still works.
            for key, value in items.items():
                twin[key] = value
            return twin
        if isinstance(node, (list, tuple)):
            values = [visit(item) for item in node]
            return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            twin = copy.copy(node)
            for field in dataclasses.fields(node):
                object.__setattr__(twin, field.name, visit(getattr(node, field.name)))
            return twin
        return other(node) if other else node

    return visit(tree)
