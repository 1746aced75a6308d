"""Record what a model holds in Python, however deeply nested, and put it back."""

import argparse
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

_MOST_ITEMS = 10_000  # A longer container is data, such as a vocabulary. It is restored, but not looked into.


class Snapshot:
    """The contents of every container that `stores` finds.

    That covers modes, children, parameters, buffers, hooks, and caches such as LeViT's attention biases.
    It does not cover the values inside tensors.
    """

    def __init__(self, model: nn.Module) -> None:
        self._contents = [(store, _flat(store)) for store in stores(model)]
        scripted = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
        self._modes = [(module, module.training) for module in scripted if hasattr(module, "training")]
        # Each fx module has a class of its own, whose forward an overridden train() may recompile.
        classes = (type(module) for module in model.modules() if isinstance(module, torch.fx.GraphModule))
        self._forwards = [(cls, cls.forward) for cls in classes]

    def restore(self) -> None:
        for store, contents in self._contents:
            if list(map(id, _flat(store))) == list(map(id, contents)):  # Some are read-only.
                continue
            if hasattr(store, "clear"):
                store.clear()
            if hasattr(store, "items"):
                for key, value in zip(contents[::2], contents[1::2], strict=True):
                    store[key] = value
            else:
                (store.update if isinstance(store, set) else store.extend)(contents)
        for module, training in self._modes:
            module.training = training
        for cls, forward in self._forwards:
            cls.forward = forward


def stores(model: nn.Module) -> list[Any]:
    """Each module's attributes, and all the containers and helper objects' attributes that they lead to."""
    found: dict[int, Any] = {}

    def visit(value: Any, in_helper: bool) -> None:
        if isinstance(value, torch.jit.ScriptModule):  # Its tensors live in C++, behind these views.
            found.update({id(store): store for store in (value._parameters, value._buffers)})
            visit(tuple(value.children()), in_helper)
        elif isinstance(value, nn.Module):
            if not in_helper:
                visit(vars(value), False)
        elif isinstance(value, (dict, list, set, deque, tuple)):
            if id(value) in found:
                return
            if not isinstance(value, tuple):
                found[id(value)] = value
            if 0 < len(value) <= _MOST_ITEMS:
                for item in list(value.values() if isinstance(value, dict) else value):
                    visit(item, in_helper)
        elif not in_helper and _is_helper(value):  # One level only: a trainer would lead to the whole program.
            visit(vars(value), True)

    visit(model, False)
    return list(found.values())


def entries(store: Any) -> Iterable[tuple[Any, Any]]:
    """The keys or positions of a store that can be assigned to, with their values."""
    if isinstance(store, set) or len(store) > _MOST_ITEMS:
        return ()
    return list(store.items() if hasattr(store, "items") else enumerate(store))


def _is_helper(value: object) -> bool:
    """An object of the user's that may keep state, such as a meter. Queues, loggers and datasets are not."""
    if isinstance(value, (SimpleNamespace, argparse.Namespace)):
        return True
    if not hasattr(value, "__dict__"):
        return False
    return not any(package == "torch" or package in sys.stdlib_module_names for package in _packages(type(value)))


def _packages(cls: type) -> Iterator[str]:
    plain = ("object", "ABC", "Generic")
    return (str(base.__module__).partition(".")[0] for base in cls.__mro__ if base.__name__ not in plain)


def _flat(store: Any) -> tuple[Any, ...]:
    return tuple(itertools.chain.from_iterable(store.items()) if hasattr(store, "items") else store)
