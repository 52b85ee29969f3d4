"""`short` on random weights in the layer patterns of today's models."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_SIZES = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
# Three DeltaNet layers to one of attention, and five windowed layers to one without a window.
PATTERNS: dict[str, dict[str, Any]] = {
    "hybrid": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "windowed": {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 128},
}


def save_pattern(name: str, tokenizer_name: str, folder: Path) -> str:
    """Write a random model with that pattern and that tokenizer, and return its folder."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    ids = {f"{t}_token_id": getattr(tokenizer, f"{t}_token_id") for t in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(**PATTERNS[name], **_SIZES, **ids, vocab_size=len(tokenizer))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / name)
    return str(folder / name)
