"""Recalibration and monitoring inside transformers' Trainer. Needs the `transformers` extra."""

import traceback
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainerCallback

from normtools.data.samples import Samples
from normtools.integrations.loaders import Batches, is_indexed
from normtools.integrations.recalibrator import Recalibrator, TrainerParts, check_arguments
from normtools.integrations.run_monitor import RunMonitor
from normtools.layers.adapters import keep_statistics_in_adapters
from normtools.layers.walk import Patterns
from normtools.reports.calibration import CalibrationReport
from normtools.reports.monitoring import MonitorReport
from normtools.running.process import same_random_state
from normtools.running.trees import tensors

__all__ = ["MonitorCallback", "RecalibrateCallback"]


class RecalibrateCallback(TrainerCallback):  # type: ignore[misc]
    """Recalibrates the model, on all ranks together and in the trainer's precision.

    It watches real steps to give the norms what training gives them. What cannot work fails after the first step.
    A PEFT adapter is saved with the statistics.

    Args:
        data: A Dataset is batched with the trainer's collator. Default: the training data, with `keep=0`.
        when: `validation` runs before each evaluation and checkpoint, so that those see the new statistics.
            `end` runs once after training; call `trainer.save_model()` afterwards to keep them.
        **options: Passed to `normtools.recalibrate`.

    Attributes:
        report: The latest result.
    """

    def __init__(self, data: Any = None, *, when: Literal["end", "validation"] = "end", **options: Any) -> None:
        check_arguments(data, when, options)
        self._data, self._when, self._options = data, when, options
        self._recalibrator: Recalibrator | None = None  # While training.
        self._first_batch: Any = None
        self.report: CalibrationReport | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recalibrator": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _move(self, first=False)  # Others may ask for an evaluation, or change the weights for it.
        if self._recalibrator:  # Callbacks are not told of an error that ends a run.
            self._recalibrator.stop_watching()
        loader, data = given["train_dataloader"], self._data
        with same_random_state():
            if data is not None and _holds_rows(data, loader.dataset):
                data = DataLoader(data, args.per_device_train_batch_size, collate_fn=loader.collate_fn)
        distributed = args.world_size > 1 and dist.is_initialized()
        parts = TrainerParts(loader, is_indexed(loader), distributed, is_transformers=True)
        self._recalibrator, self.report = Recalibrator(given["model"], data, self._options, parts), None
        keep_statistics_in_adapters(given["model"])

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._recalibrator:
            self._recalibrator.before_epoch()
        # Callbacks are not shown batches, but a copy of the loader draws the same first one from the same random state.
        if state.global_step == 0 and is_indexed(given["train_dataloader"]):
            with same_random_state():
                self._first_batch = next(iter(Batches(given["train_dataloader"])), None)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._recalibrator:
            self._recalibrator.before_step(self._first_batch)
        self._first_batch = None

    def on_substep_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Treat each batch of an accumulated step as a step."""
        if self._recalibrator:
            self._recalibrator.after_step()
            self._recalibrator.before_step(None)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._recalibrator:
            self._recalibrator.after_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._when == "validation" and (control.should_evaluate or control.should_save):
            self._update()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.on_step_end(args, state, control, **given)
        # Other callbacks may export the model in their on_train_end, which comes before ours.
        if control.should_training_stop and not (args.load_best_model_at_end or isinstance(self._data, Iterator)):
            self._update()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._update()
        self._recalibrator = None

    def _update(self) -> None:
        if self._recalibrator:
            self._recalibrator.update()
            self.report = self._recalibrator.report


def _holds_rows(data: Any, training: Any) -> bool:
    """Return True if the data has samples as a Trainer's dataset does, rather than batches."""
    is_dataset = isinstance(data, Dataset) or hasattr(data, "column_names")
    if isinstance(data, Samples) or not (is_dataset or isinstance(data, list)):
        return False
    row = next(iter(data), None)
    if is_dataset or not isinstance(row, Mapping):
        return isinstance(row, Mapping)
    return [t.ndim for t in tensors(row)][:1] == [t.ndim for t in tensors(next(iter(training), None))][:1]


class MonitorCallback(TrainerCallback):  # type: ignore[misc]
    """Runs `normtools.monitor` during training, adds to the trainer's logs, and warns of each kind of finding.

    Args:
        guard: Like `layers`, as for `normtools.monitor`.
        per_layer: Log every layer, and not only the worst.
    """

    def __init__(self, *, guard: bool = False, layers: Patterns = None, per_layer: bool = False) -> None:
        self._monitor = RunMonitor(guard, layers, per_layer)

    @property
    def report(self) -> MonitorReport | None:
        """What this rank has seen so far. None before training."""
        return self._monitor.report

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _move(self, first=True)  # The loggers are callbacks too, and must find our values in the logs.
        self._monitor.start(given["model"])

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._monitor.set_step(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **given: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            scalars = self._monitor.scalars(tell=state.is_world_process_zero)
            logs.update(scalars)
            state.log_history[-1].update(scalars)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._monitor.stop()


def _move(callback: object, first: bool) -> None:
    """Move a callback to one end of the trainer's list. It is not given its Trainer, but is called by it."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    if handler := next((caller.callback_handler for caller in callers if isinstance(caller, Trainer)), None):
        others = [each for each in handler.callbacks if each is not callback]
        if len(others) < len(handler.callbacks):
            handler.callbacks = [callback, *others] if first else [*others, callback]
