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
from thinkrl.models.loading.sharded import replace_weights
from thinkrl.models.patching import checkpointable_layers
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.models.vision.tower import decoder_of, has_tower


class ShardedEngine(Engine):
    """An engine whose ranks each hold a slice of the weights, or of the optimiser's state.

    It takes the arguments of `Engine`, and its `device`. The modules may be as
    `loading_sharded` has left them.
    """

    in_lockstep = True
    _replicas: dict[int, Any]
    _device: torch.device

    def _make_replicas(self, modules: Sequence[nn.Module]) -> None:
        """Copy the modules without their weights. It must come before any hooks are added."""
        placeholders: dict[int, Any] = {}
        for layer in nn.ModuleList(modules).modules():
            for weight in layer.parameters(recurse=False):
                placeholders[id(weight)] = nn.Parameter(
                    torch.empty(0, dtype=weight.dtype), weight.requires_grad
                )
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
        dtypes = {placeholder: placeholder.dtype for placeholder in replica.parameters()}
        left_out = _of_the_model(replica) if to_save else set()
        for name, placeholder in replica.named_parameters():
            weight, owner = (
                module.get_parameter(name),
                replica.get_submodule(name.rpartition(".")[0]),
            )
            is_stack = len(self._shape(weight)) == 3 and takes_choices(owner)
            if not to_save and (placeholder in linear or is_stack):
                # A forward pass would round these anyway, so they can take half the memory.
                placeholder.data = self._whole_in(weight, dtype)
            elif placeholder not in left_out:
                whole = self.whole(weight)
                if self.ranks.is_main or not to_save:
                    placeholder.data = whole.cpu() if to_save else whole
        try:
            yield replica
        finally:
            for placeholder, own_dtype in dtypes.items():
                placeholder.data = torch.empty(0, dtype=own_dtype, device=self._device)

    def _whole_in(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return self.whole(weight).to(dtype)

    def for_saving(self, tensor: Tensor) -> Callable[[], Tensor]:
        # A checkpoint gathers one tensor at a time, so that no rank holds them all.
        return partial(self.whole, tensor)


def sharded_layers(policy: nn.Module) -> list[nn.Module]:
    """Return the layers that are each gathered on their own. The rest are for a whole pass.

    A tower belongs to the rest, as the ranks run it for different numbers of images. So do layers
    that share a weight, as Zamba's do, since a weight is gathered for one unit only.
    """
    model = policy.transformer if isinstance(policy, TransformerPolicy) else None
    is_nested = model is not None and has_tower(model.config)
    layers = checkpointable_layers(decoder_of(model) if is_nested else policy)
    weights = {layer: set(layer.parameters()) for layer in layers}

    def overlaps(own: set[nn.Parameter], other: set[nn.Parameter]) -> bool:
        return not (own.isdisjoint(other) or own < other or other < own)

    return [
        layer
        for layer, own in weights.items()
        if not any(overlaps(own, weights[other]) for other in layers if other is not layer)
    ]


def give_own_parameters(policy: nn.Module, other: nn.Module) -> None:
    """A reference shares an adapter's base, but a weight can be sharded for only one policy."""
    shared = set(policy.parameters()) & {w for w in other.parameters() if not w.requires_grad}
    replace_weights(policy, {weight: weight.detach() for weight in shared})


def _of_the_model(policy: nn.Module) -> set[Tensor]:
    """Return the weights that are written without a replica, or under an adapter not at all."""
    if not isinstance(policy, TransformerPolicy):
        return set()
    return {w for w in policy.model.parameters() if not (policy.is_adapted and w.requires_grad)}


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
