"""Loading tokenizers, and filling the gaps that published ones leave."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend
from transformers.utils import cached_file

from thinkrl.utils.errors import InputError, first_line

__all__ = ["decode", "encode", "find_stop_tokens", "load_tokenizer", "render_chat"]

# For base models, which have no template. An assistant turn ends with EOS, so that it can stop.
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MARKER = "END OF THE TEXT"
_USERS_TOKENS, _NEW_IDS = "thinkrl_special_tokens", "_thinkrl_new_ids"
_QUESTION = {"role": "user", "content": "Hello"}
_TEMPLATE_FAULTS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)
_needing_parts: dict[str, bool] = {}


def load_tokenizer(
    name: str,
    *,
    chat_template: str | None = None,
    special_tokens: Sequence[str] = (),
    **hub_options: Any,
) -> PreTrainedTokenizerBase:
    """Load a tokenizer that splits text as its `tokenizer.json` does, and has a pad token.

    Args:
        name: A hub id or a folder.
        chat_template: A Jinja template, or the file of one, to use in place of the tokenizer's.
        special_tokens: Tokens to add. The model's embeddings must then grow to match.
        **hub_options: `revision` and `trust_remote_code`, which is off unless given.
    """
    options = {"trust_remote_code": False, **hub_options}
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)  # nosec B615
        tokenizer = _as_published(tokenizer, name, options)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not load a tokenizer from '{name}': {first_line(error)} Check model.name."
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        # Given only a config.json, transformers builds an empty tokenizer and does not complain.
        raise InputError(f"'{name}' holds no tokenizer. Save one there with save_pretrained.")
    if special_tokens:
        size, own = len(tokenizer), {*users_tokens(tokenizer), *special_tokens}
        tokenizer.add_tokens(list(special_tokens), special_tokens=True)
        tokenizer.init_kwargs[_USERS_TOKENS] = sorted(own)
        vars(tokenizer)[_NEW_IDS] = range(size, len(tokenizer))
    if tokenizer.pad_token is None:
        # Masks come from lengths, so the pad token can safely be one that also means something.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    if chat_template is not None:
        tokenizer.chat_template = _read_template(chat_template)
    return tokenizer


def users_tokens(tokenizer: PreTrainedTokenizerBase) -> Sequence[str]:
    """Return the special tokens that a user has named, now or in an earlier run."""
    tokens: Sequence[str] = tokenizer.init_kwargs.get(_USERS_TOKENS, ())
    return tokens


def new_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens that `load_tokenizer` has added, and that the model has never seen."""
    return list(vars(tokenizer).get(_NEW_IDS, ()))


def _as_published(
    tokenizer: PreTrainedTokenizerBase, name: str, options: Mapping[str, Any]
) -> PreTrainedTokenizerBase:
    """A tokenizer's class may rebuild its pipeline, and split text unlike its `tokenizer.json`."""
    is_own_code = not type(tokenizer).__module__.startswith("transformers.")
    if is_own_code or TokenizersBackend not in type(tokenizer).__mro__[1:]:
        return tokenizer
    path = cached_file(
        name,
        "tokenizer.json",
        revision=options.get("revision"),
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    if not path or _pipeline(Tokenizer.from_file(path)) == _pipeline(tokenizer.backend_tokenizer):
        return tokenizer
    # The class's defaults stand in no file.
    own = {**tokenizer.special_tokens_map, "model_input_names": tokenizer.model_input_names}
    return TokenizersBackend.from_pretrained(name, **options, **own)  # nosec B615


def _pipeline(backend: Tokenizer) -> list[object]:
    steps = (backend.normalizer, backend.pre_tokenizer, backend.decoder)
    return [step and step.__getstate__() for step in steps]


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
    source = template_options.pop("chat_template", None)
    source = source or (None if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE)
    if needs_parts(tokenizer, source):
        messages = [_with_parts(message) for message in messages]
    try:
        text: str = tokenizer.apply_chat_template(
            list(messages),
            chat_template=source,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **template_options,
        )
    except _TEMPLATE_FAULTS as error:
        raise InputError(
            f"the chat template refused these messages ({error}). "
            "Change the messages, or set model.chat_template."
        ) from error
    return text


def needs_parts(tokenizer: PreTrainedTokenizerBase, source: str | None) -> bool:
    """Some templates for images read only lists of parts, and drop plain text without a word."""
    plain = {"role": "user", "content": _MARKER}

    def shows(message: Mapping[str, Any]) -> bool:
        try:
            text = tokenizer.apply_chat_template([message], chat_template=source, tokenize=False)
        except _TEMPLATE_FAULTS:
            return False
        return _MARKER in text

    if (key := str(source or tokenizer.chat_template)) not in _needing_parts:
        _needing_parts[key] = not shows(plain) and shows(_with_parts(plain))
    return _needing_parts[key]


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
    return [bos, *token_ids] if adds_bos(tokenizer) else token_ids


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer starts a plain text with BOS."""
    return bool(tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])


def decode(tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int]) -> str:
    """Return the text of tokens as they are: special tokens stay, and spaces are not tidied."""
    text: str = tokenizer.decode(
        list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
    )
    return text


def find_stop_tokens(
    tokenizer: PreTrainedTokenizerBase, configs: Iterable[Any] = ()
) -> frozenset[int]:
    """Collect every token that ends a completion.

    These are the tokenizer's EOS, each `eos_token_id` in the model's `configs`, and the tokens
    with which the chat template closes a reply or a call, which models often fail to declare.
    """
    declared = [tokenizer.eos_token_id, _end_of_reply(tokenizer), _end_of_calls(tokenizer)]
    for config in configs:
        ids = getattr(config, "eos_token_id", None)
        declared += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in declared if token is not None)


def _end_of_reply(tokenizer: PreTrainedTokenizerBase) -> int | None:
    reply = {"role": "assistant", "content": _MARKER}
    closing, added = _closing(tokenizer, reply), tokenizer.added_tokens_decoder
    run = list(takewhile(added.__contains__, closing))
    # The last may open another turn, or end the whole conversation.
    goes_on = len(run) > 1 and _closing(tokenizer, reply, _QUESTION)[: len(run)] != run
    if goes_on or 1 < len(run) < len(closing):
        run.pop()
    return run[-1] if run else None


def _end_of_calls(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """A token that closes each of two calls does not end the turn."""
    call = {"type": "function", "function": {"name": "a", "arguments": {"a": _MARKER}}}
    closing = _closing(tokenizer, {"role": "assistant", "content": "", "tool_calls": [call] * 2})
    token = tokenizer.added_tokens_decoder.get(closing[-1]) if closing else None
    is_own = token is not None and token.special and closing.count(closing[-1]) == 1
    return closing[-1] if is_own else None


def _closing(tokenizer: PreTrainedTokenizerBase, *turns: Mapping[str, Any]) -> list[int]:
    """Return the tokens that the template writes after the first marker, without white space."""
    try:
        text = render_chat(tokenizer, [_QUESTION, *turns], add_generation_prompt=False)
    except InputError:
        return []
    after = tokenizer.encode(text.partition(_MARKER)[2].strip(), add_special_tokens=False)
    return [int(token) for token in after if decode(tokenizer, [token]).strip()]
