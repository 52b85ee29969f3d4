"""Data parallelism with all the weights on every rank. One device is the case of one rank."""

from collections.abc import Collection
from contextlib import nullcontext

from torch import Tensor

from thinkrl.engine.base import Engine, ModuleT


class DDPEngine(Engine):
    """All-reduces the gradients once per update.

    torch's `DistributedDataParallel` does so in a backward pass, which every rank must then make.
    Here the ranks may have different numbers of micro-batches, or none.
    """

    def whole(self, weight: Tensor) -> Tensor:
        return weight.detach()

    def unsharded(self, module: ModuleT, *, to_save: bool = False) -> nullcontext[ModuleT]:
        return nullcontext(module)

    def _update(self, frozen: Collection[str], *, is_allowed: bool) -> dict[str, float]:
        self.ranks.all_reduce(self._gradients(frozen), "all-reducing gradients")
        return self._clip_and_step(frozen, is_allowed=is_allowed)
