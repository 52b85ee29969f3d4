"""An adapter as two matrices for each linear layer, which is all that a server's LoRA computes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from thinkrl.peft.merging import Whole, identity

Factors = dict[str, tuple[Tensor, Tensor]]
"""By a layer's name, A and B, all of one rank. The layer's weight gains exactly B @ A."""


def why_not_plain_lora(model: PreTrainedModel) -> str | None:
    """Return why the factors of a model's adapter would not be all of it, or None if they are."""
    config = model.active_peft_config
    if (kind := config.peft_type.value) != "LORA":
        return f"the adapter is {kind}, not LoRA"
    if len(model.active_adapters) > 1:
        return "several adapters are active"
    if config.bias != "none" or config.lora_bias:
        return "the adapter trains biases"
    if config.modules_to_save or config.trainable_token_indices:
        return "the adapter trains whole layers or embeddings"
    head = model.get_output_embeddings()
    for name, layer in _adapted_layers(model).items():
        if layer is head or not isinstance(layer.base_layer, nn.Linear):
            return f"the adapter is on {name}, which is not a plain linear layer of the trunk"
        if layer.lora_variant:
            return f"the adapter is {'DoRA' if config.use_dora else 'a variant of LoRA'}"
    return None


def lora_rank(model: PreTrainedModel) -> int:
    """Return the highest rank in a plain LoRA adapter."""
    return max(int(layer.r[model.active_adapter]) for layer in _adapted_layers(model).values())


def rank_of(factors: Factors) -> int:
    """Return the rank that all the factors have."""
    return len(next(iter(factors.values()))[0])


@torch.no_grad()
def lora_factors(model: PreTrainedModel, whole: Whole = identity) -> Factors:
    """Return a plain LoRA adapter on the CPU. `merged_tensors` describes `whole`.

    Each layer's scale goes into its B, and zeros fill up lower ranks, so that a reader needs to
    know nothing of rsLoRA or of patterns of ranks and alphas.
    """
    adapter, rank = model.active_adapter, lora_rank(model)
    factors = {}
    for name, layer in _adapted_layers(model).items():
        a, b = (whole(m[adapter].weight).cpu().float() for m in (layer.lora_A, layer.lora_B))
        lacking = rank - len(a)
        factors[name] = pad(a, (0, 0, 0, lacking)), pad(b * layer.scaling[adapter], (0, lacking))
    return factors


def _adapted_layers(model: PreTrainedModel) -> dict[str, Any]:
    modules = model.get_base_model().named_modules()
    return {name: module for name, module in modules if hasattr(module, "base_layer")}
