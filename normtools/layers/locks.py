"""Find the locks that a model's forward takes. A pass that paused inside one would block the next for ever."""

import inspect
import multiprocessing.synchronize
import queue
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

from torch import nn

from normtools.layers.snapshot import stores
from normtools.layers.switches import Switch, switches

_LOCKS = (type(threading.Lock()), threading.Semaphore, multiprocessing.synchronize.SemLock)
_QUEUES = (queue.Queue, queue.SimpleQueue)
_RELEASES = ("release", "__exit__")


def _visible_locks(model: nn.Module) -> list[Any]:
    """In what modules and their classes hold, and in their functions' globals and closures.

    A queue with something in it may be a pool to borrow from, which blocks as a lock does.
    """
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    scopes: list[Mapping[str, Any]] = [vars(cls) for cls in classes]
    scopes += [store for store in stores(model) if store and isinstance(store, dict)]
    functions = [value for scope in scopes for value in list(scope.values()) if inspect.isfunction(value)]
    scopes += {id(function.__globals__): function.__globals__ for function in functions}.values()
    values = [value for scope in scopes for value in list(scope.values())]
    for cell in (cell for function in functions for cell in function.__closure__ or ()):
        with suppress(ValueError):  # It has no value yet.
            values.append(cell.cell_contents)
    pools = [value for value in values if issubclass(type(value), _QUEUES) and not value.empty()]
    return [*pools, *(value for value in values if issubclass(type(value), _LOCKS))]


@contextmanager
def recording_locks(model: nn.Module, found: set[Any]) -> Iterator[None]:
    """Add the locks that the model can see, any other that the block releases, and the switches that it puts back."""
    found.update(lock for lock in _visible_locks(model) if not is_held(lock, 0))  # The others are the caller's.
    importing = 0
    written: dict[int, tuple[CodeType, list[Switch]]] = {}  # By id, since generated code may have no hash.

    def released(owner: object) -> None:
        if isinstance(owner, _LOCKS):
            found.add(owner)

    def note(frame: FrameType, event: str, function: Any) -> None:
        nonlocal importing
        if event == "c_call":
            # A Condition wakes another thread by releasing a lock, which that thread then keeps.
            if function.__name__ in _RELEASES and frame.f_code.co_name != "notify":
                released(function.__self__)
        elif event == "call":
            code = frame.f_code
            if code.co_name == "<module>":
                importing += 1
            elif not importing and id(code) not in written:
                written[id(code)] = code, list(switches(frame))
            if code.co_name in _RELEASES:
                released(frame.f_locals.get("self"))
        elif importing and event == "return" and frame.f_code.co_name == "<module>":
            importing -= 1

    if sys.getprofile() is not None:  # The user's profiler could not be put back.
        yield
        return
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
    found.update(switch for _, each in written.values() for switch in each if switch.was_put_back())


def drop_changed(locks: set[Any]) -> bool:
    """After a forward, the switches that it has left set are mere state, as in a progress bar. Returns if any were."""
    changed = {lock for lock in locks if isinstance(lock, Switch) and lock.is_set()}
    locks -= changed
    return bool(changed)


def is_held(lock: Any, patience: float = 0.25) -> bool:
    """Another thread, such as a logger's, gives it back within `patience` seconds."""
    if isinstance(lock, Switch):
        return lock.is_set()
    if isinstance(lock, _QUEUES):
        return lock.empty()
    if lock.acquire(True, patience):
        lock.release()
        return False
    return True
