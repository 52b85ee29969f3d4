"""A card that runs each operator on the CPU, and raises, waits and allocates where CUDA would."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from thinkrl.diagnostics.simulation.arguments import map_values
from thinkrl.diagnostics.simulation.kernels import STAND_INS
from thinkrl.diagnostics.simulation.meter import Meter
from thinkrl.diagnostics.simulation.placeholders import SizesOnly
from thinkrl.diagnostics.simulation.storages import NAME, is_freed, is_on_card, on_card, on_host
from thinkrl.utils.accelerator import Accelerator, Graph
from thinkrl.utils.tensors import tensors_in

aten = torch.ops.aten

CONTEXT_BYTES = 2**30
"""What the driver, the kernels and cuBLAS's workspaces take of a card."""

_CPU = torch.device("cpu")
_BLOCK_BYTES = 512
_COPIES = (aten.copy_, aten._to_copy)
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

Call = tuple[OpOverload, tuple[Any, ...], dict[str, Any]]


def _compute(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return STAND_INS.get(operator, operator)(*args, **kwargs)


@dataclass
class _Graph:
    """The calls of a capture, with their arguments as they were, and where their results go."""

    execute: Callable[..., Any]
    calls: list[tuple[Call, Any]] = field(default_factory=list)
    own_memory: set[int] = field(default_factory=set)

    def add(self, call: Call, results: Any) -> None:
        self.calls.append((call, results))
        self.own_memory |= {_address(t) for t in tensors_in(results) if not is_on_card(t)}

    def replay(self) -> None:
        if any(is_freed(t) and _address(t) not in self.own_memory for t in tensors_in(self.calls)):
            raise RuntimeError("A CUDA graph would read memory that was freed after its capture.")
        with torch.no_grad():
            for call, places in self.calls:
                results = self.execute(*call)
                for place, result in zip(tensors_in(places), tensors_in(results), strict=True):
                    if place is not result:
                        self.execute(aten.copy_.default, (place, result), {})


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class SimulatedCard(Accelerator):
    """An Ampere card or a later one. `thinkrl.diagnostics.simulation.backend.simulate` makes one.

    Unless its `meter` gets a limit, it never runs out of memory: `peak_memory` shows by how much a
    real one would.

    Args:
        total_memory: Its size in bytes.
        sizes: Runs the operators, if large tensors are to be placeholders.

    Attributes:
        num_syncs: How often the host has waited for it, as `torch.cuda.set_sync_debug_mode` counts.
        meter: Counts its tensors.
        host: Counts those that are copied from it to the host.
    """

    name = "simulated card"
    has_bfloat16 = True
    uses_tf32 = False

    def __init__(self, total_memory: int, sizes: SizesOnly | None = None) -> None:
        super().__init__(torch.device(NAME, 0))
        self.num_syncs = 0
        self.meter, self.host = Meter(_BLOCK_BYTES), Meter()
        self._total_memory = total_memory
        self._sizes = sizes or SizesOnly(most_values=2**62)
        self._execute = _compute if sizes is None else partial(sizes.run, compute=_compute)
        self._capturing: _Graph | None = None

    def total_memory(self) -> int:
        return self._total_memory

    def free_memory(self) -> int:
        return self._total_memory - CONTEXT_BYTES - self.meter.live

    def allocated_memory(self) -> int:
        return self.meter.live

    def peak_memory(self) -> int:
        return self.meter.peak

    def reset_peak_memory(self) -> None:
        self.meter.reset_peak()

    def release_cached_memory(self) -> None:
        """Nothing is cached."""

    def warm_up(self, function: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        before = self.num_syncs
        return function(), self.num_syncs > before

    def capture(self, function: Callable[[], Tensor]) -> tuple[Graph, Tensor]:
        self._capturing = graph = _Graph(self._execute)
        try:
            return graph, function()
        finally:
            self._capturing = None

    def run(self, operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        """The kernel of every operator."""
        inputs = list(tensors_in((args, kwargs)))
        _check_devices(operator, args, inputs)
        if _makes_the_host_wait(operator, args, kwargs, inputs):
            if self._capturing is not None:
                raise RuntimeError(f"{operator} is not permitted while a graph is being captured.")
            self.num_syncs += 1
        originals: dict[int, Tensor] = {}

        def lower(value: Any) -> Any:
            if isinstance(value, Tensor):
                view = value.detach() if value.is_cpu else on_host(value)
                originals[id(view)] = value
                return view
            return _CPU if isinstance(value, torch.device) else value

        def lift(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if kwargs.get("device") == _CPU:
                self.host.count(storage := value.untyped_storage(), storage.nbytes())
                return value
            if (original := originals.get(id(value))) is None:
                return on_card(value, self.meter)
            is_same = original.shape == value.shape and original.stride() == value.stride()
            return original if is_same else on_card(value, self.meter, into=original)

        call: Call = (operator, map_values(lower, args), map_values(lower, kwargs))
        if self._capturing is None:
            return map_values(lift, self._execute(*call))
        self._capturing.add(call, results := self._sizes.skip(*call))
        return map_values(lift, results)


def _check_devices(operator: OpOverload, args: tuple[Any, ...], inputs: list[Tensor]) -> None:
    if operator.overloadpacket in _COPIES:
        return
    if operator.overloadpacket in _INDEXING:
        inputs = list(tensors_in((args[0], args[2:])))
    # A tensor without dimensions passes as a number, unless it is to be written.
    is_written = operator._schema.is_mutable and isinstance(args[0], Tensor) and args[0].is_cpu
    if is_written or any(tensor.is_cpu and tensor.ndim for tensor in inputs):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} found {NAME}:0 and cpu."
        )


def _makes_the_host_wait(
    operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]
) -> bool:
    if operator.overloadpacket in _COPIES:
        devices = {tensor.device.type for tensor in inputs}
        return len(devices | {(kwargs.get("device") or inputs[0].device).type}) > 1
    if operator.overloadpacket in _INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1]))
    if operator is aten._grouped_mm.default:
        # Only bfloat16 has a kernel. Any other dtype is a loop over offsets that the host reads.
        return bool(args[0].dtype != torch.bfloat16)
    return bool(_READS_VALUES.intersection(operator.tags)) and kwargs.get("output_size") is None
