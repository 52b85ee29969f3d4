"""Loading tokenizers, and filling the gaps that published ones leave."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from thinkrl.utils.errors import InputError, first_line

__all__ = ["decode", "encode", "find_stop_tokens", "load_tokenizer", "render_chat"]

# For base models, which have no template. An assistant turn ends with EOS, so that it can stop.
_PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def load_tokenizer(
    name: str,
    *,
    chat_template: str | None = None,
    special_tokens: Sequence[str] = (),
    **hub_options: Any,
) -> PreTrainedTokenizerBase:
    """Load a tokenizer that is sure to have a pad token.

    Args:
        name: A hub id or a folder.
        chat_template: A Jinja template, or the file of one, to use in place of the tokenizer's.
        special_tokens: Tokens to add. The model's embeddings must then grow to match.
        **hub_options: `revision` and `trust_remote_code`, which is off unless given.
    """
    options = {"trust_remote_code": False, **hub_options}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)  # nosec B615
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not load a tokenizer from '{name}': {first_line(error)} Check model.name."
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        # Given only a config.json, transformers builds an empty tokenizer and does not complain.
        raise InputError(f"'{name}' holds no tokenizer. Save one there with save_pretrained.")
    if special_tokens:
        tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    if tokenizer.pad_token is None:
        # Masks come from lengths, so the pad token can safely be one that also means something.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    if chat_template is not None:
        tokenizer.chat_template = _read_template(chat_template)
    return tokenizer


def _read_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    if not Path(template).is_file():
        raise InputError(f"model.chat_template: '{template}' is neither Jinja text nor a file.")
    return Path(template).read_text(encoding="utf-8-sig")


def render_chat(
    tokenizer: PreTrainedTokenizerBase,
    messages: Sequence[Mapping[str, Any]],
    *,
    add_generation_prompt: bool,
    **template_options: Any,
) -> str:
    """Write messages in the tokenizer's chat template, or in a plain one if it has none.

    Args:
        tokenizer: The model's tokenizer.
        messages: The conversation.
        add_generation_prompt: End with what opens the assistant's next turn.
        **template_options: Variables for the template, such as `enable_thinking`.

    Raises:
        InputError: The template refused the messages.
    """
    if _needs_parts(tokenizer):
        messages = [_with_parts(message) for message in messages]
    try:
        text: str = tokenizer.apply_chat_template(
            list(messages),
            chat_template=None if tokenizer.chat_template else _PLAIN_CHAT_TEMPLATE,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **template_options,
        )
    except (TemplateError, TypeError) as error:
        raise InputError(
            f"the chat template refused these messages ({error}). "
            "Change the messages, or set model.chat_template."
        ) from error
    return text


def _needs_parts(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Some templates for images read only lists of parts, and drop plain text without a word."""
    plain = {"role": "user", "content": "PLAIN TEXT"}

    def shows(message: Mapping[str, Any]) -> bool:
        try:
            return plain["content"] in tokenizer.apply_chat_template([message], tokenize=False)
        except (TemplateError, TypeError, ValueError):
            return False

    is_for_images = "image" in str(tokenizer.chat_template)
    return is_for_images and not shows(plain) and shows(_with_parts(plain))


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    text = message.get("content")
    is_text = isinstance(text, str)
    return {**message, "content": [{"type": "text", "text": text}]} if is_text else message


def encode(tokenizer: PreTrainedTokenizerBase, text: str, *, templated: bool = False) -> list[int]:
    """Tokenise the start of a sequence, with at most one BOS and no EOS appended.

    Args:
        tokenizer: The model's tokenizer.
        text: Plain text, or the output of `render_chat`.
        templated: Whether `text` came from `render_chat`. A model's own template writes BOS
            where the model wants it, so none is added.
    """
    token_ids: list[int] = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    bos = tokenizer.bos_token_id
    if (templated and tokenizer.chat_template) or bos is None or token_ids[:1] == [bos]:
        return token_ids
    adds_bos = tokenizer.encode("a")[:1] == [bos]
    return [bos, *token_ids] if adds_bos else token_ids


def decode(tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int]) -> str:
    """Return the text of tokens as they are: special tokens stay, and spaces are not tidied."""
    text: str = tokenizer.decode(
        list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
    )
    return text


def find_stop_tokens(
    tokenizer: PreTrainedTokenizerBase, configs: Iterable[Any] = ()
) -> frozenset[int]:
    """Collect every token that ends an answer.

    These are the tokenizer's EOS, each `eos_token_id` in the model's `configs`, and the token
    with which the chat template closes an assistant turn, which models often fail to declare.
    """
    declared = [tokenizer.eos_token_id, _end_of_turn_token(tokenizer)]
    for config in configs:
        ids = getattr(config, "eos_token_id", None)
        declared += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in declared if token is not None)


def _end_of_turn_token(tokenizer: PreTrainedTokenizerBase) -> int | None:
    marker = "END OF THE ANSWER"
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": marker}]
    try:
        text = render_chat(tokenizer, messages, add_generation_prompt=False)
    except InputError:
        return None
    after = tokenizer.encode(text.partition(marker)[2].lstrip(), add_special_tokens=False)
    return int(after[0]) if after and after[0] in tokenizer.added_tokens_decoder else None
