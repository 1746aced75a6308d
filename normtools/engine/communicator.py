"""Keep several processes in step, failures included.

All communication is one collective, `exchange`. A rank that fails sends its error as its next message,
so the others learn of it at whichever exchange they have reached, and nobody waits for ever.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from normtools.engine.moments import Moments, merge
from normtools.errors import ArgumentError, DistributedError, NormToolsError, brief
from normtools.layers.devices import CPU, float64_device

Message = TypeVar("Message")


class ShortcutFailed(Exception):
    """A fast way of running this model is unsafe."""


class FalseAlarm(ShortcutFailed):
    """It seemed unsafe for a reason that is now ruled out, so it may be tried again."""


class Failure(NamedTuple):
    """An exception in the terms on which all ranks decide alike whether to try again."""

    kind: str
    text: str


class Communicator:
    """The process group, or just this process."""

    def __init__(self, distributed: bool) -> None:
        if distributed and not (dist.is_available() and dist.is_initialized()):
            raise ArgumentError(
                "distributed=True needs a process group; call torch.distributed.init_process_group first"
            )
        self.size = dist.get_world_size() if distributed else 1
        self.device = CPU  # Where this rank computes.
        self.failure = Failure("", "")
        self._announced: BaseException | None = None
        self._depth = 0

    def exchange(self, message: Message) -> list[Message]:
        """Every rank's message, in rank order."""
        messages = self._gather(message)
        if failure := _worst(messages):
            self.failure = failure
            self._announced = DistributedError(f"{failure.text}; no rank's model was changed")
            raise self._announced
        return messages

    def union(self, items: Iterable[Message]) -> list[Message]:
        """The items of all ranks, without repeats and in the same order everywhere."""
        return list(dict.fromkeys(item for own in self.exchange(list(items)) for item in own))

    def merged(self, local: Moments | None) -> Moments | None:
        if self.size == 1:
            return local
        parts = [part for part in self.exchange(local and local.to("cpu")) if part is not None]
        return merge(parts).to(float64_device(self.device)) if parts else None

    @contextmanager
    def together(self) -> Iterator[None]:
        """Every rank leaves this block normally, or every rank by an exception, with the same `failure`."""
        self._depth += 1
        try:
            yield
            self.exchange(None)
        except BaseException as error:
            if error is not self._announced:
                self._announced = error
                rank = dist.get_rank() if self.size > 1 else 0
                own = Failure(_kind(error), f"rank {rank} failed with {type(error).__name__}: {brief(error)}")
                self.failure = _worst(self._gather(own)) or own
            raise
        finally:
            self._depth -= 1
            if not self._depth:  # Its frames lead back here, and that cycle would hold their batches.
                self._announced = None

    def reraise(self, error: BaseException) -> BaseException:
        """For an error that all ranks are about to raise, and so need not be told of."""
        self._announced = error
        return error

    def _gather(self, message: Any) -> list[Any]:
        if self.size == 1:
            return [message]
        messages: list[Any] = [None] * self.size
        nccl = self.device.type == "cuda" and "nccl" in dist.get_backend()
        try:
            with torch.cuda.device(self.device) if nccl else nullcontext():  # It sends from the current device.
                dist.all_gather_object(messages, message)
        except RuntimeError as error:
            self.failure = Failure("fatal", "")
            raise self.reraise(
                DistributedError(f"lost contact with another rank ({brief(error)}); see its log")
            ) from None
        return messages


_KINDS = ("fatal", "memory", "shortcut", "again", "unknown")
_OUT_OF_MEMORY = (
    "DefaultCPUAllocator",
    "_STATUS_ALLOC_FAILED",
    "CUDA error: out of memory",
    "MPS backend out of memory",
)


def _kind(error: BaseException) -> str:
    if isinstance(error, ShortcutFailed):
        return "again" if isinstance(error, FalseAlarm) else "shortcut"
    if isinstance(error, NormToolsError) or not isinstance(error, Exception):
        return "fatal"
    return "memory" if is_out_of_memory(error) else "unknown"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(
        text in str(error) for text in _OUT_OF_MEMORY
    )


def _worst(messages: list[Any]) -> Failure | None:
    return min((m for m in messages if isinstance(m, Failure)), key=lambda f: _KINDS.index(f.kind), default=None)
