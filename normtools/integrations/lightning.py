"""Recalibration and monitoring inside a Lightning Trainer. Needs the `lightning` extra."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from normtools.data.samples import require_positive
from normtools.errors import ArgumentError
from normtools.integrations.common import Batches, Recalibrator, Watcher, is_lazy
from normtools.integrations.lightning_steps import Call, TrainingBatches, batch_transfer, choose_call
from normtools.layers.process import same_random_state
from normtools.layers.state import sandbox
from normtools.layers.walk import Patterns
from normtools.reports.calibration import CalibrationReport
from normtools.reports.monitoring import MonitorReport

__all__ = ["MonitorCallback", "RecalibrateCallback"]

_BY_STEP = "The module was run through its training_step, since no plain call gives its norms the same inputs."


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
        self._transfer: Callable[[Any, int], Any] | None = None
        self._call: Call | None = None
        self._fitting = self._due = self._ended = False
        self.report: CalibrationReport | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transfer": None, "_call": None, "_fitting": False}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Come after the callbacks that average weights, and before those that save them."""
        others = [callback for callback in trainer.callbacks if callback is not self]  # type: ignore[attr-defined]
        trainer.callbacks = sorted([*others, self], key=lambda each: isinstance(each, Checkpoint))  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._transfer, self._call, self._ended, self.report = batch_transfer(trainer, pl_module), None, False, None
        self._recalibrator.forget()
        if not isinstance(self._data, Iterator) and not is_lazy(pl_module):
            with trainer.precision_plugin.forward_context():
                data, options = self._plan(trainer, pl_module)
                self._recalibrator.try_out(pl_module, data, **options)
        self._fitting = True

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._due = self._when == "validation" and self._fitting and not trainer.sanity_checking

    def on_validation_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        # Only now has everything that swaps in averaged weights done so, the module's own hooks too.
        if self._due:
            self._due = False
            self._update(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._update(trainer, pl_module)
        self._ended = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fitting and not isinstance(self._data, Iterator):  # The module's on_train_end comes after ours.
            self._update(trainer, pl_module)
        self._fitting = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._fitting = False  # A checkpoint may follow, on this rank alone.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """With weight averaging, a checkpoint holds other tensors than the module does."""
        if not (self._ended or (self._fitting and self._when == "validation")):
            return
        saved = checkpoint["state_dict"]
        if not self._recalibrator.is_current(saved, self._fitting and _is_distributed(trainer)):
            if not self._fitting or isinstance(self._data, Iterator):
                return
            with sandbox(pl_module):
                pl_module.load_state_dict(saved, strict=False)
                self._run(trainer, pl_module)
        saved.update({key: t.to(saved[key]) for key, t in self._recalibrator.statistics.items() if key in saved})

    def _update(self, trainer: Trainer, module: LightningModule) -> None:
        if not self._recalibrator.restore(module, _is_distributed(trainer)):
            self._run(trainer, module)

    def _run(self, trainer: Trainer, module: LightningModule) -> None:
        with trainer.precision_plugin.forward_context():
            data, options = self._plan(trainer, module)
            self._recalibrator.run(module, data, [_BY_STEP] if self._call and self._call.by_step else [], **options)
        self.report = self._recalibrator.report

    def _plan(self, trainer: Trainer, module: LightningModule) -> tuple[Batches, dict[str, Any]]:
        """The batches, and the options that go with them."""
        given, transfer = self._recalibrator.options, self._transfer
        options: dict[str, Any] = {"distributed": _is_distributed(trainer)}
        if module.device != trainer.strategy.root_device and "device" not in given:  # After fitting.
            options["device"] = trainer.strategy.root_device
        with same_random_state():
            data = TrainingBatches(trainer) if self._data is None else self._data
            if isinstance(data, Iterator):  # Looking at a batch must not use it up.
                first = next(data, None)
                data = data if first is None else itertools.chain([first], data)
            else:
                first = next(iter(Batches(data)), None)
            # Bare tensors of the user's own are the network's inputs, unless training has such batches too.
            if self._data is not None and isinstance(first, Tensor) and not _trains_on_tensors(trainer):
                transfer = None
            if self._call is None:
                self._call = Call(given.get("forward"))
                if self._call.forward is None and first is not None:
                    self._call = choose_call(module, transfer(first, 0) if transfer else first, transfer is not None)
        if not (given.get("validate") is None or callable(given["validate"])) and self._transfer:
            options["validate"] = Batches(given["validate"], self._transfer)
        options["forward"] = self._call.forward
        if not self._call.by_step or transfer is None:
            return Batches(data, transfer), options
        if given.get("keep") == "auto" or "validate" in options:
            raise ArgumentError(
                "the module runs only through its training_step, which gives no outputs to score; "
                "give the callback forward=lambda module, batch: ..."
            )
        if callable(mask := given.get("mask")):
            options["mask"] = lambda numbered: mask(numbered[0])
        # Steps often log pictures at batch 0.
        return Batches(data, lambda batch, number: (transfer(batch, number), number + 1)), options


def _is_distributed(trainer: Trainer) -> bool:
    return trainer.world_size > 1 and dist.is_initialized()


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
