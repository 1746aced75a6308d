"""Run a LightningModule as its training does."""

import inspect
import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from normtools.data.batches import Forward, ModelRunner
from normtools.engine.moments import Moments, measure, merge
from normtools.engine.self_check import gap
from normtools.errors import ModelError, brief
from normtools.integrations.recalibrator import weights_digest
from normtools.layers.catalog import running_statistics
from normtools.layers.state import isolated, sandbox
from normtools.layers.trees import map_tensors, tensors

_DRAWS = range(1, 9)
_ALIKE, _AUGMENTED = 1e-3, 1.5
_ACTIONS = (
    "log",
    "log_dict",
    "manual_backward",
    "clip_gradients",
    "toggle_optimizer",
    "untoggle_optimizer",
    "toggled_optimizer",
)
_BY_STEP = "The module was run through its training_step, since no plain call gives its norms the same inputs."
_AUGMENTING = "The module's training_step changes its input at random; the statistics are those without that."
UNCHECKED = (
    "The module's training_step could not be tried, so a plain call stood in for it. "
    "If the step prepares its input, give the callback forward=."
)
Received = list[tuple[nn.Module, Moments]]


class Call(NamedTuple):
    """How to run the module, and what a report should say of that. With `by_step`, batches come with a number."""

    forward: Forward | None = None
    by_step: bool = False
    note: str | None = None


def choose_call(module: LightningModule, batch: Any, is_training_batch: bool) -> Call:
    """The simplest call that gives the norms what `training_step` gives them, or else that step itself.

    A plain call is preferred since it can be split, and its outputs can be scored.
    """
    norms = {each for each in module.modules() if running_statistics(each)}
    calls = [Call()] if type(module).forward is not LightningModule.forward else []
    calls += [Call(_through(name)) for name, child in module.named_children() if norms & set(child.modules())]

    step = partial(_step_on_copy, module, batch)
    with sandbox(module):
        tried = [(call, _watch(module, norms, partial(_plain_call, module, call, batch))) for call in calls]
        working = [(call, run.received) for call, run in tried if run.error is None and run.received]
        # The rest of a step may do anything, so it runs only if its beginning does not settle the matter.
        start = _watch(module, norms, step, only_first=True) if is_training_batch else _Run([], None)
        complete = [(call, r[:1]) for call, r in working if start.received and {norm for norm, _ in r} == norms]
        if call_alike := next((call for call, first in complete if _alike(first, start.received)), None):
            return call_alike
        # Statistics are for eval, where random changes such as mixup are off.
        draws = [_watch(module, norms, partial(step, n), only_first=True).received for n in _DRAWS if complete]
        for call, first in complete if not all(_alike(draw, start.received) for draw in draws) else ():
            if any(_alike(first, draw, _AUGMENTED) for draw in draws):
                return call._replace(note=_AUGMENTING)
        weights = weights_digest(module.state_dict())
        whole = _watch(module, norms, step) if start.received else start
        steady = weights == weights_digest(module.state_dict())  # Not so if it updates a momentum teacher.
    for call, received in working if whole.received else ():
        if _alike(received, whole.received if whole.error is None else whole.received[: len(received)]):
            return call
    if whole.received and whole.error is None and steady:
        return Call(training_step, True, _BY_STEP)
    for call, received in working if whole.received else ():
        if _alike(received[:1], whole.received[:1]):  # The report names the norms that it does not reach.
            return call
    # A part of the module will only do if it is all that has norms.
    usable = [call for call in calls if call.forward is None or len(calls) == 1]
    if usable and not whole.received:
        return usable[0]._replace(note=UNCHECKED if is_training_batch else None)
    cause = f" ({brief(whole.error)})" if whole.error else ""
    raise ModelError(
        f"no plain call of the module does what its training_step does, and that step fails in eval mode{cause} "
        "or changes weights; "
        "give the callback forward=lambda module, batch: ..."
    )


