"""Tiny mixtures of experts, and what transformers alone makes of a batch with them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

_COMMON = {
    "vocab_size": tiny.VOCAB_SIZE + 4,  # Some models' tokenizer classes add a token.
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "pad_token_id": None,
}
_NARROW = {"num_experts": 4, "moe_intermediate_size": 16}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": _NARROW,
    "olmoe": {"num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 5},
    "qwen3_5_moe_text": {
        **_NARROW,
        **_DELTA_NET,
        "shared_expert_intermediate_size": 16,
        "head_dim": 16,
    },
    "granitemoehybrid": {
        **_MAMBA,
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
        "layer_types": ["mamba", "attention"],
    },
    # Its attention is a mixture too, and its experts lack transformers' interface.
    "jetmoe": {"num_local_experts": 4, "kv_channels": 8},
    "deepseek_v3": {
        **_LATENT,
        "num_key_value_heads": 4,
        "v_head_dim": 8,
        "n_routed_experts": 4,
        "n_group": 2,
        "topk_group": 1,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
    },
    "gemma4_text": {
        **_NARROW,
        "enable_moe_block": True,
        "top_k_experts": 2,
        "head_dim": 8,
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "lfm2_moe": {**_NARROW, "num_dense_layers": 0, "layer_types": ["conv", "full_attention"]},
    # Its router subclasses nn.Linear, and every expert sees every token.
    "llama4_text": {
        "num_local_experts": 4,
        "intermediate_size": 40,
        "intermediate_size_mlp": 24,
        "head_dim": 8,
    },
}
WITH_A_LOSS = list(MIXTURES)[:7]
COEF = 0.5
ASKING = {"output_router_logits": True, "router_aux_loss_coef": COEF, "aux_loss_coef": COEF}


def make_mixture(name, auto_class=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **{**_COMMON, **MIXTURES[name], **changes})
    return _with_uneven_routers(auto_class.from_config(config))


def make_wrapped(**changes):
    """Qwen3.5 as it is published: the language model beside a vision tower."""
    torch.manual_seed(0)
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    text = {**_COMMON, **MIXTURES["qwen3_5_moe_text"], **changes}
    config = AutoConfig.for_model(
        "qwen3_5_moe", text_config=text, vision_config={**tower, "out_hidden_size": 32}
    )
    return _with_uneven_routers(AutoModelForImageTextToText.from_config(config))


def save_mixture(folder, name, **changes):
    make_mixture(name, **changes).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def _with_uneven_routers(model):
    """Some routers and biases start at 0, where every choice is a tie and a bias cannot show."""
    with torch.no_grad():
        for weight in model.parameters():
            if not weight.any():
                weight.normal_(std=0.2)
    return model.eval()


def padded_output(model, rows, **options):
    return model(
        rows["input_ids"], attention_mask=rows["attention_mask"], use_cache=False, **options
    )


def padded_logprobs(model, rows):
    """`[B, T]`, 0 outside the loss mask."""
    logprobs = padded_output(model, rows).logits[:, :-1].float().log_softmax(-1)
    taken = logprobs.gather(2, rows["input_ids"][:, 1:, None])[..., 0]
    return torch.nn.functional.pad(taken, (1, 0)) * rows["loss_mask"]
