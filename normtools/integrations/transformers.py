"""Recalibration and monitoring inside transformers' Trainer. Needs the `transformers` extra."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from normtools.data.samples import Samples
from normtools.integrations.common import Batches, Recalibrator, Watcher, is_lazy
from normtools.layers.adapters import keep_statistics_in_adapters
from normtools.layers.process import same_random_state
from normtools.layers.walk import Patterns
from normtools.reports.calibration import CalibrationReport
from normtools.reports.monitoring import MonitorReport

__all__ = ["MonitorCallback", "RecalibrateCallback"]


class RecalibrateCallback(TrainerCallback):  # type: ignore[misc]
    """Recalibrates the model, on all ranks together and in the trainer's precision.

    When training starts, it tries two batches on a scratch copy. A PEFT adapter is saved with the statistics.

    Args:
        data: Default: the trainer's training loader. A Dataset is batched with the trainer's collator.
        when: `validation` runs before each evaluation and checkpoint, so that those see the new statistics.
            `end` runs once after training; call `trainer.save_model()` afterwards to keep them.
        **options: Passed to `normtools.recalibrate`.

    Attributes:
        report: The latest result.
    """

    def __init__(self, data: Any = None, *, when: Literal["end", "validation"] = "end", **options: Any) -> None:
        self._recalibrator = Recalibrator(data, when, options)
        self._data, self._when = data, when
        self.report: CalibrationReport | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _move(self, first=False)  # Others may ask for an evaluation, or change the weights for it.
        self._recalibrator.forget()
        if not isinstance(self._data, Iterator) and not is_lazy(given["model"]):
            self._recalibrator.try_out(given["model"], self._batches(args, given), distributed=_is_distributed(args))
        keep_statistics_in_adapters(given["model"])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._when == "validation" and (control.should_evaluate or control.should_save):
            self._update(args, given)

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._update(args, given)

    def _update(self, args: Any, given: dict[str, Any]) -> None:
        model, distributed = given["model"], _is_distributed(args)
        if not self._recalibrator.restore(model, distributed):
            self._recalibrator.run(model, self._batches(args, given), distributed=distributed)
            self.report = self._recalibrator.report

    def _batches(self, args: Any, given: dict[str, Any]) -> Batches:
        loader = given["train_dataloader"]
        if self._data is None:
            return Batches(loader)
        is_rows = isinstance(self._data, Dataset) or hasattr(self._data, "column_names")
        if is_rows and not isinstance(self._data, Samples):
            with same_random_state():
                if isinstance(next(iter(self._data), None), Mapping):
                    size = args.per_device_train_batch_size
                    return Batches(DataLoader(self._data, size, collate_fn=loader.collate_fn))
        return Batches(self._data)


def _is_distributed(args: Any) -> bool:
    return bool(args.world_size > 1) and dist.is_initialized()


class MonitorCallback(TrainerCallback):  # type: ignore[misc]
    """Runs `normtools.monitor` during training, adds to the trainer's logs, and warns of each kind of finding.

    Args:
        guard: Like `layers`, as for `normtools.monitor`.
        per_layer: Log every layer, and not only the worst.
    """

    def __init__(self, *, guard: bool = False, layers: Patterns = None, per_layer: bool = False) -> None:
        self._watcher = Watcher(guard, layers, per_layer)

    @property
    def report(self) -> MonitorReport | None:
        """What this rank has seen so far. None before training."""
        return self._watcher.report

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _move(self, first=True)  # The loggers are callbacks too, and must find our values in the logs.
        self._watcher.start(given["model"])

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._watcher.set_step(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **given: Any) -> None:
        if "loss" in logs or "train_loss" in logs:
            scalars = self._watcher.scalars(tell=state.is_world_process_zero)
            logs.update(scalars)
            state.log_history[-1].update(scalars)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._watcher.stop()


def _move(callback: object, first: bool) -> None:
    """To one end of the trainer's callbacks. A callback is not given that list, but is called by its owner."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    if frame is not None:
        handler = frame.f_locals["self"]
        others = [each for each in handler.callbacks if each is not callback]
        if len(others) < len(handler.callbacks):
            handler.callbacks = [callback, *others] if first else [*others, callback]
