"""Record what a model holds in Python, however deeply nested, and put it back."""

import argparse
import itertools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from normtools.running.trees import ATOMS

_MOST_ITEMS = 10_000  # A longer container is data, such as a vocabulary. It is restored, but not looked into.


class Snapshot:
    """The contents of every container that `stores` finds.

    That covers modes, children, parameters, buffers, hooks, and caches such as LeViT's attention biases.
    It does not cover the values inside tensors.
    """

    def __init__(self, model: nn.Module) -> None:
        self._stores = stores(model)
        self._contents = list(map(_flat, self._stores))  # Most are empty, and a pair for each would set off the GC.
        scripted = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
        self._modes = [(module, module.training) for module in scripted if hasattr(module, "training")]
        # Each fx module has a class of its own, whose forward an overridden train() may recompile.
        classes = (type(module) for module in model.modules() if isinstance(module, torch.fx.GraphModule))
        self._forwards = [(cls, cls.forward) for cls in classes]

    def restore(self) -> None:
        for store, contents in zip(self._stores, self._contents, strict=True):
            if not contents and not len(store):
                continue
            now = _flat(store)
            if len(now) == len(contents) and all(map(operator.is_, now, contents)):  # Some are read-only.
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
    """Return each module's attributes, and the containers and helper objects' attributes that they lead to."""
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
            if value and (len(value) <= _MOST_ITEMS or _holds_modules(value)):
                for item in list(value.values() if isinstance(value, dict) else value):
                    kind = type(item)  # Most of a module's attributes are numbers, or empty dicts of hooks.
                    if kind is OrderedDict and not item:
                        found[id(item)] = item
                    elif kind not in ATOMS:
                        visit(item, in_helper)
        elif not in_helper and _is_helper(value):  # One level only: a trainer would lead to the whole program.
            visit(vars(value), True)

    visit(model, False)
    return list(found.values())


@dataclass
class Slot:
    """A place in a store that can be assigned to."""

    store: Any
    key: Any

    def held(self, kind: type) -> list[Any]:
        return [item for item in _flattened((self.key, self.store[self.key])) if isinstance(item, kind)]

    def convert(self, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> None:
        """Replace what is of this kind in the key and the value, within tuples too."""
        value = self.store[self.key]
        new_key, new = _converted((self.key, value), kind, function)
        if new is not value or new_key is not self.key:
            with suppress(TypeError, NotImplementedError):  # A read-only container, as torch.fx has.
                self.store[new_key] = new
                if new_key is not self.key:
                    del self.store[self.key]
                    self.key = new_key


def _converted(value: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    if _is_tuple(value):
        items = [_converted(item, kind, function) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    return function(value) if isinstance(value, kind) else value


def _flattened(value: Any) -> list[Any]:
    return [inner for item in value for inner in _flattened(item)] if _is_tuple(value) else [value]


def _is_tuple(value: object) -> bool:
    """Return True for a plain or named tuple, which can be built again."""
    return type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))


def slots(model: nn.Module, kinds: tuple[type, ...]) -> list[Slot]:
    """Return the places in the model's stores whose key or value is of these kinds."""
    return [
        Slot(store, key)
        for store in stores(model)
        if len(store) and not isinstance(store, set) and (len(store) <= _MOST_ITEMS or _holds_modules(store))
        for key, value in (store.items() if hasattr(store, "items") else enumerate(store))
        if issubclass(type(value), kinds) or issubclass(type(key), kinds)
    ]


def _holds_modules(store: Any) -> bool:
    return isinstance(store, dict) and isinstance(next(iter(store.values())), nn.Module)


def _is_helper(value: object) -> bool:
    """Return True for a user's object that may keep state, such as a meter, but not for a queue or a dataset."""
    if isinstance(value, (SimpleNamespace, argparse.Namespace)):
        return True
    if not hasattr(value, "__dict__"):
        return False
    return not any(package == "torch" or package in sys.stdlib_module_names for package in _packages(type(value)))


def _packages(cls: type) -> Iterator[str]:
    plain = ("object", "ABC", "Generic")
    return (str(base.__module__).partition(".")[0] for base in cls.__mro__ if base.__name__ not in plain)


def _flat(store: Any) -> tuple[Any, ...]:
    if type(store) is OrderedDict and not store:
        return ()
    return tuple(itertools.chain.from_iterable(store.items()) if hasattr(store, "items") else store)
