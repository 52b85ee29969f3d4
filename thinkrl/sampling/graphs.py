"""Replaying a forward pass as a CUDA graph.

A decoding pass is a thousand kernels of a few microseconds each, and Python takes ten times as
long to launch them as the GPU takes to run them. A graph launches them all at once.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    output: Tensor


@dataclass
class _CaptureStream:
    """Where a device's graphs are recorded. The newest keeps their common memory pool alive."""

    stream: torch.cuda.Stream
    newest: torch.cuda.CUDAGraph | None = None


@cache
def _capture_stream(device: torch.device) -> _CaptureStream:
    return _CaptureStream(torch.cuda.Stream(device))


class Graphs:
    """Runs a function of tensors: as it is the first time that it sees their shapes, then replayed.

    The function may only read tensors that stay in place until `forget` is called. One that waits
    for the device, as routing to experts can, cannot be recorded, and is then always run as it is.
    Graphs are made while `is_on`, which is only on a GPU.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_on = device.type == "cuda"
        self._device = device
        self._recordings: dict[Hashable, _Recording | None] = {}

    def forget(self) -> None:
        """Drop all graphs, because a tensor that they read has been replaced."""
        self._recordings.clear()

    def run(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. It must be the same function each time."""
        if not self.is_on:
            return function(*inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._recordings:
            self._recordings[shapes] = None
            return self._warm_up(function, inputs)
        recording = self._recordings[shapes] or self._record(function, inputs)
        self._recordings[shapes] = recording
        for place, tensor in zip(recording.inputs, inputs, strict=True):
            place.copy_(tensor)
        recording.graph.replay()
        return recording.output.clone()

    def _warm_up(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Let the libraries set themselves up, and see whether the function waits."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as seen, self._on_capture_stream():
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(max(mode, 1))
            try:
                output = function(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self.is_on = not any("called a synchronizing" in str(w.message) for w in seen)
        return output

    def _record(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> _Recording:
        places, graph = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
        # torch.cuda.graph would empty the allocator's cache each time, which the update refills.
        with self._on_capture_stream() as capture:
            pool = None if capture.newest is None else capture.newest.pool()
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                output = function(*places)
            finally:
                if torch.cuda.is_current_stream_capturing():
                    graph.capture_end()
            capture.newest = graph
        return _Recording(graph, places, output)

    @contextmanager
    def _on_capture_stream(self) -> Iterator[_CaptureStream]:
        capture, usual = _capture_stream(self._device), torch.cuda.current_stream(self._device)
        capture.stream.wait_stream(usual)
        with torch.cuda.stream(capture.stream):
            yield capture
        usual.wait_stream(capture.stream)
