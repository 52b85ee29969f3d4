"""Muon for the hidden matrices and AdamW for the rest, at one learning rate (arXiv 2502.16982)."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from thinkrl.engine.config import OptimizerChoice, OptimizerConfig
from thinkrl.engine.optimizers.adamw import ChunkedAdamW, Group
from thinkrl.models.experts.finding import stacked_weights


def muon_options(choice: OptimizerChoice) -> dict[str, Any]:
    """Return the arguments of `torch.optim.Muon`. By default, an update is as large as AdamW's."""
    return {"adjust_lr_fn": "match_rms_adamw", **choice.options}


def hidden_matrices(modules: Iterable[nn.Module]) -> set[Tensor]:
    """Return the layers' matrices and the stacked experts, but no embedding and no head."""
    matrices: set[Tensor] = set()
    outer: set[Tensor] = set()
    for layer in nn.ModuleList(modules).modules():
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.ndim == 2 and min(weight.shape) > 1:
            (outer if isinstance(layer, nn.Embedding) else matrices).add(weight)
        matrices.update(stacked_weights(layer).values())
        find_head = getattr(layer, "get_output_embeddings", None)
        if find_head and isinstance(head := find_head(), nn.Module):
            outer.update(head.parameters())
    return matrices - outer


class MuonWithAdamW(ChunkedAdamW):
    """Has `torch.optim.Muon` update the `matrices` one at a time, in float32.

    It takes the arguments of `ChunkedAdamW`, which updates the other weights. Each expert of a
    stack `[experts, :, :]` is orthogonalised on its own.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        config: OptimizerConfig,
        choice: OptimizerChoice,
        rounded: Collection[Tensor],
        seed: int,
        *,
        matrices: Collection[Tensor],
    ) -> None:
        super().__init__(groups, config, choice, rounded, seed)
        self._matrices = set(matrices)
        self._options = muon_options(choice)

    def _working_size(self, weight: Tensor) -> int:
        if weight not in self._matrices:
            return super()._working_size(weight)
        return weight.shape[-2:].numel()

    def _new_moments(self, weight: Tensor, like: Tensor) -> dict[str, Tensor]:
        if weight not in self._matrices:
            return super()._new_moments(weight, like)
        return {"momentum_buffer": like.new_zeros(like.shape)}

    def _update(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        if weight not in self._matrices:
            super()._update(weight, gradient, group)
            return
        shape, size = weight.shape[-2:], weight.shape[-2:].numel()
        options = {**self._options, "lr": group["lr"], "weight_decay": group["weight_decay"]}
        for index, momentum in enumerate(self.state[weight]["momentum_buffer"].view(-1, *shape)):
            span = slice(index * size, (index + 1) * size)
            matrix = self._read(weight, span).detach().view(shape)
            matrix.grad = gradient[span].view(shape).to(matrix)
            muon = torch.optim.Muon([matrix], **options)
            muon.state[matrix]["momentum_buffer"] = momentum
            muon.step()
            self._write(weight, span, matrix.view(-1))
