"""FSDP2 (arXiv 2304.11277): each layer's weights are gathered only while it runs."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from thinkrl.engine.base import Trainable
from thinkrl.engine.optimizers.building import OptimizerFactory
from thinkrl.engine.ranks import Ranks
from thinkrl.engine.sharded import ShardedEngine, ShardingRoot
from thinkrl.models.patching import checkpointable_layers
from thinkrl.models.policies.base import Policy
from thinkrl.utils.errors import ThinkRLError


class FSDPEngine(ShardedEngine):
    """Shards the weights, gradients and moments of every policy.

    An adapter is small, so it is replicated on each rank over its sharded base. peft's own code
    then works on it unchanged.
    """

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        factory: OptimizerFactory,
        policies: Sequence[Policy],
        *,
        ranks: Ranks,
        device: torch.device,
    ) -> None:
        self._device = device
        modules = [trainable.module for trainable in trainables.values()]
        self._make_replicas(modules)
        mesh = init_device_mesh(device.type, (ranks.count,))
        for policy in policies[1:]:
            _give_own_parameters(policy, policies[0])
        roots = [_shard(policy, mesh) for policy in policies]
        for module in (*modules, *roots):
            module.to(device)
        super().__init__(trainables, factory, policies, ranks=ranks)

    def whole(self, weight: Tensor) -> Tensor:
        weight = weight.detach()
        return weight.full_tensor() if isinstance(weight, DTensor) else weight

    def _update(self, frozen: Collection[str], *, is_allowed: bool) -> dict[str, float]:
        gradients = self._gradients(frozen)
        replicated = [gradient for gradient in gradients if not isinstance(gradient, DTensor)]
        self.ranks.all_reduce(replicated, "all-reducing gradients")
        # FSDP has averaged the others. Gloo lacks the reduction that would make it sum them.
        if sharded := [gradient for gradient in gradients if isinstance(gradient, DTensor)]:
            torch._foreach_mul_([gradient.to_local() for gradient in sharded], self.ranks.count)
        return self._clip_and_step(frozen, is_allowed=is_allowed)

    def _local(self, weight: Tensor) -> Tensor:
        return weight.to_local() if isinstance(weight, DTensor) else weight

    def _placed_like(self, weight: Tensor, value: Tensor) -> Tensor:
        if not isinstance(weight, DTensor):
            return super()._placed_like(weight, value)
        # Every rank has read the same value, so each takes its slice and nothing is sent.
        mesh, placements = weight.device_mesh, weight.placements
        return distribute_tensor(value, mesh, placements, src_data_rank=None).clone()


def _give_own_parameters(policy: Policy, other: Policy) -> None:
    """A reference shares an adapter's base, and would keep it whole on the device."""
    own = {w: nn.Parameter(w.data, False) for w in other.parameters() if not w.requires_grad}
    for layer in policy.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            layer.register_parameter(name, own.get(weight, weight))


def _shard(policy: Policy, mesh: DeviceMesh) -> ShardingRoot:
    is_adapted = getattr(policy, "is_adapted", False)
    whole = {weight for weight in policy.parameters() if is_adapted and weight.requires_grad}
    root = ShardingRoot([policy])
    for unit in (*reversed(checkpointable_layers(policy)), root):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
    policy.set_score_hook(root.__call__)
    if not any(isinstance(weight, DTensor) for weight in policy.parameters()):
        raise ThinkRLError(f"FSDP was asked for, but sharded none of {type(policy).__name__}.")
    return root
