"""Knowing whether the host has room for a copy of a checkpoint's tensors."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def has_room_for(num_bytes: int) -> bool:
    """Return whether that much for each rank of this node is at most half of its free memory."""
    num_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    free: int = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            used = num_ranks * psutil.Process().memory_info().rss
            free = min(free, int(Path(limit).read_text(encoding="ascii")) - used)
    return num_ranks * num_bytes <= free / 2
