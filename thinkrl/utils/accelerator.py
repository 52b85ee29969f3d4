"""All that ThinkRL asks of a GPU, in one interface, so that a simulated one can answer too."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Protocol

import torch
from torch import Tensor

from thinkrl.utils.host_memory import free_host_memory


class Graph(Protocol):
    """Recorded kernels, with the addresses of their tensors."""

    def replay(self) -> None:
        """Launch the kernels again."""


class Accelerator:
    """A CUDA card. A subclass in `ACCELERATORS` stands for another type of device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def name(self) -> str:
        """What its maker calls it."""
        return torch.cuda.get_device_name(self.device)

    @property
    def has_bfloat16(self) -> bool:
        """Whether it computes in bfloat16 natively, and so also runs flash attention."""
        return torch.cuda.get_device_capability(self.device) >= (8, 0)

    @property
    def uses_tf32(self) -> bool:
        """Whether float32 matmuls are rounded to TensorFloat-32."""
        # torch.get_float32_matmul_precision raises once the newer switch has been set.
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")

    def total_memory(self) -> int:
        """Return its size in bytes."""
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def free_memory(self) -> int:
        """Return the bytes that new tensors can take, with those that the allocator caches."""
        cached = torch.cuda.memory_reserved(self.device) - self.allocated_memory()
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def allocated_memory(self) -> int:
        """Return the bytes of the live tensors."""
        return torch.cuda.memory_allocated(self.device)

    def peak_memory(self) -> int:
        """Return the most bytes of live tensors since `reset_peak_memory`."""
        return torch.cuda.max_memory_allocated(self.device)

    def reset_peak_memory(self) -> None:
        """Start measuring `peak_memory` anew."""
        torch.cuda.reset_peak_memory_stats(self.device)

    def release_cached_memory(self) -> None:
        """Hand what the allocator caches back to the driver, for another process to use."""
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()

    def avoid_cudnn_attention(self) -> None:
        """Keep `scaled_dot_product_attention` off cuDNN, which builds a plan for each new shape.

        torch prefers it on Hopper and Blackwell. The switch is the whole process's and stays off,
        as a layer that is recomputed in the backward pass must get the kernel that it had.
        """
        torch.backends.cuda.enable_cudnn_sdp(False)

    def warm_up(self, function: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        """Call `function` as `capture` would, and also return whether it made a host sync."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as seen, self._on_capture_stream():
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                output = function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return output, any("called a synchronizing" in str(w.message) for w in seen)

    def capture(self, function: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        """Record `function` without running it. Return the graph, and where it puts its result.

        Destroying any graph frees the cuBLAS workspace that all the others use (pytorch issue
        193402). So drop them together, and `warm_up` before capturing again.
        """
        return self._capture(function, self._pool_holder.pool())

    @cached_property
    def _pool_holder(self) -> torch.cuda.CUDAGraph:
        """A graph without a matmul that is never destroyed, so the common memory pool lives on."""
        return self._capture(lambda: torch.zeros(1, device=self.device), None)[0]

    def _capture(
        self, function: Callable[[], Tensor], pool: "torch.cuda._POOL_HANDLE | None"
    ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would empty the allocator's cache each time, which the update refills.
        with self._on_capture_stream():
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                return graph, function()
            finally:
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self.device)
        self._capture_stream.wait_stream(usual)
        with torch.cuda.stream(self._capture_stream):
            yield
        usual.wait_stream(self._capture_stream)


ACCELERATORS: dict[str, Callable[[torch.device], Accelerator]] = {"cuda": cache(Accelerator)}
"""What answers for each type of device."""


def accelerator_of(device: torch.device) -> Accelerator | None:
    """Return the card that `device` names, or None for a CPU or a device of an unknown type."""
    if device.type not in ACCELERATORS:
        return None
    # `cuda` is the current card, and must give the same object as `cuda:0`.
    indexed = torch.empty(0, device=device).device if device.index is None else device
    return ACCELERATORS[device.type](indexed)


def free_memory(device: torch.device) -> int:
    """Return the bytes that new tensors can take on a card, or else on the host."""
    card = accelerator_of(device)
    return card.free_memory() if card else free_host_memory()
