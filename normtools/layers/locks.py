"""Find the locks that a model's forward takes. A pass that paused inside one would block the next for ever."""

import multiprocessing.synchronize
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn

_LOCKS = (type(threading.Lock()), threading.Semaphore, multiprocessing.synchronize.SemLock)
_RELEASES = ("release", "__exit__")


@contextmanager
def recording_locks(model: nn.Module, found: set[Any]) -> Iterator[None]:
    """Add the locks that modules or their classes hold, and any other that the block releases."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    for holder in (*model.modules(), *classes):
        found.update(value for value in vars(holder).values() if isinstance(value, _LOCKS))

    def note(frame: FrameType, event: str, function: Any) -> None:
        owner = None
        if event == "c_call" and function.__name__ in _RELEASES:
            owner = function.__self__
        elif event == "call" and frame.f_code.co_name in _RELEASES:
            owner = frame.f_locals.get("self")
        if isinstance(owner, _LOCKS):
            found.add(owner)

    if sys.getprofile() is not None:  # The user's profiler could not be put back.
        yield
        return
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)


def is_held(lock: Any) -> bool:
    if lock.acquire(False):
        lock.release()
        return False
    return True
