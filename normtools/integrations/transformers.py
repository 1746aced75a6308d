"""Recalibration and monitoring inside transformers' Trainer. Needs the `transformers` extra."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

from torch import nn
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer, TrainerCallback

from normtools.data.samples import Samples
from normtools.data.signature import LABEL_KEYS
from normtools.errors import warn
from normtools.integrations.loaders import Batches
from normtools.integrations.recalibrator import Recalibrator, is_distributed, is_lazy
from normtools.integrations.watcher import Watcher
from normtools.layers.adapters import keep_statistics_in_adapters
from normtools.layers.process import same_random_state
from normtools.layers.trees import map_tensors, tensors
from normtools.layers.walk import Patterns
from normtools.reports.calibration import CalibrationReport
from normtools.reports.monitoring import MonitorReport

__all__ = ["MonitorCallback", "RecalibrateCallback"]

_PREPARING = ("training_step", "_prepare_inputs", "compute_loss")  # The methods that subclasses prepare inputs in.
_FIRST_CALL = "Batches went through the Trainer's own code up to its first call of the model. Later calls do not count."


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
        self._prepare: Callable[[Any, int], Any] | None = None
        self.report: CalibrationReport | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        _move(self, first=False)  # Others may ask for an evaluation, or change the weights for it.
        trainer = _calling_trainer()
        own = trainer is not None and any(_overrides(trainer, name) for name in _PREPARING)
        self._prepare = partial(_as_the_model_gets_it, trainer, given["model"]) if own else None
        self._recalibrator.begin(given["model"])
        if not isinstance(self._data, Iterator) and not is_lazy(given["model"]):
            self._recalibrator.try_out(given["model"], self._batches(args, given), **self._options(args))
        keep_statistics_in_adapters(given["model"])

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._recalibrator.note_modes()

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._when == "validation" and (control.should_evaluate or control.should_save):
            self._update(args, given)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.on_step_end(args, state, control, **given)
        # Other callbacks may export the model in their on_train_end, which comes before ours.
        if control.should_training_stop and not (args.load_best_model_at_end or isinstance(self._data, Iterator)):
            self._update(args, given)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._update(args, given)

    def _update(self, args: Any, given: dict[str, Any]) -> None:
        if not self._recalibrator.restore(given["model"], is_distributed(args.world_size)):
            notes = [_FIRST_CALL] if self._prepare else []
            self._recalibrator.run(given["model"], self._batches(args, given), notes, **self._options(args))
            self.report = self._recalibrator.report

    def _options(self, args: Any) -> dict[str, Any]:
        options: dict[str, Any] = {"distributed": is_distributed(args.world_size)}
        validate = self._recalibrator.options.get("validate")
        if self._prepare and not (validate is None or callable(validate) or isinstance(validate, (Samples, Iterator))):
            options["validate"] = Batches(validate, self._prepare)
        return options

    def _batches(self, args: Any, given: dict[str, Any]) -> Batches:
        loader, data = given["train_dataloader"], self._data
        if data is not None:
            with same_random_state():
                if not _holds_rows(data, loader.dataset):
                    return Batches(data, self._prepare)
            loader = DataLoader(data, args.per_device_train_batch_size, collate_fn=loader.collate_fn)
        return Batches(loader, self._prepare)


def _holds_rows(data: Any, training: Any) -> bool:
    """Whether it has samples as a Trainer's dataset does, rather than batches."""
    is_dataset = isinstance(data, Dataset) or hasattr(data, "column_names")
    if isinstance(data, Samples) or not (is_dataset or isinstance(data, list)):
        return False
    row = next(iter(data), None)
    if is_dataset or not isinstance(row, Mapping):
        return isinstance(row, Mapping)
    return [t.ndim for t in tensors(row)][:1] == [t.ndim for t in tensors(next(iter(training), None))][:1]


class _Called(BaseException):
    """Carries the model's arguments out of compute_loss, past its own handlers."""


def _as_the_model_gets_it(trainer: Any, model: nn.Module, batch: Any, number: int) -> Any:
    """A Trainer's own methods may prepare the inputs. They run as far as their first call of the model."""
    if not isinstance(batch, Mapping):
        return batch

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
        raise _Called(dict(zip(names, args, strict=False)) | kwargs)

    inputs = map_tensors(lambda tensor: tensor.to(trainer.args.device, copy=True), batch)
    labels = {key: batch[key] for key in LABEL_KEYS if key in batch}
    # Statistics are for eval mode, and training_step would leave it.
    with model.register_forward_pre_hook(stop, with_kwargs=True), patch.object(model, "train", lambda *_: model):
        try:
            _begin_step(trainer, model, inputs)
        except _Called as call:
            return labels | {name: value for name, value in call.args[0].items() if value is not None}
        except KeyError:  # The user's own data may have no labels.
            pass
    warn("the Trainer's step did not call the model on this data, so batches go to the model as they are")
    return batch


def _begin_step(trainer: Any, model: nn.Module, inputs: Any) -> None:
    method = trainer.training_step
    if not _overrides(trainer, "training_step"):
        method, inputs = trainer.compute_loss, trainer._prepare_inputs(inputs)
    counts = "num_items_in_batch" in inspect.signature(method).parameters
    method(model, inputs, **({"num_items_in_batch": None} if counts else {}))


def _overrides(trainer: Any, name: str) -> bool:
    return getattr(type(trainer), name) is not getattr(Trainer, name)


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
    """To one end of the trainer's callbacks."""
    if (trainer := _calling_trainer()) and callback in (callbacks := trainer.callback_handler.callbacks):
        others = [each for each in callbacks if each is not callback]
        trainer.callback_handler.callbacks = [callback, *others] if first else [*others, callback]


def _calling_trainer() -> Any:
    """A callback is not given its Trainer, but is called by it."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
