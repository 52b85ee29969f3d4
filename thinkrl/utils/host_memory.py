"""The host's memory, of which a container or a Slurm job may use only a part."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")
# For cgroups of version 2 and of version 1: where they are mounted, and the file with the limit.
_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def ranks_on_this_node() -> int:
    """Return how many of the job's processes share the host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def total_host_memory() -> int:
    """Return the bytes that this job may use in all."""
    return min([int(psutil.virtual_memory().total), *_cgroup_limits()])


def free_host_memory() -> int:
    """Return the bytes that it can still take."""
    # A cgroup's own count includes cached files, which the kernel gives up when asked.
    used = ranks_on_this_node() * int(psutil.Process().memory_info().rss)
    return max(0, min(int(psutil.virtual_memory().available), total_host_memory() - used))


def _cgroup_limits() -> Iterator[int]:
    """Psutil reports the whole machine, whatever limits this process and its parents have."""
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _LIMIT_FILES:
                mount, name = _LIMIT_FILES[controller]
                own = PurePosixPath(group.lstrip("/"))
                for folder in (own, *own.parents):
                    with suppress(OSError, ValueError):
                        yield int((_ROOT / "sys/fs/cgroup" / mount / folder / name).read_bytes())
