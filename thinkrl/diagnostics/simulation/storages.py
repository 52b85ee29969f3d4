"""Tensors that claim the simulated device, over the memory of CPU tensors.

They are plain tensors and no subclass, so `Module.to`, `.data`, `deepcopy` and bitsandbytes' own
subclasses treat them as they do a GPU's.
"""

import weakref
from typing import cast

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKey

from thinkrl.diagnostics.simulation.meter import Meter

NAME = "simulated"

_SET = torch.ops.aten.set_.source_Storage_storage_offset


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over the memory of a simulated one."""
    storage, view = (
        vars(tensor.untyped_storage()).get("on_host"),
        torch.empty(0, dtype=tensor.dtype),
    )
    if storage is None:
        return view
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_card(tensor: Tensor, meter: Meter, into: Tensor | None = None) -> Tensor:
    """Return a simulated tensor over the memory of a CPU one, or point `into` at that memory."""
    if into is None:
        into = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    storage = _card_storage(tensor.untyped_storage(), meter)
    _SET._op_dk(
        DispatchKey.CPU, into, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return into


def clone_storage(storage: UntypedStorage) -> UntypedStorage:
    """Stand in for `UntypedStorage.clone`, which wants an allocator that only C++ can give."""
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return as_bytes.set_(storage, 0, (storage.nbytes(),), (1,)).clone().untyped_storage()


def resize_storage(storage: UntypedStorage, size: int) -> UntypedStorage:
    """Stand in for `UntypedStorage.resize_`, with which FSDP frees and regrows gathered weights."""
    if "meter" not in (own := vars(storage)):
        return torch._C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined,no-any-return]
    own["meter"].count(storage, size)
    own["size"] = lambda: size
    return storage


def set_data(tensor: Tensor, value: Tensor) -> None:
    """Stand in for setting `Tensor.data`, which crosses only between torch's own devices."""
    if tensor.device.type == value.device.type:
        torch._C.TensorBase.data.__set__(tensor, value)  # type: ignore[attr-defined]
        return
    gradient, new = tensor.grad if tensor.is_leaf else None, torch._C.TensorBase.detach(value)
    torch._C._swap_tensor_impl(tensor, new.requires_grad_(tensor.requires_grad))
    tensor.grad = None if gradient is None else gradient.to(value.device)


def is_on_card(tensor: Tensor) -> bool:
    """Whether a simulated tensor has ever been over this CPU tensor's memory."""
    return "on_card" in vars(tensor.untyped_storage())


def is_freed(tensor: Tensor) -> bool:
    """Whether it has, and all such tensors are gone."""
    return is_on_card(tensor) and vars(tensor.untyped_storage())["on_card"]() is None


def _card_storage(storage: UntypedStorage, meter: Meter) -> UntypedStorage:
    known: UntypedStorage | None = vars(storage).get("on_card", lambda: None)()
    address, size = storage.data_ptr(), storage.nbytes()
    if known is not None and (known.data_ptr(), known.nbytes()) == (address, size):
        return known
    made = torch._C._construct_storage_from_data_pointer(address, torch.device(NAME, 0), size)
    new = cast(UntypedStorage, made)
    vars(new).update(on_host=storage, meter=meter)
    vars(storage)["on_card"] = weakref.ref(new)
    meter.count(new, size)
    return new
