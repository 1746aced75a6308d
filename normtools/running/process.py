"""State that belongs to the whole process, and that an operation must leave as it found it."""

import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import TracebackType

import numpy as np
import torch
from torch import nn, overrides

from normtools.errors import ModelError

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class RandomState:
    """The global generators of torch, numpy and Python."""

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


@contextmanager
def same_random_state() -> Iterator[None]:
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


class _Shared:
    """A context that the first thread in enters and the last one out leaves.

    If each saved and restored a setting by itself, the second would save what the first had set.
    """

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._context, self._lock, self._users, self._stack = context, threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._context())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_first_random_state = _Shared(same_random_state)
_eager = _Shared(lambda: torch.compiler.set_stance("force_eager"))


def without_compiling() -> AbstractContextManager[object]:
    """Run compiled code as written, since it never fires hooks added after its first call."""
    return _eager if "torch._dynamo" in sys.modules else nullcontext()  # Importing the compiler takes seconds.


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Compiled code runs as written, and random numbers drawn in the block are given back."""
    with _first_random_state, same_random_state(), without_compiling():
        yield


class SameTorchModes:
    """Leaves grad mode and the stack of torch function modes as it found them.

    Ctrl-C can strike inside the code that enters or leaves a `with` block, which then never undoes its setting.
    """

    def __enter__(self) -> None:
        self._grad, self._modes = torch.is_grad_enabled(), overrides._get_current_function_mode_stack()

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        # Frames in a traceback keep batches alive, and half-entered contexts that would act once they are freed.
        # The user's own frames stay, for a debugger.
        for frame, _ in traceback.walk_tb(trace):
            if frame.f_globals.get("__name__", "").partition(".")[0] in ("normtools", "contextlib"):
                with suppress(RuntimeError):  # It is still running.
                    frame.clear()
        if overrides._get_current_function_mode_stack() != self._modes:  # torch has no public name for these.
            for _ in overrides._get_current_function_mode_stack():
                overrides._pop_mode()
            for mode in self._modes:
                overrides._push_mode(mode)
        torch.set_grad_enabled(self._grad)


_claims_lock = threading.Lock()
_claims: dict[int, int] = {}  # The id of each module and parameter in use, and its thread.


@contextmanager
def exclusive(model: nn.Module) -> Iterator[None]:
    """Keep other threads' operations off these modules, since each would restore the other's scratch state."""
    held = (*model.modules(), *model.parameters())  # Alive until the end, so that no other object gets their ids.
    thread, parts = threading.get_ident(), list(map(id, held))
    with _claims_lock:
        if any(_claims.get(part, thread) != thread for part in parts):
            raise ModelError("another thread is running an operation on this model; wait for it, or work on a copy")
        claimed = [part for part in parts if part not in _claims]
        _claims.update(dict.fromkeys(claimed, thread))
    try:
        yield
    finally:
        with _claims_lock:
            for part in claimed:
                del _claims[part]


def to_the_end(undo: Callable[[], None]) -> None:
    """Finish a rollback even if Ctrl-C is pressed during it."""
    try:
        undo()
    except KeyboardInterrupt:
        to_the_end(undo)
        raise
