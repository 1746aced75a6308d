"""Undo temporary changes in the right order, wherever Ctrl-C strikes.

Ctrl-C can strike inside the code that enters or leaves a `with` block. Such a block never undoes its change, or does
so only when it is freed, after the blocks around it. So each change is listed before it is made, and leaving a block
also undoes all that was listed after it. `interruptible` does the same for the outermost block.
"""

import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import torch
from torch import overrides

Undo = Callable[[], object]
Options = ParamSpec("Options")
Result = TypeVar("Result")


class _Pending(threading.local):
    def __init__(self) -> None:
        self.undos: dict[object, Undo] = {}  # By a token for each block, oldest first.


_pending = _Pending()


@contextmanager
def undoing(undo: Undo) -> Iterator[None]:
    """Call `undo` after the block. It must be safe to repeat, and to call when the change is only half made."""
    undos, token = _pending.undos, object()
    undos[token] = undo
    try:
        yield
    finally:
        _unwind(undos, token)


def _unwind(undos: dict[object, Undo], token: object) -> None:
    """Call the undos from the newest back to the token's own. After Ctrl-C or an error, finish first and then raise."""
    try:
        while token in undos:
            newest = next(reversed(undos))
            try:
                undos[newest]()
            except Exception:
                del undos[newest]  # It would only fail again.
                raise
            del undos[newest]
    except BaseException:
        _unwind(undos, token)
        raise


def interruptible(operation: Callable[Options, Result]) -> Callable[Options, Result]:
    """Decorate a public operation, so that no temporary change and none of torch's modes outlasts an exception."""

    @functools.wraps(operation)
    def guarded(*args: Options.args, **kwargs: Options.kwargs) -> Result:
        # A list of its own, so that no block which an earlier Ctrl-C left behind can undo this call's changes.
        outer, _pending.undos = _pending.undos, {}
        try:
            with undoing(TorchModes().restore):
                try:
                    return operation(*args, **kwargs)
                except BaseException as error:
                    _clear_frames(error)
                    raise
        finally:
            _pending.undos = outer

    return guarded


def _clear_frames(error: BaseException) -> None:
    """Free the batches and half-entered blocks that a traceback holds. The user's frames stay, for a debugger."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("normtools", "contextlib"):
            with suppress(RuntimeError):  # It is still running.
                frame.clear()
                frame.f_locals  # noqa: B018  Reading it drops the copy that any tracer makes in Python 3.10.


class TorchModes:
    """A record of grad mode and of the stack of torch function modes, for which torch has no public names."""

    def __init__(self) -> None:
        self._grad, self._stack = torch.is_grad_enabled(), overrides._get_current_function_mode_stack()

    def restore(self) -> None:
        if overrides._get_current_function_mode_stack() != self._stack:
            for _ in overrides._get_current_function_mode_stack():
                overrides._pop_mode()
            for mode in self._stack:
                overrides._push_mode(mode)
        torch.set_grad_enabled(self._grad)


class FunctionMode(overrides.TorchFunctionMode):
    """The base of our torch function modes.

    torch takes a mode off the stack while it runs. If Ctrl-C strikes then, torch's own `__exit__` pops an empty
    stack, and that error would hide the Ctrl-C.
    """

    def __enter__(self) -> Any:
        self._before = TorchModes()
        overrides._push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._before.restore()
