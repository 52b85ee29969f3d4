"""Starting a reward model or a critic from a language model's adapter."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from thinkrl.models.loading.pretrained_config import ADAPTER_CONFIG, read_adapter_config
from thinkrl.models.loading.sharded import whole_tensor
from thinkrl.peft.saved_adapter import PREFIX, WEIGHTS, adapter_tensor_names

_HEAD = "lm_head"


def write_with_score(adapter_dir: Path, model: PreTrainedModel, folder: Path) -> None:
    """Copy an adapter without its part of the language head, and with `model`'s own `score`."""
    adapter_tensor_names(adapter_dir)  # It explains a file that is missing or damaged.
    saved = load_file(adapter_dir / WEIGHTS)
    tensors = {name: tensor for name, tensor in saved.items() if _HEAD not in name.split(".")}
    for name, weight in model.get_submodule("score").named_parameters(prefix=f"{PREFIX}score"):
        tensors[name] = whole_tensor(weight).cpu().contiguous()
    save_file(tensors, folder / WEIGHTS)
    config: dict[str, Any] = read_adapter_config(adapter_dir) | {
        "task_type": "SEQ_CLS",
        "ensure_weight_tying": False,
    }
    for key in ("modules_to_save", "target_modules"):
        if isinstance(config.get(key), list):
            config[key] = [name for name in config[key] if name != _HEAD] or None
    if isinstance(tokens := config.get("trainable_token_indices"), dict):
        config["trainable_token_indices"] = {
            name: own for name, own in tokens.items() if name != _HEAD
        }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config), encoding="utf-8")
