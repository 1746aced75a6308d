"""State that belongs to the whole process, and that an operation must leave as it found it."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn

from normtools.errors import ModelError
from normtools.running.undo import TorchModes, Undo, undoing

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class RandomState:
    """A record of the global random generators of torch, numpy and Python."""

    def __init__(self) -> None:
        self._torch, self._numpy, self._python = (torch.get_rng_state(), np.random.get_state(), random.getstate())
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._mps = torch.mps.get_rng_state() if torch.mps.device_count() else None

    def restore(self) -> None:
        torch.set_rng_state(self._torch)
        np.random.set_state(self._numpy)
        random.setstate(self._python)
        torch.cuda.set_rng_state_all(self._cuda)
        if self._mps is not None:
            torch.mps.set_rng_state(self._mps)


def same_random_state() -> AbstractContextManager[None]:
    """Return a context that gives back the random numbers drawn in it."""
    return undoing(RandomState().restore)


class _SharedSetting:
    """A setting that the first thread in changes and the last one out restores.

    If each saved and restored it by itself, the second would save what the first had set.

    Args:
        change: Changes the setting, and returns the function that restores it.
    """

    def __init__(self, change: Callable[[], Undo]) -> None:
        self._change, self._lock = change, threading.Lock()
        self._users: set[object] = set()
        self._restore: Undo | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        user = object()
        with undoing(partial(self._leave, user)):
            with self._lock:
                self._users.add(user)
                self._restore = self._restore or self._change()
            yield

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if self._restore and not self._users:
                self._restore()
                self._restore = None


_first_random_state = _SharedSetting(lambda: RandomState().restore)
_eager = _SharedSetting(lambda: partial(torch.compiler.set_stance("force_eager").__exit__, None, None, None))


def without_compiling() -> AbstractContextManager[object]:
    """Return a context that runs compiled code as written, since it never fires hooks added after its first call."""
    return _eager.held() if "torch._dynamo" in sys.modules else nullcontext()  # Importing the compiler takes seconds.


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Run compiled code as written, and give back the random numbers drawn in the block."""
    with _first_random_state.held(), same_random_state(), without_compiling():
        yield


@contextmanager
def without_gradients() -> Iterator[None]:
    """Turn off grad mode, and inference mode too, so that tensors made in the block can train later."""
    ordinary = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
    with undoing(TorchModes().restore), ordinary:
        torch.set_grad_enabled(False)
        yield


_claims: dict[int, int] = {}  # The id of each module and parameter in use, and its thread.


@contextmanager
def exclusive(model: nn.Module) -> Iterator[None]:
    """Keep other threads' operations off these modules, since each would restore the other's scratch state."""
    held = (*model.modules(), *model.parameters())  # Alive until the end, so that no other object gets their ids.
    thread = threading.get_ident()
    wanted = [part for part in held if _claims.get(id(part)) != thread]

    def release() -> None:
        for part in wanted:
            if _claims.get(id(part)) == thread:
                del _claims[id(part)]

    with undoing(release):
        if any(_claims.setdefault(id(part), thread) != thread for part in wanted):
            raise ModelError("another thread is running an operation on this model; wait for it, or work on a copy")
        yield
