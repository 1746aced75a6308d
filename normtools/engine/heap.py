"""Reuse the host's memory from one tensor and one wave to the next. No setting of the allocator changes."""

import ctypes
import sys

import psutil

_BLOCK = 2**24  # glibc never grows its heap for a block of 32 MiB or more.
_LITTLE = 2**25  # Less is not worth a walk through the heap.


def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "malloc_trim"):
        return None
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    return libc


class Heap:
    """Free heap that is set aside for one operation. Without glibc, this does nothing.

    glibc maps each large tensor afresh, and faulting its pages in can take longer than computing it. But it
    prefers free heap, and shrinks the heap only from the end. So we allocate some, and free all but the last block.

    Args:
        budget: How many more bytes may be resident than are now.
    """

    def __init__(self, budget: int) -> None:
        self._libc, self._budget, self._process = _glibc(), budget, psutil.Process()
        self._start, self._limit = self._process.memory_info().rss, budget
        self._blocks, self._last = 0, 0

    def reserve(self, size: float) -> None:
        """Before a wave. The memory is not touched, so it costs nothing until a tensor needs it."""
        if (libc := self._libc) is None:
            return
        self.keep_within_budget()
        blocks = int(min(size, self._budget) // _BLOCK)
        if blocks > self._blocks:
            libc.free(libc.malloc(_BLOCK))  # The first of a size is mapped too.
            *spare, self._last = sorted([self._last, *(libc.malloc(_BLOCK) or 0 for _ in range(blocks))])
            self._blocks = blocks
            for block in spare:
                libc.free(block)

    def keep_within_budget(self) -> None:
        """Tensors of different sizes leave holes, which stay resident until they are given back."""
        if self._libc is not None and self._growth() > self._limit:
            self._libc.malloc_trim(0)
            self._limit = max(self._budget, self._growth() + max(self._budget // 8, _LITTLE))  # What is left is in use.

    def close(self) -> None:
        """Give what is free back to the system."""
        if (libc := self._libc) is None:
            return
        last, self._last, self._blocks = self._last, 0, 0
        libc.free(last)
        if self._growth() > _LITTLE:
            libc.malloc_trim(0)

    def _growth(self) -> int:
        return self._process.memory_info().rss - self._start
