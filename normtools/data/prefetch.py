"""Decode in threads, ahead of the work. Results come in order, so nothing depends on timing."""

import os
import re
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 16
_CHUNK = 4  # Items that a thread takes at once, since handing one over costs as much as decoding a small image.


def prefetched(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    ahead: int = 0,
    size: Callable[[Result], int] = lambda _: 1,
) -> Generator[Result, None, None]:
    """`map(function, items)`. Closing it stops the threads.

    Results wait until their `size` adds up to `ahead`. Beyond that, each thread finishes the chunk that it has.
    """
    queue = _Queue(function, [items[i : i + _CHUNK] for i in range(0, len(items), _CHUNK)], ahead, size)
    threads = [threading.Thread(target=queue.work, daemon=True) for _ in range(queue.threads)]
    with _without_pillow_warnings():
        try:
            for thread in threads:
                thread.start()
            for number in range(len(queue.chunks)):
                yield from (future.result() for future in queue.take(number))
        finally:
            queue.close()
            for thread in threads:
                if thread.is_alive() and thread is not threading.current_thread():  # Any thread may collect garbage.
                    thread.join()


class _Queue(Generic[Item, Result]):
    """An executor's queue is bounded by count, if at all. This one is bounded by size, since images vary."""

    def __init__(
        self,
        function: Callable[[Item], Result],
        chunks: list[Sequence[Item]],
        ahead: int,
        size: Callable[[Result], int],
    ) -> None:
        self._function, self.chunks, self._ahead, self._size = function, chunks, ahead, size
        cores = 1 if torch.utils.data.get_worker_info() else os.cpu_count() or 1
        self.threads = min(cores, _MOST_THREADS, len(chunks))
        self._changed = threading.Condition()
        self._done: dict[int, tuple[list[Future[Result]], int]] = {}
        self._started = self._taken = self._waiting_size = 0

    def work(self) -> None:
        while (number := self._claim()) is not None:
            futures = [self._attempt(item) for item in self.chunks[number]]
            size = sum(self._size(future.result()) for future in futures if not future.exception())
            with self._changed:
                self._done[number] = futures, size
                self._waiting_size += size
                self._changed.notify_all()

    def take(self, number: int) -> list[Future[Result]]:
        with self._changed:
            self._changed.wait_for(lambda: number in self._done)
            futures, size = self._done.pop(number)
            self._taken, self._waiting_size = number + 1, self._waiting_size - size
            self._changed.notify_all()
        return futures

    def close(self) -> None:
        with self._changed:
            self._started = len(self.chunks)
            self._changed.notify_all()

    def _claim(self) -> int | None:
        with self._changed:
            while self._started < len(self.chunks):
                if self._waiting_size < self._ahead or self._started < self._taken + self.threads:
                    self._started += 1
                    return self._started - 1
                self._changed.wait()
        return None

    def _attempt(self, item: Item) -> Future[Result]:
        """An error is raised only if the reader gets as far as its item."""
        future: Future[Result] = Future()
        try:
            future.set_result(self._function(item))
        except BaseException as error:
            future.set_exception(error)
        return future


@contextmanager
def _without_pillow_warnings() -> Iterator[None]:
    """They are about large images and odd EXIF, which we handle.

    catch_warnings cannot span a generator, since the reader's own such blocks would end out of order.
    """
    filters: Any = warnings.filters
    entry = ("ignore", None, Warning, re.compile("PIL"), 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        if entry in filters:
            filters.remove(entry)
