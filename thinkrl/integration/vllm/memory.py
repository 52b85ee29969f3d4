"""How a GPU's memory is divided between a trainer and a colocated vLLM server."""

from typing import NamedTuple

_GIB = 2**30
# Its CUDA context, the kernels that it has loaded and the libraries' workspaces. An estimate.
_KEPT_ON_THE_GPU = _GIB
# For the bucket of weights in transit, and for kernels that the trainer loads only later.
_TRAINER_HEADROOM = _GIB
# The trainer's allocator cannot hand back a block in which one tensor still lives.
_FRAGMENTATION = 0.03


class SleepingBytes(NamedTuple):
    """What a sleeping server keeps, beside its Python processes."""

    gpu: int
    host: int


def server_share(total: int, resident: int) -> int:
    """Return the bytes for vLLM's weights, activations and KV cache while it is awake, or 0.

    Args:
        total: The size of the GPU.
        resident: What is held on it between updates, by the trainer and any other process.
    """
    reserve = _KEPT_ON_THE_GPU + _TRAINER_HEADROOM + int(_FRAGMENTATION * total)
    return max(0, total - resident - reserve)


def sleeping_bytes(weights: int) -> SleepingBytes:
    """Return what a server keeps during an update, if its weights take `weights` bytes."""
    return SleepingBytes(gpu=_KEPT_ON_THE_GPU, host=weights)
