"""Read and prepare batches as Lightning's training loop does."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from normtools.data.order import in_random_order
from normtools.errors import ArgumentError
from normtools.integrations.loaders import is_generator, unshared
from normtools.layers.catalog import running_statistics
from normtools.layers.trees import map_tensors

Transfer = Callable[[Any, int], Any]


class TrainingBatches:
    """The trainer's loaders, combined as it combines them."""

    def __init__(self, trainer: Trainer) -> None:
        # The public train_dataloader gives the loaders, but not how they are combined.
        combined: Any = trainer.fit_loop._combined_loader
        if any(isinstance(loader, Iterator) for loader in combined.flattened):
            raise ArgumentError("the training data can be read only once; give the callback data of its own")
        self._combined = combined
        # One loader after another would put all of the first ahead of the rest.
        mixed = combined._mode != "sequential" or len(combined.flattened) == 1
        self.in_random_order = mixed and all(map(in_random_order, combined.flattened))

    def __len__(self) -> int:
        return max(map(len, self._combined.flattened))

    def __iter__(self) -> Iterator[Any]:
        own = CombinedLoader(self._combined.iterables, self._combined._mode)
        own.flattened = [unshared(loader) for loader in self._combined.flattened]
        return (batch for batch, _, _ in iter(own))


def batch_transfer(trainer: Trainer, module: LightningModule, training: bool) -> Transfer:
    """The hooks of the module or the DataModule. They often ask whether this is training."""
    modes = {each: training and each.training and not running_statistics(each) for each in module.modules()}
    stage = RunningStage.TRAINING if training else RunningStage.VALIDATING

    held = getattr(trainer.datamodule, "__dict__", {})  # type: ignore[attr-defined]
    generators = {name: copy.deepcopy(value) for name, value in held.items() if is_generator(value)}

    def transfer(batch: Any, number: int) -> Any:
        with _in_stage(trainer, stage, modes), _replaced(held, generators):
            batch = trainer.precision_plugin.convert_input(map_tensors(torch.clone, batch))
            # Only this private method asks the DataModule or else the module, as the training loop does.
            batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
            return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    return transfer


@contextmanager
def _replaced(attributes: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    before = {name: attributes[name] for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        attributes.update(before)


@contextmanager
def _in_stage(trainer: Trainer, stage: RunningStage, modes: dict[nn.Module, bool]) -> Iterator[None]:
    current, before = trainer.state.stage, {each: each.training for each in modes}
    try:
        trainer.state.stage = stage
        for each, mode in modes.items():
            each.training = mode
        yield
    finally:
        trainer.state.stage = current
        for each, mode in before.items():
            each.training = mode
