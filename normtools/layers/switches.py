"""Find the flags outside a model that its forward sets for a while, such as a class attribute that picks a domain.

A pass that paused meanwhile would show its value to the others, and those would put back the wrong one.
"""

import dis
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

_KNOWN_PACKAGES = {"torch", "normtools", *sys.stdlib_module_names}  # `backend_settings` has their flags.
_DEPTH = 2  # As in config.model.domain.
_PLAIN = (bool, int, float, str)


@dataclass(frozen=True, eq=False)
class Switch:
    """An entry of a namespace, and the value that it has between forwards."""

    namespace: Mapping[str, Any]
    name: str
    rest: object

    def is_set(self) -> bool:
        now = self.namespace.get(self.name)
        return now is not self.rest and not (type(now) is type(self.rest) in _PLAIN and now == self.rest)


def switches(frame: FrameType) -> Iterator[Switch]:
    """What a function that is about to start may assign to, in the objects that it names."""
    if str(frame.f_globals.get("__name__")).partition(".")[0] in _KNOWN_PACKAGES:
        return
    if not (written := _written(frame.f_code)):
        return
    names = frame.f_code.co_names
    namespaces: list[Mapping[str, Any]] = [frame.f_globals]
    owners = [*frame.f_locals.values(), *(frame.f_globals[name] for name in names if name in frame.f_globals)]
    owners += [type(owner) for owner in owners if isinstance(owner, nn.Module)]
    for _ in range(_DEPTH):
        found = [_namespace(owner) for owner in owners]
        namespaces += found
        owners = [namespace[name] for namespace in found for name in names if name in namespace]
    for namespace in namespaces:
        yield from (Switch(namespace, name, namespace[name]) for name in written if name in namespace)


def _namespace(owner: object) -> Mapping[str, Any]:
    """A module's own attributes are restored after each pass, and the self-check shows whether they mislead one."""
    if isinstance(owner, (nn.Module, Tensor)):
        return {}
    return owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})


@functools.lru_cache(1024)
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
