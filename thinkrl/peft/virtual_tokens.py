"""Checking an adapter that puts trained virtual tokens before the prompt."""

import torch
from torch import nn
from transformers import PreTrainedModel

from thinkrl.models.vision.tower import has_tower
from thinkrl.utils.errors import InputError, first_line


@torch.no_grad()
def settle_virtual_tokens(model: PreTrainedModel) -> None:
    """Give such an adapter the model's embeddings, and refuse it where the model cannot take it."""
    if not hasattr(model, "get_base_model") or not model.active_peft_config.is_prompt_learning:
        return
    base = model.get_base_model()
    if has_tower(base.config):
        # peft takes the first weight as long as the vocabulary in the first part of the model.
        model.word_embeddings = base.get_input_embeddings()
        for module in (module for module in base.modules() if "rope_deltas" in vars(module)):
            module.register_forward_pre_hook(_forget_image_offsets)
    tokens = torch.ones(1, 2, dtype=torch.long, device=base.device)
    inputs = {"input_ids": tokens, "attention_mask": tokens}
    try:
        model(**inputs)
        if has_tower(base.config) and base.can_generate():
            # peft's decoding rewrites the mask and the positions, which such a class may not take.
            model.generate(**inputs, min_new_tokens=2, max_new_tokens=2, do_sample=False)
    except torch.OutOfMemoryError:
        raise
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"peft: {type(base).__name__} cannot take an adapter's virtual tokens "
            f"({first_line(error)}). Use lora."
        ) from error


def _forget_image_offsets(module: nn.Module, _: object) -> None:
    """Text has none. peft drops the positions, and M-RoPE would derive wrong ones from these."""
    vars(module)["rope_deltas"] = None
