"""Prepare batches and run a LightningModule as its training does."""

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn

from normtools.data.batches import Forward, ModelRunner
from normtools.engine.moments import Moments, measure, merge
from normtools.engine.self_check import gap
from normtools.errors import ArgumentError, ModelError, brief
from normtools.integrations.common import unshared
from normtools.layers.catalog import running_statistics
from normtools.layers.state import isolated, sandbox
from normtools.layers.trees import map_tensors, tensors

_ALIKE = 1e-3
Received = list[tuple[nn.Module, Moments]]


class TrainingBatches:
    """The trainer's loaders, combined as it combines them."""

    def __init__(self, trainer: Trainer) -> None:
        # The public train_dataloader gives the loaders, but not how they are combined.
        combined: Any = trainer.fit_loop._combined_loader
        if any(isinstance(loader, Iterator) for loader in combined.flattened):
            raise ArgumentError("the training data can be read only once; give the callback data of its own")
        self._combined = combined

    def __len__(self) -> int:
        return max(map(len, self._combined.flattened))

    def __iter__(self) -> Iterator[Any]:
        own = CombinedLoader(self._combined.iterables, self._combined._mode)
        own.flattened = [unshared(loader) for loader in self._combined.flattened]
        return (batch for batch, _, _ in iter(own))


def batch_transfer(trainer: Trainer, module: LightningModule) -> Callable[[Any, int], Any]:
    """The hooks of the module or the DataModule. They often ask whether this is training, and are told that it is."""
    modes = {each: each.training and not running_statistics(each) for each in module.modules()}

    def transfer(batch: Any, number: int) -> Any:
        with _as_in_training(trainer, modes):
            batch = trainer.precision_plugin.convert_input(map_tensors(torch.clone, batch))
            # Only this private method asks the DataModule or else the module, as the training loop does.
            batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
            return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    return transfer


@contextmanager
def _as_in_training(trainer: Trainer, modes: dict[nn.Module, bool]) -> Iterator[None]:
    stage, before = trainer.state.stage, {each: each.training for each in modes}
    try:
        trainer.state.stage = RunningStage.TRAINING
        for each, mode in modes.items():
            each.training = mode
        yield
    finally:
        trainer.state.stage = stage
        for each, mode in before.items():
            each.training = mode


class Call(NamedTuple):
    """How to run the module. With `by_step`, `forward` takes a batch and its number."""

    forward: Forward | None = None
    by_step: bool = False


def choose_call(module: LightningModule, batch: Any, is_training_batch: bool) -> Call:
    """The simplest call that gives every norm what `training_step` gives it, or else that step itself.

    A plain call is preferred since it can be split, and its outputs can be scored.
    """
    norms = {each for each in module.modules() if running_statistics(each)}
    calls = [Call()] if type(module).forward is not LightningModule.forward else []
    calls += [Call(_through(name)) for name, child in module.named_children() if norms & set(child.modules())]
    errors: list[Exception] = []
    with sandbox(module):

        def received(run: Callable[[], object]) -> Received | None:
            try:
                return _received(module, norms, run)
            except Exception as error:  # The module's own code, on a batch that may not suit this call.
                errors.append(error)
                return None

        # With manual optimisation, the step also changes the optimisers.
        steps = is_training_batch and module.automatic_optimization
        expected = received(lambda: training_step(module, (map_tensors(torch.clone, batch), 1))) if steps else None
        for call in calls:
            runner = ModelRunner(module, module.device, call.forward, False)
            found = received(lambda: runner(runner.adapt(0, batch)))  # noqa: B023
            if expected and found and _alike(found, expected):
                return call
            # A part of the module will only do if it is all that has norms.
            if not expected and found and (call.forward is None or len(calls) - (Call() in calls) == 1):
                return call
    if expected:
        return Call(training_step, by_step=True)
    if Call() in calls:
        return Call()  # Its own error says most.
    cause = f" ({brief(errors[0])})" if errors else ""
    raise ModelError(
        f"the module has no forward, and its training_step cannot stand in for one{cause}; "
        "give the callback forward=lambda module, batch: ..."
    )


def _through(child: str) -> Forward:
    def forward(module: LightningModule, batch: Any) -> Any:
        network = module.get_submodule(child)
        runner = ModelRunner(network, tensors(batch)[0].device, None, False)
        return runner(runner.adapt(0, batch))

    return forward


def training_step(module: Any, numbered: tuple[Any, int]) -> None:
    """Inside a sandbox. It logs nothing, and draws the same random numbers whenever it is given the same batch."""
    batch, number = numbered
    vars(module).update(log=_ignore, log_dict=_ignore)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(number)
    takes_number = len(inspect.signature(module.training_step).parameters) > 1
    module.training_step(*((batch, number) if takes_number else (batch,)))


def _ignore(*args: object, **kwargs: object) -> None:
    pass


def _received(module: nn.Module, norms: set[nn.Module], run: Callable[[], object]) -> Received:
    found: Received = []

    def note(norm: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].ndim > 1:
            found.append((norm, merge([measure(args[0])])))

    with isolated(module), ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.register_forward_pre_hook(note))
        run()
    return found


def _alike(first: Received, second: Received) -> bool:
    if [(norm, m.mean.shape) for norm, m in first] != [(norm, m.mean.shape) for norm, m in second]:
        return False
    return all(not b.finite() or gap(a, b) <= _ALIKE for (_, a), (_, b) in zip(first, second, strict=True))
