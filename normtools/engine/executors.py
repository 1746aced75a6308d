"""The two ways to drive forward passes. Neither knows what is done with a site's input.

`run_sequentially` is the reference: plain forwards, one after another. `run_in_lockstep` pauses every forward
at a site until all have reached it, so that one pass over the data can finalize every site in turn.
"""

import contextvars
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from normtools.data.batches import Batch, ModelRunner
from normtools.engine.communicator import FalseAlarm, ShortcutFailed
from normtools.engine.masking.following import Masks
from normtools.engine.observers import Input
from normtools.engine.sites import ObserverHooks, Site, Watch
from normtools.layers.devices import DEVICE_TYPES
from normtools.layers.locks import drop_changed, is_held
from normtools.layers.process import backend_settings
from normtools.layers.state import isolated, use_channels_last
from normtools.reports.base import label


class Run(NamedTuple):
    """One forward pass."""

    batch: Batch
    watch: Watch


Visit = Callable[[Run, Site, Input], None]
Done = Callable[[Run, Any], None]  # Gets the output too. Executors keep none, since outputs may be large.


class ObservedModel:
    """A sandboxed model with hooks."""

    def __init__(self, runner: ModelRunner, hooks: ObserverHooks) -> None:
        self.runner, self.hooks = runner, hooks

    @contextmanager
    def one_pass(self, channels_last: bool = False) -> Iterator[None]:
        """Every pass over the data starts from the same state: only the statistics carry over."""
        model = self.runner.model
        with ExitStack() as stack:
            stack.enter_context(isolated(model, [tensor for pair in self.hooks.statistics for tensor in pair]))
            if channels_last:
                use_channels_last(model)
            stack.enter_context(self.hooks.attached(model))
            yield

    def run(self, batch: Batch, visit: Visit, done: Done | None) -> None:
        """What `visit` raises waits for the end of the forward, which may have a lock or a setting to give back."""
        errors: list[Exception] = []

        def at_site(watch: Watch, site: Site, x: Tensor) -> None:
            if errors:
                return
            try:
                mask, lengths, moves = masks.at_layer(x, site.layer, label(self.hooks.norms[site.layer].name))
                if lengths is None and batch.lengths is not None and x.ndim == 2 and batch.lengths.sum() == len(x):
                    lengths = batch.lengths.to(x.device)
                visit(Run(batch, watch), site, Input(x, mask, batch.samples, lengths, moves))
            except Exception as error:
                errors.append(error)

        run = Run(batch, Watch(self.hooks, at_site, batch.samples))
        payload = self.runner.place(batch)
        masks = Masks(batch.masks, payload, self.runner.device, self.hooks.mask_log)
        try:
            with run.watch, masks.following():
                output = self.runner.call(payload)
        except Exception:
            if not errors:
                raise
        run.watch.end()
        if errors:
            raise errors.pop()
        self.hooks.mask_log.offer(batch, frozenset(masks.way))
        if done:
            done(run, output)


def run_sequentially(model: ObservedModel, batches: Iterable[Batch], visit: Visit, done: Done | None = None) -> None:
    with model.one_pass():
        for batch in batches:
            model.run(batch, visit, done)


def run_in_lockstep(
    model: ObservedModel,
    batches: Iterable[Batch],
    visit: Callable[[Run, Site, Input], bool],
    done: Done,
    release: Callable[[list[Site]], Site | None],
    locks: set[Any],
    channels_last: bool,
) -> None:
    """A forward pauses where `visit` says so. Once all have paused or ended, `release` picks the site to go on from.

    Each runs in a greenlet. A thread would start its own OpenMP pool and malloc arena.
    """
    waiting: dict[Site, list[greenlet]] = {}
    settings, modes = backend_settings(), _ThreadModes.current()

    def visit_and_pause(run: Run, site: Site, given: Input) -> None:
        if not visit(run, site, given):
            return
        # Interleaved forwards would leave their `with` blocks out of order, or wait for each other.
        if backend_settings() != settings or run.watch.in_aten or _is_forked() or any(map(is_held, locks)):
            raise ShortcutFailed("the forward cannot be paused here")
        forward: Any = getcurrent()
        waiting.setdefault(site, []).append(forward)
        own = _ThreadModes.current()
        modes.enter()
        try:
            forward.parent.switch()
        finally:
            own.enter()

    started: list[greenlet] = []
    with model.one_pass(channels_last):
        try:
            for batch in batches:
                started.append(greenlet(model.run))
                started[-1].gr_context = contextvars.copy_context()
                started[-1].switch(batch, visit_and_pause, done)
            while (site := release(list(waiting))) is not None:
                for forward in waiting.pop(site, []):
                    forward.switch()
        except ShortcutFailed:
            if drop_changed(locks):
                raise FalseAlarm("the forward has changed its state for good") from None
            raise
        finally:
            for forward in reversed(started):
                if forward:  # Still paused: unwind it, which frees its activations.
                    forward.throw()
            modes.enter()


def _is_forked() -> bool:
    """Like torch.ops.aten, torch.jit.fork calls back through pybind11, which aborts if such calls end out of order."""
    forks = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "fork")
    return any(frame.f_globals.get("__name__", "").startswith("torch.jit") for frame in forks)


class _ThreadModes(NamedTuple):
    """Grad mode and autocast belong to the thread, so each forward takes its own along when it pauses."""

    grad: bool
    autocast: list[tuple[bool, torch.dtype]]

    @classmethod
    def current(cls) -> "_ThreadModes":
        autocast = [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in DEVICE_TYPES]
        return cls(torch.is_grad_enabled(), autocast)

    def enter(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (enabled, dtype) in zip(DEVICE_TYPES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
