"""Laying a policy out over the device meshes: its layers divided, and then sharded by FSDP2."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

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
        partial: As in `ModelParallel`.
        gathered_bytes: The most that the gathered weights and their gradients take in a pass.
    """

    meshes: Meshes
    device: torch.device
    averaged: dict[Tensor, int] = field(default_factory=dict)
    partial: set[Tensor] = field(default_factory=set)
    gathered_bytes: int = 0

    def shard(self, policy: Policy) -> None:
        """Lay out a policy whose weights are whole, or as `loading_sharded` left them.

        A layer at a time is gathered and cut anew. Vectors, scalar heads, routers and an adapter
        stay whole and in their own precision: they are small, and rounding them would show.
        """
        dtype = getattr(policy, "compute_dtype", None) or torch.float32
        precision = MixedPrecisionPolicy(
            None if dtype == torch.float32 else dtype, torch.float32, cast_forward_inputs=False
        )
        parallel = self._model_parallel(policy)
        if precision.param_dtype is not None:
            _keep_residual_precision(policy)
        root, sizes = ShardingRoot([policy]), []
        for unit in (*reversed(sharded_layers(policy)), root):
            self._make_whole(policy, unit, _small_weights(policy, parallel), precision.param_dtype)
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
        if any(weight.requires_grad for weight in policy.parameters()):
            copies = _ROOT_COPIES * sizes.pop() + _LAYER_COPIES * max(sizes, default=0)
            self.gathered_bytes += dtype.itemsize * copies
        if parallel is not None:
            self.partial |= parallel.partial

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
        """A frozen matrix is only ever used in the compute precision, so it is stored in that."""
        whole = {}
        for weight in self._unsharded(unit):
            if weight in small and not isinstance(weight, DTensor):
                continue
            is_narrowed = dtype is not None and not weight.requires_grad and weight not in small
            whole[weight] = whole_tensor(weight.to(dtype) if is_narrowed else weight).to(
                self.device
            )
        replace_weights(policy, whole)

    def _unsharded(self, unit: nn.Module) -> list[nn.Parameter]:
        """Return the weights of a unit that belong to none of the units inside it."""
        inner = (module for module in unit.modules() if isinstance(module, FSDPModule))
        taken = {weight for module in inner for weight in module.parameters()}
        return [weight for weight in unit.parameters() if weight not in taken]

    def _fully_shard(self, unit: nn.Module, mesh: DeviceMesh, **options: Any) -> None:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
        for weight in unit.parameters():
            if weight not in options["ignored_params"]:
                self.averaged.setdefault(weight, mesh.size())


def local(tensor: Tensor) -> Tensor:
    """Return the part of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _small_weights(policy: Policy, parallel: ModelParallel | None) -> set[nn.Parameter]:
    is_adapted = getattr(policy, "is_adapted", False)
    small = {w for router in find_routers(policy) for w in router.parameters(recurse=False)}
    others = (
        w for w in policy.parameters() if not is_matrix(w) or (is_adapted and w.requires_grad)
    )
    return small.union(others, parallel.partial if parallel else ())


def _keep_residual_precision(policy: Policy) -> None:
    """In one process, float32 embeddings keep the residual stream in float32. So they do here."""
    for module in policy.modules():
        if isinstance(module, nn.Embedding) and module.weight.dtype == torch.float32:
            module.register_forward_hook(lambda _, __, embeddings: embeddings.float())
