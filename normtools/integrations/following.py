"""Decide from real steps how to give the norms what training gives them."""

from collections.abc import Collection
from typing import Any

from torch import nn

from normtools.data.runner import PlainCall
from normtools.errors import ModelError, warn
from normtools.integrations.plain_call import is_plain
from normtools.integrations.recording import Recording
from normtools.integrations.steps import Call, StepWatcher, cpu_copy
from normtools.layers.walk import is_transformers

_LOSS_KEYWORDS = ("labels", "num_items_in_batch")  # In transformers, these are only for the loss.
_REMEDY = "give the callback forward=lambda model, batch: ..."
_REPLAYED = "The inputs were recorded from real training steps, with any augmentation. forward= reads the data instead."
_UNCHECKED = (
    "The trainer does not show its batch, so the plain call was not compared with the training step. "
    "If the step prepares its input, give the callback forward=."
)


class StepFollower:
    """Chooses between the plain call on batches and a replay of recorded inputs.

    Args:
        recording: An empty one, for use if needed.
        needs_batches: The user gave data or a mask function, which a replay could not use.
        prefers_replay: Reading the training data again might disturb the training.
        with_pinned: Calls in eval mode count too.
        in_transformers: The trainer is transformers'.

    Attributes:
        recording: The data to replay, if that was chosen.
        note: For the report.
        checked: The chosen call is known to be that of training.
    """

    def __init__(
        self,
        model: nn.Module,
        watcher: StepWatcher,
        recording: Recording,
        *,
        needs_batches: bool,
        prefers_replay: bool,
        with_pinned: bool,
        in_transformers: bool,
    ) -> None:
        self._model, self._watcher, self._spare_recording = model, watcher, recording
        self._needs_batches, self._prefers_replay = needs_batches, prefers_replay
        self._with_pinned, self._in_transformers = with_pinned, in_transformers
        self._plainly_called: nn.Module | None = None
        self._watched: tuple[int, Any, Any] | None = None
        self._gave_up = False
        self.recording: Recording | None = None
        self.note: str | None = None
        self.checked = True

    @property
    def is_ready(self) -> bool:
        return self.recording is not None or self._plainly_called is not None

    @property
    def forward(self) -> Any:
        """The `forward` option with which `recalibrate` repeats the call that training makes."""
        if self.recording is not None:
            return self.recording.replay
        module = self._plainly_called
        return None if module is None or module is self._model else PlainCall(module)

    def before_step(self, index: int, batch: Any) -> None:
        """Start to watch the step at this index of its epoch, if it is needed. The batch is None if it is not known."""
        if self.recording is not None:
            wanted = self.recording.wants(index)
        else:  # What a step does may change with the epoch.
            wanted = not self._gave_up and (not self.is_ready or (index == 0 and batch is not None))
        if wanted:
            self._watched = index, batch, cpu_copy(batch) if self.recording is None else None  # A step may write to it.
            self._watcher.start()

    def after_step(self, must_work: bool) -> None:
        """Use the watched step. If that fails, warn unless it `must_work`: a late error would lose the training."""
        watched, self._watched = self._watched, None
        calls = [call for call in self._watcher.calls if call.trains or self._with_pinned]
        if watched is None or not (calls or must_work):
            return
        try:
            self._follow(calls, *watched)
        except ModelError as error:
            if must_work:
                raise ModelError(f"{error}; {_REMEDY}") from None
            self._gave_up, self._plainly_called, self.recording = True, None, None
            warn(f"the callback stops recalibrating, since now {error}; {_REMEDY}")

    def _follow(self, calls: list[Call], index: int, batch: Any, original: Any) -> None:
        single = calls[0] if len(calls) == 1 and self.recording is None else None
        plain = single and original is not None and is_plain(single, original, self._loss_keywords(single))
        if single and plain and (self._needs_batches or not self._prefers_replay):
            self._plainly_called = single.module
        elif single and batch is None and self._needs_batches:
            self._plainly_called, self.note, self.checked = single.module, _UNCHECKED, False
            warn(_UNCHECKED)
        elif self._needs_batches:
            raise ModelError(
                "the training step is not the plain call on its batch, so it is unknown how to run the callback's "
                "own data, validate or mask"
            )
        else:
            self._spare_recording.add(index, calls, batch)
            self.recording, self.note = self._spare_recording, _REPLAYED

    def _loss_keywords(self, call: Call) -> Collection[str]:
        return _LOSS_KEYWORDS if self._in_transformers or is_transformers(call.module) else ()
