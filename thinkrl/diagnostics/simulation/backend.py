"""Adding the simulated device to torch.

This cannot be undone, and torch then takes the device for the machine's accelerator in place of
CUDA. So only a process that exists for the simulation may do it.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._library.utils import lookup_op
from torch._ops import OpOverload
from torch.library import Library
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from thinkrl.diagnostics.simulation.autocast import register_autocast
from thinkrl.diagnostics.simulation.card import SimulatedCard
from thinkrl.diagnostics.simulation.kernels import STAND_INS, fused_attention
from thinkrl.diagnostics.simulation.placeholders import SizesOnly
from thinkrl.diagnostics.simulation.storages import NAME, clone_storage, resize_storage, set_data
from thinkrl.utils.accelerator import ACCELERATORS
from thinkrl.utils.tensors import tensors_in

aten = torch.ops.aten

# torch would compose these of others, where CUDA has a kernel.
_WHOLE = ("_to_copy", "clone", "copy_", "convolution", "convolution_backward", "_grouped_mm")


class _DeviceModule(_DummyBackendModule):
    """`torch.simulated`. Its streams and its random numbers are the CPU's."""

    card: SimulatedCard
    Stream, Event = torch.cpu.Stream, torch.cpu.Event
    current_stream = staticmethod(torch.cpu.current_stream)
    stream = staticmethod(torch.cpu.stream)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def device(self, _: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def get_rng_state(self, _: Any = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, _: Any = None) -> None:
        torch.set_rng_state(state)


_MODULE = _DeviceModule()
# A kernel lasts as long as its library.
_library = cache(partial(Library, kind="IMPL"))


def simulate(total_memory: int, sizes: SizesOnly | None = None) -> SimulatedCard:
    """Put a new card behind the device `simulated`. `SimulatedCard` describes the arguments.

    The card has kernels for bitsandbytes if that has been imported.
    """
    _add_device()
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("bitsandbytes::"):
            _add_kernel(lookup_op(name))
    _MODULE.card = SimulatedCard(total_memory, sizes)
    return _MODULE.card


@cache
def _add_device() -> None:
    _setup_privateuseone_for_python_backend(NAME, _MODULE)
    ACCELERATORS[NAME] = lambda _: _MODULE.card
    torch.UntypedStorage.clone = clone_storage  # type: ignore[method-assign,assignment]
    torch.UntypedStorage.resize_ = resize_storage  # type: ignore[method-assign,assignment]
    torch.Tensor.data = property(torch._C.TensorBase.data.__get__, set_data)  # type: ignore
    # So that `Module.to` sets it, and tied weights stay tied.
    torch._has_compatible_shallow_copy_type = lambda *_: True
    # Otherwise `torch.tensor(..., device=)` would copy to the device below the dispatcher.
    torch._C._set_only_lift_cpu_tensors(True)
    # A device's own thread would not see the dispatch modes, and outlives Python at the exit.
    torch.autograd.set_multithreading_enabled(False)
    with_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in (*with_kernel, *(f"aten::{name}" for name in _WHOLE)):
        if name.startswith("aten::"):
            _add_kernel(lookup_op(name))
    for operator in STAND_INS:
        _add_kernel(operator)
    attention = aten.scaled_dot_product_attention.default
    _library("aten").impl(attention, fused_attention, "AutogradPrivateUse1")
    register_autocast(_library("aten"), _library("_"))


@cache
def _add_kernel(operator: OpOverload) -> None:
    takes_numbers = torch._C._should_allow_numbers_as_tensors(operator._opname)
    kinds = [argument.type for argument in operator._schema.arguments]

    def run(*args: Any, **kwargs: Any) -> Any:
        if not takes_numbers:
            args = tuple(map(partial(_as_declared, args), args, kinds))
        return _MODULE.card.run(operator, *args, **kwargs)

    # These change only sizes and strides, as the CPU's kernel does for any device.
    is_metadata = operator.is_view or operator.overloadpacket is aten.set_
    kernel = partial(operator._op_dk, DispatchKey.CPU) if is_metadata else run
    _library(operator.namespace).impl(operator, kernel, "PrivateUse1")


def _as_declared(args: tuple[Any, ...], value: Any, kind: Any) -> Any:
    """Python is handed a number where C++ had wrapped one in a tensor."""
    if not (isinstance(value, int | float) and isinstance(kind, torch.TensorType)):
        return value
    return torch.tensor(value, dtype=torch.result_type(next(tensors_in(args)), value))
