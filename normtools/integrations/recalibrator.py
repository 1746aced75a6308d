"""Recalibrate a model during one training run, for any trainer."""

import glob
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from normtools.calibration.recalibration import recalibrate
from normtools.data.order import require_random_order
from normtools.data.samples import Samples
from normtools.engine.communicator import Communicator
from normtools.engine.confirming import Unconfirmed
from normtools.errors import ArgumentError, DistributedError, NonFinite, NormToolsWarning, some, warn
from normtools.integrations.following import StepFollower
from normtools.integrations.loaders import Batches
from normtools.integrations.recording import Recording
from normtools.integrations.results import LatestResult
from normtools.integrations.selection import Selection
from normtools.integrations.steps import StepWatcher
from normtools.reports.base import label
from normtools.reports.calibration import CalibrationReport
from normtools.running.sandbox import sandbox

STREAM_SAMPLES = 4096
_RECORDED_BYTES = 2**30
_TRIAL_BATCHES = 2
_ALL_PINNED = "training keeps every BatchNorm in eval mode, so the callback leaves them; frozen=True includes them"


@dataclass(frozen=True)
class TrainerParts:
    """What a trainer supplies.

    Attributes:
        loader: The training batches.
        is_indexed: They can be read again without disturbing the training.
        prepare: `prepare(batch, training=...)` does what the trainer does between the loader and the step.
        precision: Gives the context in which the trainer runs the model.
    """

    loader: Any
    is_indexed: bool
    distributed: bool
    prepare: Callable[..., Any] = lambda batch, training: batch
    precision: Callable[[], AbstractContextManager[object]] = nullcontext
    is_transformers: bool = False


def check_arguments(data: Any, when: str, options: dict[str, Any]) -> None:
    if when not in ("end", "validation"):
        raise ArgumentError(f"when is {when!r}; choose 'end' or 'validation'")
    try:
        inspect.signature(recalibrate).bind(None, None, **options)
    except TypeError as error:
        raise ArgumentError(f"the callback {error}; give it the options of nt.recalibrate") from None
    if isinstance(data, Iterator) and when == "validation":
        raise ArgumentError("the data can be read only once, but is needed at each validation; give a loader")


