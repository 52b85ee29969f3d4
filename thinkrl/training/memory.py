"""Knowing whether the host has room, and saying which setting to lower when memory runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil
import torch

from thinkrl.utils.errors import ThinkRLError

Phase = Literal["loading the model", "sampling or scoring", "updating the weights"]

_FEWER_WEIGHTS = "train an adapter (peft.method=lora), or shard with train.distributed=fsdp"
_ADVICE: dict[Phase, str] = {
    "loading the model": f"To hold fewer weights, {_FEWER_WEIGHTS}.",
    "sampling or scoring": "Lower rollout.max_concurrent or train.max_tokens_per_microbatch; "
    "neither changes the result. Or sample on other GPUs, with rollout.sampler=vllm.",
    "updating the weights": "Lower train.max_tokens_per_microbatch, or set "
    "train.activation_checkpointing=true; neither changes the result. If the weights and the "
    f"optimiser's state do not fit, {_FEWER_WEIGHTS}.",
}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class OutOfMemoryError(ThinkRLError):
    """A device ran out of memory."""


@contextmanager
def explaining_memory(phase: Phase) -> Iterator[None]:
    """Turn an allocator's failure in the block into advice."""
    try:
        yield
    except RuntimeError as error:
        # The CPU's allocator raises a plain RuntimeError.
        if not (isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        raise OutOfMemoryError(f"Out of memory while {phase}. {_ADVICE[phase]}") from error


def has_room_for(num_bytes: int) -> bool:
    """Return whether that much for each rank of this node is at most half of its free memory."""
    num_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    free: int = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            used = num_ranks * psutil.Process().memory_info().rss
            free = min(free, int(Path(limit).read_text(encoding="ascii")) - used)
    return num_ranks * num_bytes <= free / 2
