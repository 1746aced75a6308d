"""Where a norm sits in the data flow: what feeds it, and its place in a residual block."""

from collections.abc import Collection, Iterator
from typing import Literal

from torch import nn

from normtools.running.flow import Call, Value

_COPIES = {"contiguous", "clone", "to", "float", "type", "type_as", "reshape", "flatten"}
_ADDS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_DROPOUT_REACH = 3


def origin(value: Value) -> Value:
    """Return the value as it was before any plain copies."""
    while value.op in _COPIES and len(value.inputs) == 1:
        value = value.inputs[0]
    return value


def _users(value: Value) -> Iterator[Value]:
    for user in value.users:
        if user.op in _COPIES:
            yield from _users(user)
        else:
            yield user


def _opens_branch(call: Call) -> bool:
    """Return True if the norm's input also skips around it, and is added to something computed from its output."""
    skip, output = origin(call.input), call.output
    return output is not None and any(
        user.op in _ADDS and user.module is not output.module and any(v.depends_on(output) for v in user.inputs)
        for user in _users(skip)
    )


def placements(calls: dict[nn.Module, Call]) -> dict[nn.Module, Literal["pre", "post", "final"]]:
    found: dict[nn.Module, Literal["pre", "post", "final"]] = {
        m: "pre" for m, call in calls.items() if _opens_branch(call)
    }
    pre_normed = {origin(calls[module].input) for module in found}
    for module, call in calls.items():
        total = origin(call.input)
        if module not in found and total.op in _ADDS and len(total.inputs) == 2:
            skip, branch = sorted(map(origin, total.inputs), key=lambda value: value.clock)
            if branch is not skip and branch.depends_on(skip):
                found[module] = "final" if skip in pre_normed else "post"
    return found


def dropout_before(value: Value, norms: Collection[nn.Module]) -> bool:
    """Return True if dropout comes shortly before, with no other norm or branch in between."""
    for _ in range(_DROPOUT_REACH):
        value = origin(value)
        if "dropout" in (value.op or ""):
            return True
        computed = [source for source in value.inputs if source.op]
        if value.module in norms or len(computed) != 1:
            break
        value = computed[0]
    return False
