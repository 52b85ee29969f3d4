"""The routers' load-balancing loss (Switch Transformers, arXiv 2101.03961), as in transformers.

Over all tokens and layers, let f_e be the mean number of times that expert e is among a token's
top k, and P_e the mean probability that a router gives it. With E experts,

    aux_loss = E sum_e f_e P_e.

f has no gradient. So once it is known for an update, the loss is a sum over the tokens.
"""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.models.loading.runnable import configs_of

_COEF_KEYS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_TOP_K_KEYS = ("num_experts_per_tok", "moe_top_k")


@dataclass(frozen=True)
class BalancingLoss:
    """The loss's weight beside the algorithm's, and how many experts a token is sent to."""

    coef: float
    top_k: int

    def sums(self, logits: Tensor, repeats: Tensor) -> tuple[Tensor, Tensor]:
        """Return how often each expert is chosen, and the sum of its probabilities, each `[E]`.

        `logits` `[N, E]` are one router's, and each token counts `repeats` `[N]` times.
        """
        probabilities = logits.softmax(-1, dtype=torch.float32)
        choices = probabilities.topk(self.top_k).indices
        counts = count_choices(choices, repeats, logits.shape[1])
        return counts, (probabilities * repeats[:, None]).sum(0)

    def value(self, counts: Tensor, probabilities: Tensor) -> Tensor:
        """Return the loss, without `coef`, or the share of it that some of the tokens have.

        Both are `sums`, added up over the layers: `counts` over all the tokens of the update.
        """
        num_tokens = counts.sum().clamp(min=1) / self.top_k
        return len(counts) * ((counts / num_tokens) * (probabilities / num_tokens)).sum()


def count_choices(choices: Tensor, repeats: Tensor, num_experts: int) -> Tensor:
    """Return `[E]`: how often each expert is in `choices` `[N, k]`, whose rows count `repeats`."""
    # Some routers can also choose no expert, by a higher index. `bincount` would wait for a GPU.
    counts = repeats.new_zeros(num_experts + 1)
    index = choices.clamp(max=num_experts).flatten().long()
    return counts.scatter_add_(0, index, repeats[:, None].expand_as(choices).flatten())[:-1]


def asked_loss(model: PreTrainedModel) -> BalancingLoss | None:
    """Return the loss that a model's config asks for, if any."""
    if not any(getattr(config, "output_router_logits", False) for config in configs_of(model)):
        return None
    coef, top_k = _setting(model, _COEF_KEYS), _setting(model, _TOP_K_KEYS)
    return BalancingLoss(coef, top_k) if coef and top_k else None


def is_own_loss(routers: Collection[nn.Module]) -> bool:
    """Whether the code of the routers' model has this loss. Some have none, and a few another."""
    files = {sys.modules.get(type(router).__module__) for router in routers}
    functions = [getattr(file, "load_balancing_loss_func", None) for file in files]
    return bool(functions) and all(own is not None and _agrees(own) for own in functions)


def _agrees(own: Callable[..., Any]) -> bool:
    logits = 3 * torch.arange(48.0, device="cpu").square().sin().view(12, 4)
    loss = BalancingLoss(coef=1.0, top_k=2)
    expected = loss.value(*loss.sums(logits, torch.ones(12, dtype=torch.long, device="cpu")))
    try:
        return torch.allclose(own(logits.chunk(2), num_experts=4, top_k=2), expected)
    except (TypeError, ValueError, RuntimeError):
        return False


def _setting(model: PreTrainedModel, keys: Collection[str]) -> Any:
    configs = (model.config.get_text_config(), *configs_of(model))
    values = (getattr(config, key, None) for config in configs for key in keys)
    return next((value for value in values if value is not None), None)
