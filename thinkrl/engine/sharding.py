"""Laying a policy out over the device meshes: its layers divided, and then sharded by FSDP2."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from thinkrl.engine.layout import Meshes
from thinkrl.engine.model_parallel import ModelParallel
from thinkrl.engine.sharded import ShardingRoot, sharded_layers
from thinkrl.models.attention.context_parallel import ContextParallel
from thinkrl.models.experts.finding import find_routers
from thinkrl.models.loading.sharded import is_matrix, replace_weights, whole_tensor
from thinkrl.models.policies.base import Policy
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.utils.errors import InputError, ThinkRLError

# In units of the compute precision: the gathered weight, its gradient, and that in float32.
_ROOT_COPIES = 4
# A layer also has the buffer that it was gathered into, and the next one is on its way.
_LAYER_COPIES = 7


@dataclass
class Sharding:
    """What an engine needs to know of the policies that `shard` has laid out.

    Attributes:
        averaged: For each of FSDP's weights, the ranks over which it averages the gradient.
        with_partial_gradient: See `ModelParallel.partial`.
        gathered_bytes: The most that the gathered weights and their gradients take in a pass.
    """

    meshes: Meshes
    device: torch.device
    averaged: dict[Tensor, int] = field(default_factory=dict)
    with_partial_gradient: set[Tensor] = field(default_factory=set)
    gathered_bytes: int = 0

    def shard(self, policy: Policy) -> None:
        """Lay out a policy whose weights are whole, or as `loading_sharded` left them.

        A layer at a time is gathered and cut anew. Vectors, scalar heads, routers and an adapter
        stay whole and in their own precision: they are small, and rounding them would show.
        """
        dtype = getattr(policy, "compute_dtype", None) or torch.float32
        # DoRA divides by the norm of the stored weight, so a rounded one would move the model.
        is_dora = any("lora_magnitude_vector" in name for name, _ in policy.named_parameters())
        gathered_dtype = None if dtype == torch.float32 or is_dora else dtype
        precision = MixedPrecisionPolicy(gathered_dtype, torch.float32, cast_forward_inputs=False)
        parallel = self._model_parallel(policy)
        if precision.param_dtype is not None:
            _keep_residual_precision(policy)
        is_trained = any(weight.requires_grad for weight in policy.parameters())
        # A frozen model's matrices are only ever gathered in the compute precision.
        is_averaged = policy.averaged_weights and not getattr(policy, "is_adapted", False)
        stored_dtype = None if is_trained or is_averaged else precision.param_dtype
        root, sizes = ShardingRoot([policy]), []
        for unit in (*reversed(sharded_layers(policy)), root):
            self._make_whole(policy, unit, _small_weights(policy, parallel), stored_dtype)
            if parallel is not None:
                parallel.divide(unit)
            small = _small_weights(policy, parallel)
            options = {"mp_policy": precision, "ignored_params": small}
            sizes.append(sum(local(w).numel() for w in self._unsharded(unit) if w not in small))
            for module in unit.modules():
                if parallel and module in parallel.experts and not isinstance(module, FSDPModule):
                    self._fully_shard(module, self.meshes.experts["shard"], **options)
            self._fully_shard(unit, self.meshes.dense["shard"], **options)
        root.to(self.device)
        policy.set_score_hook(root.__call__)
        if not any(weight in self.averaged for weight in policy.parameters()):
            raise ThinkRLError(f"FSDP was asked for, but sharded none of {type(policy).__name__}.")
        if is_trained:
            copies = _ROOT_COPIES * sizes.pop() + _LAYER_COPIES * max(sizes, default=0)
            self.gathered_bytes += dtype.itemsize * copies
        if parallel is not None:
            self.with_partial_gradient |= parallel.partial

    def _model_parallel(self, policy: Policy) -> ModelParallel | None:
        layout = self.meshes.layout
        if layout.ranks_per_pass == layout.expert == 1:
            return None
        if not isinstance(policy, TransformerPolicy):
            raise InputError(f"A {type(policy).__name__} cannot be divided as {layout}. Remove it.")
        context = ContextParallel(self.meshes.context if layout.context > 1 else None)
        policy.divide_passes(layout.tensor, context)
        return ModelParallel(policy.transformer, self.meshes)

    def _make_whole(
        self, policy: Policy, unit: nn.Module, small: set[nn.Parameter], dtype: torch.dtype | None
    ) -> None:
        """Gather a unit's weights onto the device, its matrices in `dtype` if that is given."""
        whole = {}
        for weight in self._unsharded(unit):
            if weight not in small or isinstance(weight, DTensor):
                stored = weight.to(dtype) if dtype and weight not in small else weight
                whole[weight] = whole_tensor(stored).to(self.device)
        replace_weights(policy, whole)

    def _unsharded(self, unit: nn.Module) -> list[nn.Parameter]:
        """Return the weights of a unit that belong to none of the units inside it."""
        inner = (module for module in unit.modules() if isinstance(module, FSDPModule))
        taken = {weight for module in inner for weight in module.parameters()}
        return [weight for weight in unit.parameters() if weight not in taken]

    def _fully_shard(self, unit: nn.Module, mesh: DeviceMesh, **options: Any) -> None:
        axis = partial(_sharded_axis, mesh.size())
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, shard_placement_fn=axis, **options)
        for weight in unit.parameters():
            if weight not in options["ignored_params"]:
                self.averaged.setdefault(weight, mesh.size())


def local(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _sharded_axis(num_ranks: int, weight: nn.Parameter) -> Shard:
    """With fewer experts than ranks, some ranks would hold them all. So their rows are cut."""
    is_uneven_stack = weight.ndim == 3 and len(local(weight)) % num_ranks
    return Shard(1 if is_uneven_stack and local(weight).shape[1] % num_ranks == 0 else 0)


def _small_weights(policy: Policy, parallel: ModelParallel | None) -> set[nn.Parameter]:
    is_adapted = getattr(policy, "is_adapted", False)
    small = {w for router in find_routers(policy) for w in router.parameters(recurse=False)}
    others = (
        w
        for name, w in policy.named_parameters()
        if not is_matrix(name, w)
        or (is_adapted and (w.requires_grad or name in policy.averaged_weights))
    )
    return small.union(others, parallel.partial if parallel else ())


def _keep_residual_precision(policy: Policy) -> None:
    """In one process, float32 embeddings keep the residual stream in float32. So they do here."""
    for module in policy.modules():
        if isinstance(module, nn.Embedding) and module.weight.dtype == torch.float32:
            module.register_forward_hook(lambda _, __, embeddings: embeddings.float())
