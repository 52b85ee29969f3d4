"""Tiny checkpoints in the layouts in which today's models are published."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file

from tests import tiny

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "pad_token_id": 3,
}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
TEXT = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "gemma3_text": _WINDOW,
    "gemma4_text": {
        **_WINDOW,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {**_WINDOW, **_LOCAL_EXPERTS},
    "olmo3": _WINDOW,
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "n_routed_experts": 2,
        "num_experts_per_tok": 1,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "granitemoehybrid": {
        **_LOCAL_EXPERTS,
        "layer_types": ["mamba", "attention"],
        "shared_intermediate_size": 16,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}

_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VIT |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
# Each is the language model's settings, and the rest of the config.
WITH_TOWER = {
    "qwen3_5": (TEXT["qwen3_5_text"], {"vision_config": _QWEN_VIT}),
    "qwen3_5_moe": (TEXT["qwen3_5_moe_text"], {"vision_config": _QWEN_VIT}),
    "gemma3": (_WINDOW, {"vision_config": _VIT, "mm_tokens_per_image": 4}),
    "gemma4": (
        TEXT["gemma4_text"],
        {
            "vision_config": {**_VIT, "num_key_value_heads": 2, "position_embedding_size": 16},
            "audio_config": {**_VIT, "subsampling_conv_channels": [4, 4], "output_proj_dims": 16},
        },
    ),
    "mistral3": (
        {"model_type": "mistral"},
        {"vision_config": {**_VIT, "model_type": "pixtral", "head_dim": 8}},
    ),
    "llama4": (
        {**_LOCAL_EXPERTS, "intermediate_size_mlp": 32},
        {"vision_config": {**_VIT, "projector_input_dim": 16, "projector_output_dim": 16}},
    ),
    "qwen2_5_vl": (_MROPE, {"vision_config": _QWEN_VIT}),
    "qwen3_vl": (_MROPE, {"vision_config": {**_QWEN_VIT, "deepstack_visual_indexes": [0]}}),
    "llava": (
        {"model_type": "llama"},
        {"vision_config": {**_VIT, "model_type": "clip_vision_model"}},
    ),
}
PROCESSOR_FILES = {
    "preprocessor_config.json": {"image_processor_type": "OfAnotherRelease", "image_std": [0.25]},
    "processor_config.json": {"processor_class": "OfAnotherRelease"},
}
TOKENS = torch.arange(4, 24)[None]


def make_config(kind, **changes):
    if kind in TEXT:
        return hf.AutoConfig.for_model(kind, **{**SIZES, **TEXT[kind], **changes})
    text, rest = json.loads(json.dumps(WITH_TOWER[kind]))
    return hf.AutoConfig.for_model(kind, text_config={**SIZES, **text, **changes}, **rest)


def save_checkpoint(folder, kind, **changes):
    """Any processor files are such that no processor loads from them."""
    torch.manual_seed(0)
    auto_class = hf.AutoModelForCausalLM if kind in TEXT else hf.AutoModelForImageTextToText
    auto_class.from_config(make_config(kind, **changes)).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    for name, content in PROCESSOR_FILES.items() if kind in WITH_TOWER else ():
        (folder / name).write_text(json.dumps(content))
    return folder


def load_as_published(folder):
    """Load the class that the config names, which must take every tensor and lack none."""
    own_class = getattr(hf, hf.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = own_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def is_in_tower(name):
    return any(word in name for word in ("vis", "audio", "projector"))


@torch.no_grad()
def logits_of(model):
    return model.eval()(input_ids=TOKENS).logits
