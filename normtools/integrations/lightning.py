"""Recalibration and monitoring inside a Lightning Trainer. Needs the `lightning` extra."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from normtools.data.samples import require_positive
from normtools.data.source import own_dataset
from normtools.errors import ArgumentError, ModelError, brief, warn
from normtools.formats.keys import STATISTICS
from normtools.integrations.lightning_batches import TrainingBatches, Transfer, batch_transfer
from normtools.integrations.lightning_calls import UNCHECKED, Call, choose_call, prepares_by_itself
from normtools.integrations.loaders import Batches
from normtools.integrations.recalibrator import Recalibrator, is_distributed, is_lazy, weights_digest
from normtools.integrations.watcher import Watcher
from normtools.layers.state import sandbox
from normtools.layers.walk import Patterns, derives_from
from normtools.reports.calibration import CalibrationReport
from normtools.reports.monitoring import MonitorReport

__all__ = ["MonitorCallback", "RecalibrateCallback"]


class RecalibrateCallback(Callback):
    """Recalibrates the weights that are validated and saved, on all ranks together and in the trainer's precision.

    Batches go through the batch-transfer hooks. When fitting starts, it tries two of them on a scratch copy.

    Args:
        data: Default: the trainer's training loaders.
        when: `validation` runs before each validation and checkpoint during fitting, so that those see the new
            statistics. `end` runs once after training; save a checkpoint afterwards to keep them.
        **options: Passed to `normtools.recalibrate`.

    Attributes:
        report: The latest result.
    """

    def __init__(self, data: Any = None, *, when: Literal["end", "validation"] = "end", **options: Any) -> None:
        self._recalibrator = Recalibrator(data, when, options)
        self._data, self._when = data, when
        self._transfer: Transfer | None = None
        self._call: Call | None = None
        self._fitting = self._tried = self._due = self._ended = False
        self.report: CalibrationReport | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transfer": None, "_call": None, "_fitting": False}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Come after the callbacks that average weights, and before those that save them."""
        others = [callback for callback in trainer.callbacks if callback is not self]  # type: ignore[attr-defined]
        trainer.callbacks = sorted([*others, self], key=lambda each: isinstance(each, Checkpoint))  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._transfer = batch_transfer(trainer, pl_module, True)
        self._call, self._ended, self.report = None, False, None
        self._recalibrator.begin(pl_module)
        self._fitting, self._tried = True, False
        self._catch_weights_only(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._tried:  # Not before, since the module's own hooks may still be setting it up.
            return
        self._tried, self._transfer = True, batch_transfer(trainer, pl_module, True)
        if not isinstance(self._data, Iterator) and not is_lazy(pl_module):
            with trainer.precision_plugin.forward_context():
                data, options = self._plan(trainer, pl_module)
                self._recalibrator.try_out(pl_module, data, **options)
        if self._call and self._call.note == UNCHECKED and trainer.is_global_zero:
            warn(UNCHECKED)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._recalibrator.note_modes()

    # A module may use the statistics in any of its validation hooks, and averaged weights may be swapped in at any.
    # So each is followed up, and recalibrates if the weights have changed.
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = self._when == "validation" and self._fitting and not trainer.sanity_checking
        if self._ended:
            self._recalibrator.remember(pl_module)
        elif self._due and not _has_callback(trainer, "WeightAveraging"):
            self._update(trainer, pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._ended:  # Averaging swaps the same weights in again, with the statistics that it had kept.
            self._recalibrator.restore(pl_module, distributed=False)
        elif self._due:
            self._update(trainer, pl_module)

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._due:
            self._update(trainer, pl_module)
        self._due = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """After the last epoch, since other callbacks may export the model in their on_train_end, before ours."""
        averages = _has_callback(trainer, "WeightAveraging", "StochasticWeightAveraging")
        if _is_last_epoch(trainer) and not averages and not isinstance(self._data, Iterator):
            self._update(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update(trainer, pl_module)
        self._ended = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not isinstance(self._data, Iterator):  # The module's on_train_end comes after ours.
            self._update(trainer, pl_module)
        self._stop(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop(trainer)  # A checkpoint may follow, on this rank alone.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """With weight averaging, a checkpoint holds other tensors than the module does."""
        saved = checkpoint["state_dict"]
        if self._ended:
            own = pl_module.state_dict()
            statistics = {key: t for key, t in own.items() if key.endswith(STATISTICS)}
            if weights_digest(saved) != weights_digest(own):
                return
        elif self._fitting and self._when == "validation":
            if not _has_callback(trainer, "WeightAveraging"):  # The module's own hook may save parts of it.
                self._update(trainer, pl_module)
            if not self._recalibrator.is_current(saved, is_distributed(trainer.world_size)):
                with sandbox(pl_module):
                    pl_module.load_state_dict(saved, strict=False)
                    self._run(trainer, pl_module)
            statistics = self._recalibrator.statistics
        else:
            return
        saved.update({key: t.to(saved[key]) for key, t in statistics.items() if key in saved})

    def _catch_weights_only(self, trainer: Trainer, module: LightningModule) -> None:
        """Lightning shows callbacks no checkpoint that is saved with `weights_only`, but its strategy gets each."""
        save = trainer.strategy.save_checkpoint

        def save_checkpoint(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            if self._fitting and "callbacks" not in checkpoint and "state_dict" in checkpoint:
                self.on_save_checkpoint(trainer, module, checkpoint)
            save(checkpoint, *args, **kwargs)

        vars(trainer.strategy)["save_checkpoint"] = save_checkpoint

    def _stop(self, trainer: Trainer) -> None:
        self._fitting = False
        vars(trainer.strategy).pop("save_checkpoint", None)

    def _update(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._recalibrator.restore(module, is_distributed(trainer.world_size)):
            self._run(trainer, module)

    def _run(self, trainer: Trainer, module: LightningModule) -> None:
        with trainer.precision_plugin.forward_context():
            data, options = self._plan(trainer, module)
            call = self._call or Call()
            self._recalibrator.run(module, data, [call.note] if call.note else [], call.faithful, **options)
        self.report = self._recalibrator.report

    def _plan(self, trainer: Trainer, module: LightningModule) -> tuple[Batches, dict[str, Any]]:
        """The batches, and the options that go with them."""
        given = self._recalibrator.options
        options: dict[str, Any] = {"distributed": is_distributed(trainer.world_size)}
        if module.device != trainer.strategy.root_device and "device" not in given:  # After fitting.
            options["device"] = trainer.strategy.root_device
        data = TrainingBatches(trainer) if self._data is None else self._data
        if self._call is None or given.get("forward") is None:  # What a step does may change with the epoch.
            with sandbox(module):  # Hooks and steps may count, or draw random numbers.
                if isinstance(data, Iterator):  # Looking at a batch must not use it up.
                    first = next(data, None)
                    data = data if first is None else itertools.chain([first], data)
                else:
                    first = next(iter(Batches(data)), None)
                self._call = self._choose(trainer, module, first)
        transfer = self._transfer
        if self._has_labelled_data and own_dataset(given["validate"]) is None:
            options["validate"] = Batches(given["validate"], transfer and batch_transfer(trainer, module, False))
        options["forward"] = self._call.forward
        if not self._call.by_step or transfer is None:
            return Batches(data, transfer), options
        if callable(mask := given.get("mask")):
            options["mask"] = lambda numbered: mask(numbered[0])
        return Batches(data, lambda batch, number: (transfer(batch, number), number)), options

    @property
    def _has_labelled_data(self) -> bool:
        validate = self._recalibrator.options.get("validate")
        return not (validate is None or callable(validate))

    def _choose(self, trainer: Trainer, module: LightningModule, first: Any) -> Call:
        """Once training is under way, a call that no longer fits is better than none."""
        try:
            return self._settle(trainer, module, first)
        except (ArgumentError, ModelError):
            if self._call is None:
                raise
            return self._call if self._call.by_step else self._call.as_stand_in()

    def _settle(self, trainer: Trainer, module: LightningModule, first: Any) -> Call:
        """Choose the call, and drop the batch-transfer hooks where they are not meant for the data."""
        forward, own, batch = self._recalibrator.options.get("forward"), self._data is not None, first
        if first is None:
            return Call(forward)
        # Our datasets give the network's inputs. So do bare tensors, unless training has such batches too.
        if own_dataset(self._data) is not None or (
            own and isinstance(first, Tensor) and not _trains_on_tensors(trainer)
        ):
            self._transfer = None
        try:
            batch = self._transfer(first, 0) if self._transfer else first
        except (ValueError, TypeError, LookupError) as error:
            if not own:
                raise
            self._transfer = None
            warn(f"the batch-transfer hooks fail on the callback's data ({brief(error)}), so it is used as it is")
        if forward is None:
            needs_outputs = self._recalibrator.options.get("keep") == "auto" or self._has_labelled_data
            call = choose_call(module, batch, self._transfer is not None, needs_outputs)
            if call.by_step and needs_outputs:
                raise ArgumentError(
                    "the module runs only through its training_step, which gives no outputs to score; "
                    "give the callback forward=lambda module, batch: ..."
                )
            return call
        if self._transfer and prepares_by_itself(module, forward, first, batch):
            self._transfer = None
        return Call(forward)


def _has_callback(trainer: Trainer, *classes: str) -> bool:
    """By name, since older versions of Lightning lack some."""
    return any(derives_from(each, name) for each in trainer.callbacks for name in classes)  # type: ignore[attr-defined]


def _is_last_epoch(trainer: Trainer) -> bool:
    out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
    return trainer.should_stop or out_of_steps or trainer.current_epoch + 1 == trainer.max_epochs


def _trains_on_tensors(trainer: Trainer) -> bool:
    try:
        return isinstance(next(iter(TrainingBatches(trainer)), None), Tensor)
    except ArgumentError:
        return False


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
        self._watcher, self._every, self._logged = Watcher(guard, layers, per_layer), every, 0

    @property
    def report(self) -> MonitorReport | None:
        """What this rank has seen so far. None before fitting."""
        return self._watcher.report

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watcher.start(pl_module)
        self._logged = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._watcher.set_step(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        every = self._every or trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and trainer.global_step - self._logged >= every:
            self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watcher.stop()
        if trainer.global_step > self._logged:
            self._log(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._watcher.stop()

    def _log(self, trainer: Trainer) -> None:
        self._logged, scalars = trainer.global_step, self._watcher.scalars(tell=trainer.is_global_zero)
        for logger in trainer.loggers if scalars else ():
            logger.log_metrics(scalars, trainer.global_step - 1)
