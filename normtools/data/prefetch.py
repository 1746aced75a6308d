"""Run a function over items in threads, ahead of whoever uses the results."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 16
_CHUNK = 4  # Items that a thread takes at once, since handing one over costs as much as decoding a small image.
_MOST_CHUNKS_AHEAD = 32


def prefetched(
    function: Callable[[Item], Result], items: Sequence[Item], ahead_bytes: int, nbytes: Callable[[Result], int]
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item, in order. Closing the generator stops the threads.

    Each thread always has one chunk of items. More are started as long as they would fit in `ahead_bytes` if each
    result were as large as the largest so far.
    """
    threads = 1 if torch.utils.data.get_worker_info() else min(os.cpu_count() or 1, _MOST_THREADS)
    waiting = deque(items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK))
    started: deque[Future[list[Result]]] = deque()
    pool, largest = ThreadPoolExecutor(threads), 1

    def start_chunks(number: int) -> None:
        while waiting and len(started) < number:
            started.append(pool.submit(list, map(function, waiting.popleft())))

    try:
        start_chunks(threads)
        while started:
            results = started.popleft().result()
            largest = max(largest, *map(nbytes, results))
            start_chunks(max(threads, min(ahead_bytes // (_CHUNK * largest), _MOST_CHUNKS_AHEAD)))
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)
