"""Run many forward passes side by side, each paused until all have reached the same layer.

Greenlets rather than threads: every thread would start its own OpenMP pool and malloc arena.
"""

import contextvars
from collections.abc import Callable, Iterable
from typing import Any

import torch
from greenlet import getcurrent, greenlet

from normtools.engine.peers import ShortcutFailed

_AUTOCAST_DEVICES = ("cpu", "cuda")
_Ambient = tuple[bool, list[tuple[bool, torch.dtype]]]


class Lockstep:
    def __init__(self) -> None:
        self._waiting: dict[int, list[greenlet]] = {}
        self._ambient = _ambient()

    def run(self, jobs: Iterable[Callable[[], None]], release: Callable[[list[int]], int | None]) -> None:
        """Start the jobs. Whenever all have paused or ended, resume those at the stop that `release` picks."""
        runners = [greenlet(job) for job in jobs]
        try:
            for runner in runners:
                runner.gr_context = contextvars.copy_context()
                runner.switch()
            while (stop := release(list(self._waiting))) is not None:
                for runner in self._waiting.pop(stop, []):
                    runner.switch()
        finally:
            self._waiting.clear()
            for runner in runners:
                if runner:  # Still paused: unwind it, which frees its activations.
                    runner.throw()

    def pause(self, stop: int) -> None:
        """Called by a job. Grad mode and autocast belong to the thread, so each job keeps its own."""
        if torch.is_inference_mode_enabled():
            raise ShortcutFailed("forward enters inference_mode, which cannot be left and resumed")
        runner: Any = getcurrent()
        own = _ambient()
        self._waiting.setdefault(stop, []).append(runner)
        differs = own != self._ambient
        if differs:
            _enter(self._ambient)
        try:
            runner.parent.switch()
        finally:
            if differs:
                _enter(own)


def _ambient() -> _Ambient:
    return torch.is_grad_enabled(), [
        (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES
    ]


def _enter(ambient: _Ambient) -> None:
    torch.set_grad_enabled(ambient[0])
    for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, ambient[1], strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)