def prepares_by_itself(module: LightningModule, forward: Forward, raw: Any, transferred: Any) -> bool:
    """Whether the user's `forward` already does what the batch-transfer hooks do."""
    norms = {each for each in module.modules() if running_statistics(each)}
    runs = [partial(_plain_call, module, Call(forward), batch) for batch in (raw, transferred)]
    with sandbox(module):
        without, with_hooks, step = (
            _watch(module, norms, run, only_first=True).received
            for run in (*runs, partial(_step_on_copy, module, transferred))
        )
    if not with_hooks or not step:
        return bool(without) and not with_hooks
    return any(_alike(without, step, limit) and not _alike(with_hooks, step, limit) for limit in (_ALIKE, _AUGMENTED))


def _step_on_copy(module: LightningModule, batch: Any, number: int = 1) -> None:
    training_step(module, (map_tensors(torch.clone, batch), number))


def _plain_call(module: LightningModule, call: Call, batch: Any) -> None:
    runner = ModelRunner(module, module.device, call.forward, False)
    runner(runner.adapt(0, batch))


def _through(child: str) -> Forward:
    def forward(module: LightningModule, batch: Any) -> Any:
        network = module.get_submodule(child)
        runner = ModelRunner(network, tensors(batch)[0].device, None, False)
        return runner(runner.adapt(0, batch))

    return forward


def training_step(module: Any, numbered: tuple[Any, int]) -> None:
    """Inside a sandbox. It neither logs nor optimises, and draws the same random numbers for the same batch."""
    batch, number = numbered
    if not isinstance(module.log, MagicMock):
        _disarm(module)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(number)
    takes_number = len(inspect.signature(module.training_step).parameters) > 1
    module.training_step(*((batch, number) if takes_number else (batch,)))
    for stub in vars(module).values():
        if isinstance(stub, MagicMock):
            stub.reset_mock()  # It would keep every argument.


def _disarm(module: Any) -> None:
    """A sandbox restores the module, but not the objects that it drives."""
    held = [name for name, value in vars(module).items() if isinstance(value, (Optimizer, LRScheduler))]
    vars(module).update({name: MagicMock() for name in (*held, *_ACTIONS)})
    for name in ("optimizers", "lr_schedulers"):
        real = getattr(module, name)()
        vars(module)[name] = MagicMock(
            return_value=[MagicMock() for _ in real] if isinstance(real, list) else MagicMock()
        )
    vars(module)["_trainer"] = _IdleTrainer(module.trainer)  # The public setter would reach child modules too.


class _IdleTrainer:
    """The trainer as at its latest step, which a schedule still covers, but with nothing that a step could drive."""

    def __init__(self, trainer: Trainer) -> None:
        self._real = trainer
        self.global_step = max(trainer.global_step - 1, 0)
        self.current_epoch = trainer.current_epoch - (trainer.current_epoch == trainer.max_epochs)
        self.loggers = [DummyLogger() for _ in trainer.loggers]
        self.logger = next(iter(self.loggers), None)
        self.optimizers = [MagicMock() for _ in trainer.optimizers]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Run(NamedTuple):
    received: Received
    error: Exception | None


class _Enough(BaseException):
    """Ends a step. Not an Exception, so that the step's own handlers let it by."""


def _watch(module: nn.Module, norms: set[nn.Module], run: Callable[[], object], only_first: bool = False) -> _Run:
    found: Received = []

    def note(norm: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].ndim > 1:
            found.append((norm, merge([measure(args[0])])))
            if only_first:
                raise _Enough

    with isolated(module), ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(note))
        try:
            run()
        except _Enough:
            pass
        except Exception as error:  # The module's own code, on a batch that may not suit this call.
            return _Run(found, error)
    return _Run(found, None)


def _alike(first: Received, second: Received, limit: float = _ALIKE) -> bool:
    if [(norm, m.mean.shape) for norm, m in first] != [(norm, m.mean.shape) for norm, m in second]:
        return False
    return all(
        not b.finite() or max(gap(a, b), gap(b, a)) <= limit for (_, a), (_, b) in zip(first, second, strict=True)
    )
