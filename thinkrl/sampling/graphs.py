"""Replaying a forward pass as a CUDA graph.

A decoding pass is a thousand kernels of a few microseconds each, and Python takes ten times as
long to launch them as the GPU takes to run them. A graph launches them all at once.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor

from thinkrl.sampling.cpu_graph import CpuGraph
from thinkrl.utils.accelerator import Accelerator, Graph, accelerator_of
from thinkrl.utils.errors import first_line
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import is_out_of_memory


@dataclass(frozen=True)
class _Recording:
    graph: Graph
    inputs: Sequence[Tensor]
    output: Tensor


@dataclass
class _Recordings:
    """All the graphs on a card, which `Accelerator.capture` wants to be dropped together."""

    owner: object = None
    by_shapes: dict[Hashable, _Recording | None] = field(default_factory=dict)


_ON_CARD: defaultdict[Accelerator, _Recordings] = defaultdict(_Recordings)


class Graphs:
    """Runs a function of tensors: as it is the first time that it sees their shapes, then replayed.

    The function may only read tensors that stay in place until `forget` is called. One that waits
    for the device, as routing to experts can, cannot be recorded, and is then always run as it is.
    Graphs are made while `is_on`, which is only on a GPU. A CPU has `on_cpu` instead.
    """

    def __init__(self, device: torch.device) -> None:
        self._card = accelerator_of(device)
        self.is_on = self._card is not None
        self.on_cpu = CpuGraph()
        self._identity = object()
        self._was_out_of_memory = False

    def forget(self) -> None:
        """Never replay the graphs so far, because a tensor that they read has been replaced."""
        self._identity = object()
        self.on_cpu.forget()

    def run(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. It must be the same function each time."""
        if not self.is_on or self._card is None:
            return function(*inputs)
        recordings, shapes = self._recordings(self._card), tuple(t.shape for t in inputs)
        if shapes not in recordings:
            recordings[shapes] = None
            output, has_synced = self._card.warm_up(partial(function, *inputs))
            if has_synced:
                self._turn_off(self._card, "the model's own code waits for the GPU in every pass")
            return output
        recording = recordings[shapes] or self._record(self._card, function, inputs)
        if recording is None:
            return function(*inputs)
        recordings[shapes] = recording
        for place, tensor in zip(recording.inputs, inputs, strict=True):
            place.copy_(tensor)
        recording.graph.replay()
        return recording.output.clone()

    def _recordings(self, card: Accelerator) -> dict[Hashable, _Recording | None]:
        recordings = _ON_CARD[card]
        if recordings.owner is not self._identity:
            recordings.owner = self._identity
            recordings.by_shapes.clear()
        return recordings.by_shapes

    def _record(
        self, card: Accelerator, function: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> _Recording | None:
        places = [tensor.clone() for tensor in inputs]
        try:
            graph, output = card.capture(partial(function, *places))
        except RuntimeError as error:
            # A capture runs no kernel, so the pass can still be made in the usual way.
            if is_out_of_memory(error) and not self._was_out_of_memory:
                # During a capture, the allocator cannot hand back the blocks that it caches.
                self._was_out_of_memory = True
                card.release_cached_memory()
                self.forget()
            else:
                self._turn_off(card, f"a pass could not be recorded ({first_line(error)})")
            return None
        self._was_out_of_memory = False
        _log_once(card, logging.INFO, "Decoding passes are replayed as CUDA graphs.")
        return _Recording(graph, places, output)

    def _turn_off(self, card: Accelerator, reason: str) -> None:
        self.is_on = False
        _log_once(card, logging.WARNING, f"Decoding is slower, without CUDA graphs: {reason}.")


@cache
def _log_once(card: Accelerator, level: int, message: str) -> None:
    logger.log(level, message)
