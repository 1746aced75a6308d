"""After a failed step, find out whose fault it was, and change what makes another try worthwhile."""

import traceback
from collections.abc import Callable

from normtools.engine.communicator import Communicator, ShortcutFailed
from normtools.engine.observers import NonFinite
from normtools.engine.wave import ExecutionMode


class Fallback:
    """The execution mode and the memory budget. Both only ever go down, and all ranks take the same steps.

    Attributes:
        notes: What the user should know about those steps.
    """

    def __init__(self, communicator: Communicator, mode: ExecutionMode, memory: int) -> None:
        self._communicator, self.mode, self.memory = communicator, mode, memory
        self.notes: list[str] = []
        self._suspect: BaseException | None = None

    def attempt(self, step: Callable[[], None], cost: float = 0) -> bool:
        """Run a step. If this returns False, the step is to be tried again.

        A step that raises is first repeated unchanged. If it raises again, a shortcut may be at fault, and the mode
        goes down. If it does not, the model or the loader was, and the user gets the first exception.

        Args:
            cost: The memory that the step was expected to need, or 0 if it cannot be made smaller.
        """
        try:
            with self._communicator.together():
                self._run(step)
        except Exception as error:
            if not self._adapt(error, cost):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the failed attempt's activations.
            return False
        if self._suspect is not None:
            raise self._communicator.reraise(self._suspect)
        return True

    def _run(self, step: Callable[[], None]) -> None:
        try:
            step()
        except NonFinite as error:
            if self.mode == ExecutionMode.MICRO_BATCHES:  # As the deviation of a single sample is.
                raise ShortcutFailed(str(error)) from None
            raise

    def _adapt(self, error: BaseException, cost: float) -> bool:
        """Returns whether another try makes sense."""
        kind = self._communicator.failure.kind
        if kind == "memory" and any(self._communicator.exchange(cost > 0 and self.memory > 1)):
            self.memory = int(min(self.memory, cost or self.memory) // 2) or 1
            self._note("Memory ran out, so the work was repeated in smaller waves.")
        elif kind in ("fatal", "memory") or self.mode == ExecutionMode.SEQUENTIAL:
            return False
        elif kind == "unknown" and self._suspect is None:
            self._suspect = error
        elif kind != "again":
            self._step_down()
        return True

    def _step_down(self) -> None:
        self.mode, self._suspect = ExecutionMode(self.mode - 1), None
        if self.mode == ExecutionMode.SEQUENTIAL:
            self._note("The model failed the lockstep self-check, so it was run once for each layer, which is slower.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
