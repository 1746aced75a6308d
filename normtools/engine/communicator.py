"""Keep several processes in step, failures included.

All communication is one collective, `exchange`. A rank that fails sends its error as its next message,
so the others learn of it at whichever exchange they have reached, and nobody waits for ever.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from normtools.errors import ArgumentError, DistributedError, brief
from normtools.running.devices import CPU

Message = TypeVar("Message")


class _Failure(NamedTuple):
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

    def exchange(self, message: Message) -> list[Message]:
        """Return every rank's message, in rank order."""
        messages = self._gather(message)
        for each in messages:
            if isinstance(each, _Failure):
                raise DistributedError(f"{each.text}; no rank's model was changed")
        return messages

    def union(self, items: Iterable[Message]) -> list[Message]:
        """Return the items of all ranks, without repeats and in the same order everywhere."""
        return list(dict.fromkeys(item for own in self.exchange(list(items)) for item in own))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make every rank leave this block normally, or every rank by an exception."""
        try:
            yield
            self.exchange(None)
        except DistributedError:  # The others know already.
            raise
        except BaseException as error:
            if self.size > 1:
                self._gather(_Failure(f"rank {dist.get_rank()} failed with {type(error).__name__}: {brief(error)}"))
            raise

    def _gather(self, message: Any) -> list[Any]:
        if self.size == 1:
            return [message]
        messages: list[Any] = [None] * self.size
        try:
            # NCCL sends from the current device.
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                dist.all_gather_object(messages, message)
        except RuntimeError as error:
            raise DistributedError(f"lost contact with another rank ({brief(error)}); see its log") from None
        return messages
