"""What FSDP and DeepSpeed share: a root to hook into, and unsharded replicas of the modules."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinkrl.engine.base import Engine, ModuleT
from thinkrl.models.experts.finding import takes_choices


class ShardedEngine(Engine):
    """An engine whose ranks each hold a slice of the weights, or of the optimiser's state.

    It takes the arguments of `Engine`, whose modules may still be on the CPU, and its `device`.
    """

    in_lockstep = True
    _replicas: dict[int, Any]
    _device: torch.device

    def _make_replicas(self, modules: Sequence[nn.Module]) -> None:
        """Copy the modules without their weights. It must come before any hooks are added."""
        placeholders: dict[int, Any] = {}
        for layer in nn.ModuleList(modules).modules():
            for weight in layer.parameters(recurse=False):
                placeholders[id(weight)] = nn.Parameter(weight.new_empty(0), weight.requires_grad)
            # AdaLoRA notes there what it has pruned, which saving must know.
            if (adapters := vars(layer).get("peft_config")) is not None:
                placeholders[id(adapters)] = adapters
        replicas = copy.deepcopy(list(modules), placeholders)
        self._replicas = {id(m): t.to(self._device) for m, t in zip(modules, replicas, strict=True)}

    @contextmanager
    def unsharded(self, module: ModuleT, *, to_save: bool = False) -> Iterator[ModuleT]:
        """Fill the module's replica, which has no hooks, so that no rank waits for another."""
        replica = self._replicas.get(id(module))
        if replica is None or not isinstance(module, nn.Module):
            yield module
            return
        dtype = getattr(replica, "compute_dtype", None) or torch.float32
        linear = _linear_weights(replica)
        for name, placeholder in replica.named_parameters():
            whole = self.whole(module.get_parameter(name))
            if not to_save:
                owner = replica.get_submodule(name.rpartition(".")[0])
                is_rounded = placeholder in linear or (whole.ndim == 3 and takes_choices(owner))
                # A forward pass would round these anyway, so they can take half the memory.
                placeholder.data = whole.to(dtype) if is_rounded else whole
            elif self.ranks.is_main:
                placeholder.data = whole.cpu()
        try:
            yield replica
        finally:
            for placeholder in replica.parameters():
                placeholder.data = placeholder.new_empty(0, device=self._device)

    def _for_saving(self, tensor: Tensor) -> Callable[[], Tensor]:
        # A checkpoint gathers one tensor at a time, so that no rank holds them all.
        return partial(self.whole, tensor)


def _linear_weights(module: nn.Module) -> set[Tensor]:
    """Return the weights that are used only in linear layers under autocast."""
    linear: dict[Tensor, bool] = {}
    for layer in module.modules():
        # A head with one output, such as an exit gate, runs outside autocast.
        is_rounded = type(layer) is nn.Linear and layer.out_features > 1
        for weight in layer.parameters(recurse=False):
            linear[weight] = linear.get(weight, True) and is_rounded
    return {weight for weight, is_linear in linear.items() if is_linear}


class ShardingRoot(nn.ModuleList):
    """The module that FSDP or DeepSpeed wraps. Calling it fires their hooks around any work."""

    def forward(self, work: Callable[[], Any]) -> Any:
        """Return `work()`."""
        return work()
