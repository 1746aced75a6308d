"""Read and prepare batches as Lightning's training loop does."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normtools.data.order import in_random_order
from normtools.errors import ArgumentError
from normtools.integrations.loaders import is_indexed, unshared
from normtools.layers.catalog import running_statistics
from normtools.running.trees import map_tensors


class TrainingBatches:
    """The trainer's loaders, combined as it combines them."""

    def __init__(self, trainer: Any) -> None:
        # The public train_dataloader gives the loaders, but not how they are combined.
        self._combined = trainer.fit_loop._combined_loader
        loaders = self._combined.flattened
        self.is_indexed = all(map(is_indexed, loaders))
        # One loader after another would put all of the first ahead of the rest.
        mixed = self._combined._mode != "sequential" or len(loaders) == 1
        self.in_random_order = mixed and all(map(in_random_order, loaders))

    def __len__(self) -> int:
        return max(map(len, self._combined.flattened))

    def __iter__(self) -> Iterator[Any]:
        if any(isinstance(loader, Iterator) for loader in self._combined.flattened):
            raise ArgumentError("the training data can be read only once; give the callback data of its own")
        own = type(self._combined)(self._combined.iterables, self._combined._mode)
        own.flattened = [unshared(loader) for loader in self._combined.flattened]
        return (batch for batch, _, _ in iter(own))


class BatchTransfer:
    """Applies the batch-transfer hooks of the module or the DataModule, which often ask whether this is training."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._training_modes: dict[nn.Module, bool] = {}
        self._trains_on_tensors = False

    def note_first_step(self, batch: Any) -> None:
        if not self._training_modes:
            modules = self._trainer.lightning_module.modules()
            self._training_modes = {each: each.training and not running_statistics(each) for each in modules}
            self._trains_on_tensors = isinstance(batch, Tensor)

    def __call__(self, batch: Any, training: bool) -> Any:
        if isinstance(batch, Tensor) and not self._trains_on_tensors:  # Not a batch that the hooks were written for.
            return batch
        trainer = self._trainer
        stage, modes = trainer.state.stage, {each: each.training for each in self._training_modes}
        try:
            setattr(trainer, "training" if training else "validating", True)
            for each, mode in self._training_modes.items():
                each.training = mode and training
            batch = trainer.precision_plugin.convert_input(map_tensors(torch.clone, batch))
            # Only this private method asks the DataModule or else the module, as the training loop does.
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
            return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        finally:
            trainer.state.stage = stage
            for each, mode in modes.items():
                each.training = mode
