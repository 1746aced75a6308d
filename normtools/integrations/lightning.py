"""Recalibration and monitoring inside a Lightning Trainer. Needs the `lightning` extra, or `pytorch_lightning`."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

import torch.distributed as dist

from normtools.data.samples import require_positive
from normtools.integrations.lightning_batches import BatchTransfer, TrainingBatches
from normtools.integrations.recalibrator import Recalibrator, TrainerParts, check_arguments
from normtools.integrations.results import LatestResult, weights_digest
from normtools.integrations.run_monitor import RunMonitor
from normtools.layers.catalog import statistics_keys
from normtools.layers.walk import Patterns, derives_from
from normtools.reports.calibration import CalibrationReport
from normtools.reports.monitoring import MonitorReport
from normtools.running.sandbox import sandbox

# The two packages have separate classes, and either's Trainer takes these callbacks. So classes are matched by name.
if TYPE_CHECKING or find_spec("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    from pytorch_lightning import Callback, LightningModule, Trainer

__all__ = ["MonitorCallback", "RecalibrateCallback"]


class RecalibrateCallback(Callback):
    """Recalibrates the weights that are validated and saved, on all ranks together and in the trainer's precision.

    It watches real steps to give the norms what training gives them. What cannot work fails after the first step.

    Args:
        data: Batches as the training loader gives them. Default: the training data, with `keep=0`.
        when: `validation` runs before each validation and checkpoint during fitting, so that those see the new
            statistics. `end` runs once after training; save a checkpoint afterwards to keep them.
        **options: Passed to `normtools.recalibrate`. `forward` gets batches after the batch-transfer hooks.

    Attributes:
        report: The latest result.
    """

    def __init__(self, data: Any = None, *, when: Literal["end", "validation"] = "end", **options: Any) -> None:
        check_arguments(data, when, options)
        self._data, self._when, self._options = data, when, options
        self._recalibrator: Recalibrator | None = None  # While fitting.
        self._transfer: BatchTransfer | None = None
        self._final = LatestResult()
        self._due = self._ended = False
        self.report: CalibrationReport | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recalibrator": None, "_transfer": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Move this callback after those that average weights, and before those that save them."""
        others = [callback for callback in trainer.callbacks if callback is not self]  # type: ignore[attr-defined]
        trainer.callbacks = sorted([*others, self], key=lambda each: derives_from(each, "Checkpoint"))  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader, self._transfer = TrainingBatches(trainer), BatchTransfer(trainer)
        precision = trainer.precision_plugin.forward_context
        parts = TrainerParts(loader, loader.is_indexed, _is_distributed(trainer), self._transfer, precision)
        self._recalibrator = Recalibrator(pl_module, self._data, self._options, parts)
        self._ended, self.report = False, None
        self._catch_weights_only(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recalibrator:
            self._recalibrator.before_epoch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._recalibrator and self._transfer:
            self._transfer.note_first_step(batch)
            self._recalibrator.before_step(batch)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._recalibrator:
            self._recalibrator.after_step()

    # A module may use the statistics in any of its validation hooks, and averaged weights may be swapped in at any.
    # So each is followed up, and recalibrates if the weights have changed.
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = self._when == "validation" and not trainer.sanity_checking
        if self._ended:
            self._final.remember(pl_module)
        elif self._due and not _has_callback(trainer, "WeightAveraging"):
            self._update(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._ended:  # Averaging swaps the same weights in again, with the statistics that it had kept.
            self._final.restore(pl_module, distributed=False)
        elif self._due:
            self._update(trainer, pl_module)

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._due:
            self._update(trainer, pl_module)
        self._due = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Recalibrate after the last epoch, since callbacks that come before this one may export in on_train_end."""
        averages = _has_callback(trainer, "WeightAveraging", "StochasticWeightAveraging")
        if _is_last_epoch(trainer) and not averages and not isinstance(self._data, Iterator):
            self._update(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update(trainer, pl_module)
        self._ended = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(self._data, Iterator):  # The module's on_train_end comes after ours.
            self._update(trainer, pl_module)
        self._stop(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop(trainer)  # A checkpoint may follow, on this rank alone.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Give the checkpoint statistics for its weights, which under weight averaging are not the module's."""
        saved = checkpoint["state_dict"]
        if self._ended:
            own = pl_module.state_dict()
            statistics = {key: own[key] for key in statistics_keys(pl_module, own)}
            if weights_digest(saved, statistics) != weights_digest(own, statistics):
                return
        elif self._recalibrator and self._when == "validation":
            if not _has_callback(trainer, "WeightAveraging"):  # The module's own hook may save parts of it.
                self._update(trainer, pl_module)
            if not self._recalibrator.latest.belongs_to(saved, _is_distributed(trainer)):
                with sandbox(pl_module):
                    pl_module.load_state_dict(saved, strict=False)
                    self._update(trainer, pl_module)
            statistics = self._recalibrator.latest.statistics
        else:
            return
        saved.update({key: t.to(saved[key]) for key, t in statistics.items() if key in saved})

    def _catch_weights_only(self, trainer: Trainer, module: LightningModule) -> None:
        """Intercept checkpoints saved with `weights_only`, which Lightning shows its strategy but not callbacks."""
        save = trainer.strategy.save_checkpoint

        def save_checkpoint(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            if self._recalibrator and "callbacks" not in checkpoint and "state_dict" in checkpoint:
                self.on_save_checkpoint(trainer, module, checkpoint)
            save(checkpoint, *args, **kwargs)

        vars(trainer.strategy)["save_checkpoint"] = save_checkpoint

    def _stop(self, trainer: Trainer) -> None:
        if self._recalibrator:
            self._recalibrator.stop_watching()
        self._recalibrator = self._transfer = None
        vars(trainer.strategy).pop("save_checkpoint", None)

    def _update(self, trainer: Trainer, module: LightningModule) -> None:
        if self._recalibrator:
            device = trainer.strategy.root_device  # After fitting, the module is back on the CPU.
            self._recalibrator.update(device=None if module.device == device else device)
            self.report = self._recalibrator.report


def _is_distributed(trainer: Trainer) -> bool:
    return trainer.world_size > 1 and dist.is_initialized()


def _has_callback(trainer: Trainer, *classes: str) -> bool:
    return any(derives_from(each, name) for each in trainer.callbacks for name in classes)  # type: ignore[attr-defined]


def _is_last_epoch(trainer: Trainer) -> bool:
    out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
    return trainer.should_stop or out_of_steps or trainer.current_epoch + 1 == trainer.max_epochs


class MonitorCallback(Callback):
    """Runs `normtools.monitor` during fitting, writes to the trainer's loggers, and warns of each kind of finding.

    Args:
        guard: Like `layers`, as for `normtools.monitor`.
        every: Log every so many steps. Default: the trainer's `log_every_n_steps`.
        per_layer: Log every layer, and not only the worst.
    """

    def __init__(
        self, *, guard: bool = False, layers: Patterns = None, every: int | None = None, per_layer: bool = False
    ) -> None:
        require_positive("every", every)
        self._monitor, self._every, self._logged = RunMonitor(guard, layers, per_layer), every, 0

    @property
    def report(self) -> MonitorReport | None:
        """What this rank has seen so far. None before fitting."""
        return self._monitor.report

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.start(pl_module)
        self._logged = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._monitor.set_step(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        every = self._every or trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step - self._logged >= every:
            self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitor.stop()
        if trainer.global_step > self._logged:
            self._log(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._monitor.stop()

    def _log(self, trainer: Trainer) -> None:
        self._logged, scalars = trainer.global_step, self._monitor.scalars(tell=trainer.is_global_zero)
        for logger in trainer.loggers if scalars else ():
            logger.log_metrics(scalars, trainer.global_step - 1)