class Recalibrator:
    """Watches the steps of one training run, and recalibrates on request. Without `data`, it uses the trainer's."""

    def __init__(self, model: nn.Module, data: Any, options: dict[str, Any], trainer: TrainerParts) -> None:
        self._model, self._data, self._trainer = model, data, trainer
        self._options = {"distributed": trainer.distributed} | options
        if data is None and options.get("keep") is None and options.get("validate") is None:
            self._options["keep"] = 0  # The stored statistics come from this very data.
        self._with_pinned = options.get("layers") is not None or bool(options.get("frozen"))
        self._selection = Selection(model)
        self._watcher = StepWatcher(model, self._selection.names)
        self._follower = self._new_follower() if options.get("forward") is None and self._selection.names else None
        self._index, self._has_stepped = 0, False
        self.latest = LatestResult()
        self.report: CalibrationReport | None = None

    def before_epoch(self) -> None:
        self._index = 0

    def before_step(self, batch: Any) -> None:
        """Start to watch the step if it is needed. The batch is None if the trainer does not show it."""
        if not self._has_stepped:
            self._watcher.start()
        if self._follower and (self._has_layers or not self._has_stepped):
            self._follower.before_step(self._index, batch)

    def after_step(self) -> None:
        """Take note of the step. After the first, raise whatever would go wrong at the end of training."""
        self._watcher.stop()
        is_first, self._has_stepped = not self._has_stepped, True
        self._index += 1
        self._selection.note_modes()
        if self._follower:
            self._follower.after_step(must_work=is_first and self._has_layers)
        self._watcher.calls = []
        if is_first:
            self._selection.find_twins(self._watcher.called)
            if not self._has_layers:
                warn(_ALL_PINNED)
            elif not isinstance(self._data, Iterator):
                self._try_out()

    def stop_watching(self) -> None:
        self._watcher.stop()

    def update(self, **defaults: Any) -> None:
        """Give the model statistics for its present weights. The user's options override `defaults`."""
        self._watcher.stop()
        is_ready = self._has_stepped and self._has_layers and (self._follower is None or self._follower.is_ready)
        if not all(Communicator(self._trainer.distributed).exchange(is_ready)):
            self.latest = LatestResult()
        elif not self.latest.restore(self._model, self._trainer.distributed):
            try:
                self.report = self._run(defaults)
            except Unconfirmed as error:  # Only trained statistics can tell, and a late error would lose the training.
                warn(f"the callback did not recalibrate, since {error}")
                self.latest = LatestResult()
            else:
                self.latest.remember(self._model)

    @property
    def _has_layers(self) -> bool:
        """False if training has pinned all layers. A model with none at all is left to `recalibrate` to refuse."""
        return self._with_pinned or bool(self._selection.trained) or not self._selection.names

    @property
    def _has_labelled_data(self) -> bool:
        validate = self._options.get("validate")
        return validate is not None and not callable(validate)

    def _new_follower(self) -> StepFollower:
        limit = self._options.get("max_samples")
        recording = Recording(
            self._options.get("memory") or _RECORDED_BYTES,
            limit if isinstance(limit, int) else STREAM_SAMPLES,
            Batches(self._trainer.loader).in_random_order,
        )
        return StepFollower(
            self._model,
            self._watcher,
            recording,
            needs_batches=self._data is not None or self._has_labelled_data or callable(self._options.get("mask")),
            prefers_replay=not self._trainer.is_indexed,
            with_pinned=self._with_pinned,
            in_transformers=self._trainer.is_transformers,
        )

    def _arguments(self) -> tuple[Any, dict[str, Any]]:
        """Return the data and the options for `recalibrate`."""
        options = dict(self._options)
        if self._has_labelled_data:
            options["validate"] = self._prepared(options["validate"], training=False)
        if self._follower:
            options["forward"] = self._follower.forward
            if self._follower.recording is not None:
                return self._follower.recording, options
        return self._prepared(self._trainer.loader if self._data is None else self._data, training=True), options

    def _prepared(self, data: Any, training: bool) -> Any:
        max_samples = self._options.get("max_samples") if training else None
        if isinstance(data, Samples):  # nt.images and nt.arrays give the network's inputs.
            return data
        if data is not self._trainer.loader and isinstance(getattr(data, "dataset", None), Samples):
            return Batches(data, max_samples=max_samples)
        batches = Batches(data, partial(self._trainer.prepare, training=training), max_samples)
        return iter(batches) if isinstance(data, Iterator) else batches  # So that nothing tries to read it twice.

    def _run(self, defaults: dict[str, Any]) -> CalibrationReport:
        data, options = self._arguments()
        notes = [self._follower.note] if self._follower and self._follower.note else []
        is_stream = isinstance(data, Iterator) or (isinstance(data, Batches) and data.length is None)
        capped = is_stream and options.get("max_samples") is None
        if capped:
            options["max_samples"] = STREAM_SAMPLES
        with self._selection.with_averages() as chosen, self._trainer.precision():
            names = self._selection.names
            pinned = [label(name) for norm, name in names.items() if norm not in chosen]
            if pinned and not self._with_pinned:
                options["layers"] = [glob.escape(name) for norm, name in names.items() if norm in chosen]
                notes.append(
                    f"Left as they were, since training keeps them in eval mode: {some(pinned)}. "
                    "frozen=True includes them."
                )
            report = recalibrate(self._model, data, **defaults | options)
        if capped and report.samples >= STREAM_SAMPLES:
            notes.append(f"The data has no length, so reading stopped at {STREAM_SAMPLES:,} samples; see max_samples.")
        checked = self._follower is None or self._follower.checked
        return replace(report, exact=report.exact and checked, notes=(*report.notes, *notes))

    def _try_out(self) -> None:
        """Recalibrate a scratch copy on a few batches."""
        data, options = self._arguments()
        options["progress"] = False
        if options.get("max_samples") == "auto":
            require_random_order(data)
            if options.get("method") != "ema":  # That pair is an error, which must show now.
                del options["max_samples"]
        # Untrained weights may overflow where trained ones do not. A rank with another error raises it by itself.
        with sandbox(self._model), warnings.catch_warnings(), suppress(NonFinite, DistributedError):
            warnings.simplefilter("ignore", NormToolsWarning)
            validate = options.pop("validate", None)
            if self._has_labelled_data and not isinstance(validate, Iterator):
                options["validate"] = list(itertools.islice(Batches(validate), 1))
            few = list(itertools.islice(Batches(data), _TRIAL_BATCHES))
            with self._trainer.precision():
                recalibrate(self._model, few, **options)
