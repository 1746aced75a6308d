"""Find the flags outside a model that its forward sets for a while, such as a class attribute that picks a domain.

A pass that paused meanwhile would show its value to the others, and those would put back the wrong one.
"""

import dis
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any

from torch import Tensor, nn

_KNOWN_PACKAGES = {"torch", "normtools", *sys.stdlib_module_names} - {"logging"}  # See `backend_settings`.
_DEPTH = 5  # As in self.config.model.backbone.domain.
_ABSENT = object()
_PLAIN = (bool, int, float, str)


@dataclass(eq=False)
class Switch:
    """An attribute of an object, or an entry of a dict, and the value that it has between forwards."""

    owner: object
    name: str
    rest: object

    def is_set(self) -> bool:
        now = _read(self.owner, self.name)
        same = now is self.rest or (type(now) is type(self.rest) in _PLAIN and now == self.rest)
        return not same and now is not _ABSENT

    def was_put_back(self) -> bool:
        """After the forward. A flag that did not exist before it now holds its default."""
        if self.rest is _ABSENT and type(now := _read(self.owner, self.name)) in _PLAIN:
            self.rest = now
        return not self.is_set()


def switches(frame: FrameType) -> Iterator[Switch]:
    """What a function that is about to start may assign to, in the objects that it names."""
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _KNOWN_PACKAGES:
        return
    if not (written := _written(frame.f_code)):
        return
    owners: dict[int, object] = {}
    found = [frame.f_globals, *frame.f_locals.values(), *map(type, frame.f_locals.values())]
    for _ in range(_DEPTH):
        new = {id(owner): owner for owner in found if id(owner) not in owners and type(owner) not in _PLAIN}
        owners |= new
        found = [_read(owner, name) for owner in new.values() for name in frame.f_code.co_names]
    for owner in owners.values():
        # A module's own attributes are restored after each pass, and the self-check shows whether they mislead one.
        if not issubclass(type(owner), (nn.Module, Tensor)):
            each = (Switch(owner, name, _read(owner, name)) for name in written)
            yield from (s for s in each if s.rest is not _ABSENT or issubclass(type(owner), threading.local))


def _read(owner: Any, name: str) -> object:
    """Without running any of the owner's code, since it may be half built."""
    kind = type(owner)
    if owner is os.environ:
        return owner.get(name)
    if issubclass(kind, dict):
        return dict.get(owner, name, _ABSENT)
    with suppress(AttributeError):
        own = (threading.local if issubclass(kind, threading.local) else object).__getattribute__(owner, "__dict__")
        if name in own:
            return own[name]
    classes = owner.__mro__ if issubclass(kind, type) else kind.__mro__
    value = next((vars(cls)[name] for cls in classes if name in vars(cls)), _ABSENT)
    if type(value) is MemberDescriptorType and not issubclass(kind, type):  # A slot.
        with suppress(AttributeError):
            return value.__get__(owner)
    return value


def _written(code: CodeType) -> frozenset[str]:
    """Counters are left out, since they add up in any order."""
    instructions = [each for each in dis.get_instructions(code) if not each.opname.startswith(("SWAP", "ROT_"))]
    names = {
        each.argval
        for before, each in itertools.pairwise(instructions)
        if each.opname in ("STORE_ATTR", "STORE_GLOBAL")
        and not (before.opname.startswith("INPLACE_") or before.argrepr in ("+=", "-="))
    }
    if any(each.opname == "STORE_SUBSCR" for each in instructions):
        names |= {constant for constant in code.co_consts if isinstance(constant, str)}
    return frozenset(names)
