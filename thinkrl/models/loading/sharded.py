"""Loading a model of which each rank reads and holds a slice of every matrix.

The result is a stock model whose matrices are DTensors. It has no hooks yet, so it can be copied,
given an adapter and probed like any other, before an engine lays it out for training.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist
from transformers.distributed import DistributedConfig

from thinkrl.utils.tensors import tensors_in

_mesh: ContextVar[DeviceMesh | None] = ContextVar("loading_mesh", default=None)
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__


@contextmanager
def loading_sharded(mesh: DeviceMesh) -> Iterator[None]:
    """Shard each model that the block loads over a 1-D mesh. All its ranks must run the block."""
    token = _mesh.set(mesh)
    try:
        with _GatheringOnUse():
            yield
    finally:
        _mesh.reset(token)


def read_own_share(read: Callable[..., Any]) -> Any:
    """Call `read`, a `from_pretrained`, so that in `loading_sharded` it gives this rank's share."""
    if (mesh := _mesh.get()) is None:
        return read()
    keep_own_slice: Any = partial(_keep_own_slice, mesh)
    with (
        # transformers' own layout would come with hooks, and with units of its own for FSDP.
        patch.object(PreTrainedModel, "maybe_distribute_model", partial(_mark_slices, mesh)),
        register_module_parameter_registration_hook(keep_own_slice),
        # Its threads would read ahead, and hold any whole tensors until their turn.
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        model, report = read(distributed_config=DistributedConfig())
    del model.config.distributed_config
    return model, report


def is_matrix(name: str, weight: Tensor) -> bool:
    """Whether a weight is a matrix or a stack of them. The rest are too small to shard."""
    # Mamba's decay rates have two axes, but no matmul takes them, and they must not be rounded.
    is_multiplied = weight.is_floating_point() and not name.endswith("A_log")
    return is_multiplied and weight.ndim in (2, 3) and weight.shape[-2] > 1


def whole_tensor(tensor: Tensor) -> Tensor:
    """Return a tensor detached and in full. For a DTensor, all its ranks must call this."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(weight: DTensor, value: Tensor) -> DTensor:
    """Return a copy of this rank's slice of a value that every rank has. Nothing is sent.

    Only the indices are distributed, so the rest of a value that is mapped from a file is not read.
    """
    mesh, dims = weight.device_mesh, [getattr(p, "dim", None) for p in weight.placements]
    own = value
    for dim in {dim for dim in dims if dim is not None}:
        along = [
            p if d == dim else Replicate() for p, d in zip(weight.placements, dims, strict=True)
        ]
        shape = [-1 if d == dim else 1 for d in range(value.ndim)]
        indices = torch.arange(value.shape[dim]).view(shape)
        indices = distribute_tensor(indices, mesh, along, src_data_rank=None).to_local()
        own = own.index_select(dim, indices.flatten().to(own.device))
    own = own.to(weight.device, weight.dtype, copy=own is value)
    return DTensor.from_local(
        own, mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )


def gather_weights(model: nn.Module, weights: Iterable[Tensor], device: torch.device) -> None:
    """Make some of a model's weights whole again, on `device`."""
    sharded = (weight for weight in dict.fromkeys(weights) if isinstance(weight, DTensor))
    replace_weights(model, {weight: whole_tensor(weight).to(device) for weight in sharded})


def replace_weights(model: nn.Module, values: Mapping[Any, Tensor]) -> None:
    """Put a new parameter in each place of an old one, so that tied weights stay tied."""
    new = {old: nn.Parameter(value, old.requires_grad) for old, value in values.items()}
    for module in model.modules() if new else ():
        module._parameters.update({n: new[w] for n, w in module._parameters.items() if w in new})


def _mark_slices(mesh: DeviceMesh, skeleton: PreTrainedModel, *_: object) -> PreTrainedModel:
    """Transformers reads only a rank's slice of a weight that it finds to be a DTensor."""
    if _converts_by_slice(skeleton):
        # It cannot stack the experts of a rank that has none.
        matrices = (w for name, w in skeleton.named_parameters() if is_matrix(name, w))
        fitting = (w for w in matrices if w.ndim < 3 or len(w) % mesh.size() == 0)
        slice_of = partial(distribute_tensor, device_mesh=mesh, src_data_rank=None)
        marks = {w: slice_of(w.detach(), placements=[Shard(0)]) for w in fitting}
        replace_weights(skeleton, marks)
    return skeleton


def _converts_by_slice(skeleton: PreTrainedModel) -> bool:
    """Whether the first rows of each weight come from the first rows of the checkpoint's."""
    if getattr(skeleton.config, "quantization_config", None) is not None:
        return False
    return all(
        type(step) is MergeModulelist or (type(step) is Concatenate and step.dim > 0)
        for conversion in get_model_conversion_mapping(skeleton)
        for step in getattr(conversion, "operations", ())
    )


def _keep_own_slice(
    mesh: DeviceMesh, _: nn.Module, name: str, weight: nn.Parameter
) -> nn.Parameter | None:
    """Cut a weight that had to be read whole, as soon as it has been converted."""
    if type(weight) is not nn.Parameter or weight.is_meta or not is_matrix(name, weight):
        return None
    own = distribute_tensor(weight.detach(), mesh, [Shard(weight.ndim - 2)], src_data_rank=None)
    # The slice may be a view, which would keep the whole tensor alive.
    sliced = nn.Parameter(own.clone(), weight.requires_grad)
    vars(sliced).update(vars(weight))
    return sliced


class _GatheringOnUse(TorchFunctionMode):
    """Gathers a sharded weight for the one operation in which it meets a plain tensor."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.__deepcopy__:
            return _copied(args[0]) if isinstance(args[0], DTensor) else func(*args)
        kinds = {isinstance(tensor, DTensor) for tensor in tensors_in((args, kwargs))}
        # Setting `.data` would leave a DTensor's slice as it was, even from another DTensor.
        is_set = func == _SET_DATA and True in kinds
        if kinds != {True, False} and not is_set:
            return func(*args, **kwargs)
        if func is Tensor.copy_ and isinstance(args[0], DTensor):
            return args[0].copy_(sharded_like(args[0], args[1]))
        weight = args[0] if args else None
        args, kwargs = tree_map_only(DTensor, whole_tensor, (args, kwargs))
        if not isinstance(weight, DTensor):
            return func(*args, **kwargs)
        # A write, such as PiSSA's of its residual to `.data`, would be lost with the gathered copy.
        whole = args[0]
        before = (whole.data_ptr(), whole._version)
        result = func(*args, **kwargs)
        if (whole.data_ptr(), whole._version) != before:
            weight.detach().copy_(sharded_like(weight, whole.detach()))
        return weight if result is whole else result


def _copied(weight: Tensor) -> Tensor:
    """Torch's own deep copy fails on a slice that is a view into the checkpoint's file."""
    copy = weight.detach().clone()
    return nn.Parameter(copy, weight.requires_grad) if isinstance(weight, nn.Parameter) else copy
