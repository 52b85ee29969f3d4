"""Saying which setting to lower when memory runs out."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from thinkrl.utils.errors import InputError, ThinkRLError

Phase = Literal["loading the model", "sampling or scoring", "updating the weights"]

_FEWER_WEIGHTS = (
    "set optimizer=adamw_8bit, train an adapter (peft.method=lora), or shard with "
    "train.distributed=fsdp"
)
_ADVICE: dict[Phase, str] = {
    "loading the model": f"To hold fewer weights, {_FEWER_WEIGHTS}.",
    "sampling or scoring": "Lower rollout.max_concurrent, rollout.max_cache_gb or "
    "train.max_tokens_per_microbatch; none changes the result. Or sample on other GPUs, with "
    "rollout.sampler=vllm.",
    "updating the weights": "Lower train.max_tokens_per_microbatch, or set "
    "train.activation_checkpointing=true; neither changes the result. If the weights and the "
    f"optimiser's state do not fit, {_FEWER_WEIGHTS}.",
}
# Only the GPU's caching allocator raises an error of its own class.
_SIGNS = ("DefaultCPUAllocator", "out of memory", "ALLOC_FAILED", "std::bad_alloc")


class OutOfMemoryError(ThinkRLError):
    """A device ran out of memory."""


class DoesNotFitError(InputError):
    """A run is sure to run out of memory."""


def format_bytes(num_bytes: float) -> str:
    """Write a size in binary units."""
    is_large = num_bytes >= 2**30
    return f"{num_bytes / 2**30:,.1f} GiB" if is_large else f"{num_bytes / 2**20:,.1f} MiB"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocator has failed, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


@contextmanager
def explaining_memory(phase: Phase) -> Iterator[None]:
    """Turn an allocator's failure in the block into advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        # The frames hold the activations, whose memory a checkpoint may need.
        traceback.clear_frames(error.__traceback__)
        raise OutOfMemoryError(f"Out of memory while {phase}. {_ADVICE[phase]}") from error
