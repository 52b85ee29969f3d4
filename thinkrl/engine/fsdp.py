"""FSDP2 (arXiv 2304.11277): each layer's weights are gathered only while it runs."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from thinkrl.engine.base import Trainable, norm_of
from thinkrl.engine.layout import Meshes
from thinkrl.engine.optimizers.building import OptimizerFactory
from thinkrl.engine.ranks import Ranks
from thinkrl.engine.sharded import ShardedEngine, give_own_parameters
from thinkrl.engine.sharding import Sharding, local
from thinkrl.models.loading.sharded import sharded_like, whole_tensor
from thinkrl.models.policies.base import Policy

_PHASE = "all-reducing gradients"


class FSDPEngine(ShardedEngine):
    """Shards the weights, gradients and moments of every policy, in any `Layout`.

    FSDP reduces each layer's gradient over a replica's ranks during the backward pass. What is left
    is summed once an update: the small weights that stay whole, and the shards of the replicas.
    """

    def __init__(
        self,
        trainables: Mapping[str, Trainable],
        factory: OptimizerFactory,
        policies: Sequence[Policy],
        *,
        ranks: Ranks,
        device: torch.device,
        meshes: Meshes,
    ) -> None:
        self._device, self.layout = device, meshes.layout
        modules = [trainable.module for trainable in trainables.values()]
        self._make_replicas(modules)
        for policy in policies[1:]:
            give_own_parameters(policy, policies[0])
        self._sharding = Sharding(meshes, device)
        for policy in policies:
            self._sharding.shard(policy)
        for module in modules:
            module.to(device)
        super().__init__(trainables, factory, policies, ranks=ranks)

    def whole(self, weight: Tensor) -> Tensor:
        return whole_tensor(weight)

    def copied_bytes(self, casts: int) -> int:
        return self._sharding.gathered_bytes

    def _whole_in(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return whole_tensor(weight.detach().to(dtype))

    def _backward(self, loss: Tensor) -> None:
        # The ranks that divide a pass's tokens each hold all of its loss.
        (loss / self.layout.context).backward()

    def _update(self, frozen: Collection[str], *, is_allowed: bool) -> dict[str, float]:
        self._gradients(frozen)
        sharding, dense = self._sharding, self._sharding.meshes.dense
        whole, divided, sharded = [], [], []
        for weight in self._named_weights().values():
            if (gradient := weight.grad) is None:
                continue
            if not isinstance(gradient, DTensor):
                # The ranks of a tensor axis each have all of it, unless it is a part.
                is_copy = self.layout.tensor > 1 and weight not in sharding.with_partial_gradient
                whole.append(gradient.div_(self.layout.tensor) if is_copy else gradient)
            elif weight in sharding.averaged:
                # Gloo lacks the reduction that would make FSDP sum it.
                sharded.append(local(gradient).mul_(sharding.averaged[weight]))
            else:
                weight.grad = gradient.redistribute(placements=_placements(weight))
                divided.append(local(weight.grad))
        self.ranks.all_reduce(whole, _PHASE)
        self.ranks.all_reduce(divided, _PHASE, dense["shard"])
        self.ranks.all_reduce(divided + sharded, _PHASE, dense["replica"])
        return self._clip_and_step(frozen, is_allowed=is_allowed)

    def _norm(self, gradients: list[Tensor]) -> float:
        """Count each value once, however many ranks hold a copy of it."""
        by_copies: dict[int, list[Tensor]] = {}
        for gradient in gradients:
            copies = self.ranks.count // _num_shards(gradient)
            by_copies.setdefault(copies, []).append(local(gradient))
        squared = torch.zeros((), dtype=torch.float64, device=self._device)
        for copies, shards in by_copies.items():
            squared += norm_of(shards).double().square() / copies
        self.ranks.all_reduce([squared], "clipping the gradient")
        return math.sqrt(squared)

    def _step(self) -> None:
        """AdamW's kernel takes many weights in a call, and those must lie on one mesh."""
        by_mesh: dict[object, dict[nn.Parameter, Tensor | None]] = {}
        for weight in self._named_weights().values():
            by_mesh.setdefault(getattr(weight, "device_mesh", None), {})[weight] = weight.grad
        for gradients in by_mesh.values():
            self.optimizer.zero_grad()
            for weight, gradient in gradients.items():
                weight.grad = gradient
            super()._step()

    def _local(self, weight: Tensor) -> Tensor:
        return local(weight)

    def _placed_like(self, weight: Tensor, value: Tensor) -> Tensor:
        if not isinstance(weight, DTensor):
            return super()._placed_like(weight, value)
        return sharded_like(weight, value)


def _placements(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.placements) if isinstance(tensor, DTensor) else ()


def _num_shards(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())
