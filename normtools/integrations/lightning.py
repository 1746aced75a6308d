"""Recalibration inside a Lightning Trainer. Needs the `lightning` extra."""

from typing import Any, Literal

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from normtools.calibration.recalibration import recalibrate
from normtools.errors import ArgumentError
from normtools.reports.calibration import CalibrationReport

__all__ = ["RecalibrateCallback"]


class RecalibrateCallback(Callback):
    """Recalibrates the module, on all ranks together and in the trainer's precision.

    Args:
        data: Default: the trainer's training loader.
        when: `validation` runs before each validation during fitting, so that metrics and checkpoints see the
            new statistics. `end` runs once after training; save a checkpoint afterwards to keep them.
        **options: Passed to `normtools.recalibrate`.

    Attributes:
        report: The latest result.
    """

    def __init__(self, data: Any = None, *, when: Literal["end", "validation"] = "end", **options: Any) -> None:
        if when not in ("end", "validation"):
            raise ArgumentError(f"when is {when!r}; choose 'end' or 'validation'")
        self._data, self._when, self._options = data, when, options
        self.report: CalibrationReport | None = None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._when == "validation" and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._run(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._when == "end" or self.report is None:
            self._run(trainer, pl_module)

    def _run(self, trainer: Trainer, module: LightningModule) -> None:
        data = self._data
        if data is None:
            data = trainer.train_dataloader
            # A loader with persistent workers has one iterator, which training may be in the middle of.
            if getattr(data, "persistent_workers", False) and not trainer.is_last_batch:
                raise ArgumentError(
                    "the training loader has persistent workers and is in use; give the callback its own data"
                )
        options: dict[str, Any] = {"distributed": trainer.world_size > 1 and dist.is_initialized()} | self._options
        with trainer.precision_plugin.forward_context():
            self.report = recalibrate(module, data, **options)
