"""Starting from random weights: an architecture from a few sizes, and a tokenizer of characters."""

import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from thinkrl.utils.errors import InputError, suggest

CHARACTERS = "builtin:characters"

_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>", "<|unknown|>")
_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}{{ '\\n' }}{{ message['content'] }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def character_tokenizer() -> PreTrainedTokenizerBase:
    """Return a tokenizer with a token for each printable ASCII character, and ChatML turns."""
    pad, start, end, mask, unknown = _SPECIAL_TOKENS
    vocab = {token: index for index, token in enumerate([*_SPECIAL_TOKENS, *string.printable])}
    backend = Tokenizer(models.WordLevel(vocab, unk_token=unknown))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(list(_SPECIAL_TOKENS))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=pad,
        bos_token=start,
        eos_token=end,
        mask_token=mask,
        unk_token=unknown,
        chat_template=_CHATML,
    )


def check_holds_no_weights(location: str) -> None:
    """Refuse a trained model's folder, which an inherited `from_scratch` would silently discard."""
    if any(Path(location).glob("*.safetensors")):
        raise InputError(
            f"model.from_scratch would discard the weights in {location}. To use them, set "
            "model.from_scratch=null; otherwise name a folder that holds only the tokenizer."
        )


def new_architecture(
    settings: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase
) -> PreTrainedConfig:
    """Return the config that `model.from_scratch` describes, with the tokenizer's size and ids."""
    sizes = dict(settings)
    model_type = str(sizes.pop("model_type", ""))
    if model_type not in CONFIG_MAPPING:
        hint = suggest(model_type, CONFIG_MAPPING.keys()) if model_type else "Use one like llama."
        raise InputError(f"model.from_scratch.model_type: '{model_type}' is not known. {hint}")
    config_class = CONFIG_MAPPING[model_type]
    known = config_class().to_dict().keys() | config_class.attribute_map.keys()
    for key in sorted(sizes.keys() - known):
        raise InputError(
            f"model.from_scratch.{key} is not a setting of {model_type}. {suggest(key, known)}"
        )
    names = (f"{token}_token_id" for token in ("bos", "eos", "pad", "mask"))
    ids = {name: getattr(tokenizer, name) for name in names if name in known}
    try:
        return config_class(**{"vocab_size": len(tokenizer), **ids, **sizes})
    except Exception as error:
        # transformers validates with exceptions of its own, which derive from nothing narrower.
        raise InputError(f"model.from_scratch: {' '.join(str(error).split())}") from error
