"""Run a LightningModule's training step inside a sandbox, without anything that it does besides its forwards."""

import inspect
import random
from contextvars import ContextVar
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from normtools.engine.communicator import is_out_of_memory
from normtools.errors import NormToolsError
from normtools.layers.catalog import running_statistics

ACTIONS = ("log", "log_dict", "manual_backward", "clip_gradients")
_TOGGLES = ("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer")
_CALLS = ContextVar("calls of norms", default=0)  # Steps in lockstep each have their own.


def training_step(module: Any, batch: Any, number: int) -> None:
    """It neither logs nor optimises, and draws the same random numbers for the same batch."""
    disarm(module)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(number)
    index = max(number, 1)  # Steps often log pictures at batch 0.
    try:
        module.on_train_batch_start(batch, index)  # It may prepare the batch in place.
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        module.training_step(*((batch, index) if takes_index else (batch,)))
    finally:
        for stub in vars(module).values():
            if isinstance(stub, MagicMock):
                stub.reset_mock()  # It would keep every argument.


def step_for_norms(module: Any, numbered: tuple[Any, int], calls: int) -> None:
    """Once the norms have had their usual `calls`, the rest of the step may fail, as a gradient penalty does."""
    if not isinstance(module.log, MagicMock):  # The first step of a pass. The sandbox removes the hooks.
        for norm in filter(running_statistics, module.modules()):
            norm.register_forward_hook(_count_call)
    _CALLS.set(0)
    try:
        training_step(module, *numbered)
    except Exception as error:
        if _CALLS.get() < calls or is_out_of_memory(error) or isinstance(error, NormToolsError):
            raise


def _count_call(*_: object) -> None:
    _CALLS.set(_CALLS.get() + 1)


def disarm(module: Any) -> None:
    """A sandbox restores the module, but not the objects that it drives."""
    if isinstance(module.log, MagicMock):
        return
    held = [name for name, value in vars(module).items() if isinstance(value, (Optimizer, LRScheduler))]
    vars(module).update({name: MagicMock() for name in (*held, *ACTIONS, *_TOGGLES)})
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
        self.lr_scheduler_configs = [MagicMock() for _ in trainer.lr_scheduler_configs]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
