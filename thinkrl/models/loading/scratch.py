"""Starting from random weights: an architecture from a few sizes, and a tokenizer of characters."""

import copy
import inspect
import re
import string
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from thinkrl.utils.errors import InputError, suggest
from thinkrl.utils.logging import logger

CHARACTERS = "builtin:characters"

_KEY = "model.from_scratch"
_TEXT = "text_config"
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


def new_architecture(
    settings: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, *, takes_images: bool = False
) -> PreTrainedConfig:
    """Return the config that `model.from_scratch` describes, with the tokenizer's size and ids.

    An architecture with a tower gives its language model alone, unless the settings describe the
    tower or the model `takes_images`: a random tower that no text reaches would be dead weight.
    """
    # In a config.json, infinity is written as a mapping.
    sizes = PreTrainedConfig._decode_special_floats(copy.deepcopy(dict(settings)))
    # Random weights are not quantised, whatever the config that was copied says.
    sizes.pop("quantization_config", None)
    config_class = _config_class(sizes.pop("model_type", ""), _KEY)
    is_saved = not sizes.keys().isdisjoint(("transformers_version", "architectures"))
    if _TEXT not in config_class.sub_configs:
        return _build(config_class, sizes, tokenizer, _KEY, is_saved)
    has_tower = takes_images or any(sizes.get(k) for k in config_class.sub_configs if k != _TEXT)
    key = f"{_KEY}.{_TEXT}"
    if not has_tower and _TEXT not in sizes:
        key, sizes = _KEY, {_TEXT: sizes}
    if not isinstance(text_sizes := sizes.pop(_TEXT, None) or {}, dict):
        raise InputError(f"{key} must hold the settings of the language model.")
    text_class = type(config_class().get_text_config())
    if text_type := text_sizes.pop("model_type", None):
        text_class = _config_class(text_type, key)
    text = _build(text_class, text_sizes, tokenizer, key, is_saved)
    whole = _build(config_class, {**sizes, _TEXT: text}, None, _KEY, is_saved)
    if has_tower or text_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return whole
    if "tie_word_embeddings" in sizes:
        text.tie_word_embeddings = sizes["tie_word_embeddings"]
    return text


def _config_class(model_type: object, key: str) -> Any:
    if (name := str(model_type)) not in CONFIG_MAPPING:
        hint = suggest(name, CONFIG_MAPPING.keys()) if name else "Use one like llama."
        raise InputError(f"{key}.model_type: '{name}' is not known. {hint}")
    return CONFIG_MAPPING[name]


def _build(
    config_class: Any,
    sizes: Mapping[str, Any],
    tokenizer: PreTrainedTokenizerBase | None,
    key: str,
    is_saved: bool,
) -> PreTrainedConfig:
    """Refuse a key that nothing reads, unless it `is_saved`: published configs are full of them."""
    known = config_class().to_dict().keys() | config_class.attribute_map.keys()
    defaults = {}
    if tokenizer is not None:
        names = (f"{token}_token_id" for token in ("bos", "eos", "pad", "mask"))
        defaults = {name: getattr(tokenizer, name) for name in names if name in known}
        defaults["vocab_size"] = len(tokenizer)
    unread = [name for name in sorted(sizes.keys() - known) if not _is_read(name, config_class)]
    if unread and not is_saved:
        raise InputError(
            f"{key}.{unread[0]} is not a setting of {config_class.model_type}. "
            f"{suggest(unread[0], known)}"
        )
    if unread:
        logger.warning(f"{key}: {config_class.model_type} ignores {', '.join(unread)}.")
    try:
        return config_class(**{**defaults, **sizes})
    except Exception as error:
        # transformers validates with exceptions of its own, which derive from nothing narrower.
        raise InputError(f"{key}: {' '.join(str(error).split())}") from error


def _is_read(name: str, config_class: Any) -> bool:
    """Whether the code of a config or its model names a key. A config keeps any key it is given."""
    if hasattr(config_class, name):
        return True
    classes = [base for base in config_class.__mro__ if base is not object]
    if config_class in MODEL_FOR_CAUSAL_LM_MAPPING:
        classes.append(MODEL_FOR_CAUSAL_LM_MAPPING[config_class])
    use = re.compile(rf"""["']{re.escape(name)}["']|config\.{re.escape(name)}\b""")
    for module in {sys.modules.get(cls.__module__) for cls in classes}:
        with suppress(OSError, TypeError):
            if module is not None and use.search(inspect.getsource(module)):
                return True
    return False
