"""What FSDP and DeepSpeed share: plain stand-ins for the modules whose weights they shard."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinkrl.data.batch import Batch
from thinkrl.engine.base import Engine, ModuleT
from thinkrl.models.policies.base import Policy, Quantity, Scores


class ShardedEngine(Engine):
    """An engine whose ranks each hold a slice of the weights, or of the optimiser's state."""

    in_lockstep = True
    _twins: dict[int, Any]
    _device: torch.device

    def _make_twins(self, modules: Sequence[nn.Module]) -> None:
        """Copy the modules without their weights. It must come before any hooks are added."""
        stand_ins: dict[int, Any] = {}
        for layer in nn.ModuleList(modules).modules():
            for weight in layer.parameters(recurse=False):
                stand_ins[id(weight)] = nn.Parameter(weight.new_empty(0), weight.requires_grad)
            # AdaLoRA notes there what it has pruned, which saving must know.
            if (adapters := vars(layer).get("peft_config")) is not None:
                stand_ins[id(adapters)] = adapters
        twins = copy.deepcopy(list(modules), stand_ins)
        self._twins = {id(m): t.to(self._device) for m, t in zip(modules, twins, strict=True)}

    @contextmanager
    def unsharded(self, module: ModuleT, *, to_save: bool = False) -> Iterator[ModuleT]:
        """Fill the module's twin for the block. It has no hooks, so no rank waits for another."""
        twin = self._twins.get(id(module))
        if twin is None or not isinstance(module, nn.Module):
            yield module
            return
        narrow = {} if to_save else _autocast_dtypes(twin)
        for name, placeholder in twin.named_parameters():
            whole = self.whole(module.get_parameter(name))
            if not to_save:
                placeholder.data = whole.to(narrow.get(placeholder, whole.dtype))
            elif self.ranks.is_main:
                placeholder.data = whole.cpu()
        try:
            yield twin
        finally:
            for placeholder in twin.parameters():
                placeholder.data = placeholder.new_empty(0, device=self._device)

    def _for_saving(self, tensor: Tensor) -> Callable[[], Tensor]:
        # A checkpoint gathers one tensor at a time, so that no rank holds them all.
        return partial(self.whole, tensor)


def _autocast_dtypes(module: nn.Module) -> dict[Tensor, torch.dtype]:
    """Return the weights that autocast would round anyway, and that can so take half the memory."""
    dtype = getattr(module, "compute_dtype", None) or torch.float32
    linear: dict[Tensor, bool] = {}
    for layer in module.modules():
        # A head with one output, such as an exit gate, runs outside autocast.
        is_rounded = type(layer) is nn.Linear and layer.out_features > 1
        for weight in layer.parameters(recurse=False):
            linear[weight] = linear.get(weight, True) and is_rounded
    return {weight: dtype for weight, is_linear in linear.items() if is_linear}


def call(work: Callable[[], Any]) -> Any:
    """The `forward` of a module that exists to fire its hooks around any work."""
    return work()


def score_through(policy: Policy, root: nn.Module) -> None:
    """Make `policy.score` run inside a call of `root`, whose hooks gather the weights."""
    score = policy.score

    def routed(batch: Batch, want: Sequence[Quantity] = ("logprobs",)) -> Scores:
        return Scores(root(lambda: score(batch, want).quantities))

    vars(policy)["score"] = routed
