"""Data parallelism with all the weights on every rank. One device is the case of one rank."""

from collections.abc import Collection
from contextlib import nullcontext

import torch
from torch import Tensor

from thinkrl.engine.base import Engine, ModuleT
from thinkrl.models.kernels.accumulation import accumulating_in_place


class DDPEngine(Engine):
    """All-reduces the gradients once per update.

    torch's `DistributedDataParallel` does so in a backward pass, which every rank must then make.
    Here the ranks may have different numbers of micro-batches, or none.
    """

    def whole(self, weight: Tensor) -> Tensor:
        return weight.detach()

    def unsharded(self, module: ModuleT, *, to_save: bool = False) -> nullcontext[ModuleT]:
        return nullcontext(module)

    def _backward(self, loss: Tensor) -> None:
        # Made during the pass, gradients would lie among its freed activations, and leave only
        # gaps in the heap for those of the next. A single pass needs no room for both at once.
        if len(self._losses) == 1 < self._num_passes:
            for weight in self._named_weights().values():
                weight.grad = torch.zeros_like(weight) if weight.is_cpu else None
        with accumulating_in_place():
            super()._backward(loss)

    def _update(self, frozen: Collection[str], *, is_allowed: bool) -> dict[str, float]:
        self.ranks.all_reduce(self._gradients(frozen), "all-reducing gradients")
        return self._clip_and_step(frozen, is_allowed=is_allowed)
