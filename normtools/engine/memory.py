"""How much memory an operation may use."""

import os
from pathlib import Path

import psutil
import torch

from normtools.errors import ArgumentError

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the usage, and the part of the usage that the kernel can reclaim: version 2, then version 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)

# Allocators other than torch's own give no exception of a special class.
_OUT_OF_MEMORY = (
    "DefaultCPUAllocator",
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "out of memory",
    "unable to find an engine",  # cuDNN, when no algorithm's workspace fits.
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that an allocation failed."""
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(t in str(error) for t in _OUT_OF_MEMORY)


def budget(memory: float | None, device: torch.device) -> int:
    """Return the bytes that an operation may use: `memory`, or half of what is free on the device."""
    if memory is None:
        return free_bytes(device) // 2
    if isinstance(memory, bool) or not isinstance(memory, (int, float)) or not 0 < memory < 2**63:
        raise ArgumentError(f"memory is {memory!r}; give a positive number of bytes, such as 2 * 2**30")
    return int(memory)


def free_bytes(device: torch.device) -> int:
    """Return the free memory of a GPU, or else this process's share of the host's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = min([psutil.virtual_memory().available, *container_room(_CGROUP, Path("/proc/self/cgroup"))])
    return max(free, 0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def container_room(root: Path, membership: Path) -> list[int]:
    """Return the bytes left under each cgroup limit that applies to this process."""
    try:
        groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in membership.read_text().splitlines()}
    except OSError:
        return []
    rooms = []
    for group in {level for own in groups for level in (own, *own.parents)}:
        for mount, limit, usage, reclaimable in _CGROUP_FILES:
            folder = root / mount / group
            try:
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(stat.get(reclaimable, 0))
                rooms.append(int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # No such group here, or its limit is "max".
                continue
    return rooms
