"""Making an export prompt and generate, wherever it is served, as it did in its run."""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.utils import CHAT_TEMPLATE_FILE

from thinkrl.data.context import exchanges
from thinkrl.models.loading.source import ModelSource
from thinkrl.training.exporting.history import RunHistory
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.tokenizer import render_chat

_QUESTION = {"role": "user", "content": "What is it?"}
_SYSTEM = """\
{%- if messages[0]['role'] not in ['system', 'developer'] -%}
  {%- set messages = [SYSTEM] + messages -%}
{%- endif -%}
"""
# A client that sends the examples itself, as ThinkRL does, must not get them twice.
_EXAMPLES = """\
{%- set first_turn = 1 if messages[0]['role'] in ['system', 'developer'] else 0 -%}
{%- if messages[first_turn]['content'] != FIRST -%}
  {%- set messages = messages[:first_turn] + EXAMPLES + messages[first_turn:] -%}
{%- endif -%}
"""


def write_generation_config(source: ModelSource, history: RunHistory, folder: Path) -> None:
    """Decode by default as the run's evaluation did. An offline run leaves the base's defaults."""
    if not (rollout := history.config.get("rollout")):
        return
    tokenizer, keys = source.tokenizer, ("temperature", "top_p", "top_k", "min_p")
    sampling = {} if history.is_greedy else {key: rollout[key] for key in keys if key in rollout}
    GenerationConfig(
        do_sample=bool(sampling),
        **sampling,
        max_new_tokens=rollout["max_new_tokens"],
        repetition_penalty=rollout.get("repetition_penalty", 1.0),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=sorted(source.stop_tokens) or None,
        pad_token_id=tokenizer.pad_token_id,
    ).save_pretrained(folder)


def write_chat_template(source: ModelSource, history: RunHistory, folder: Path) -> bool:
    """Give the template the run's system message, examples and options, as its defaults.

    Returns:
        Whether a client that sends only the question now gets the run's prompt.
    """
    data, path = history.data, folder / CHAT_TEMPLATE_FILE
    system = [{"role": "system", "content": history.system_prompt}] * bool(history.system_prompt)
    examples = exchanges((shot.prompt, shot.completion) for shot in data.examples)
    options = data.chat_template_options
    if not (system or examples or options):
        return True
    if data.chat is False or not path.is_file():
        return False
    own = path.read_text(encoding="utf-8")
    for form in (dict, _in_parts):
        start, turns, question = [*map(form, system)], [*map(form, examples)], form(_QUESTION)
        template = _defaults(start, turns, options) + own
        expected = _render(source.tokenizer, own, [*start, *turns, question], options)
        is_shown = expected and all(m["content"].strip() in expected for m in (*system, *examples))
        if is_shown and _render(source.tokenizer, template, [question], {}) == expected:
            path.write_text(template, encoding="utf-8")
            return True
    logger.warning("The chat template cannot hold the run's prompt, so clients must send it.")
    return False


def _defaults(system: list[Any], examples: list[Any], options: dict[str, Any]) -> str:
    lines = [
        f"{{%- if {name} is not defined -%}}{{%- set {name} = {_literal(value)} -%}}"
        "{%- endif -%}\n"
        for name, value in options.items()
        if name.isidentifier()
    ]
    if system:
        lines.append(_SYSTEM.replace("SYSTEM", _literal(system[0])))
    if examples:
        before, _, after = _EXAMPLES.partition("EXAMPLES")
        lines.append(
            before.replace("FIRST", _literal(examples[0]["content"])) + _literal(examples) + after
        )
    return "".join(lines)


def _literal(value: Any) -> str:
    """Write a value as Jinja, in which text is only ever a string."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _in_parts(message: Any) -> dict[str, Any]:
    """Some templates read content only as a list."""
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _render(
    tokenizer: PreTrainedTokenizerBase, template: str, messages: list[Any], options: dict[str, Any]
) -> str | None:
    try:
        text: str = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True, **options
        )
    except Exception:  # A template may raise anything.
        return None
    return text


def sample_tokens(
    source: ModelSource, history: RunHistory, count: int, most: int
) -> list[tuple[list[int], int]]:
    """Return some of the run's own samples as tokens, each with the length of its completion."""
    tokenizer, texts = source.tokenizer, []
    for sample in history.samples(count):
        prompt = sample["prompt"]
        if (history.data.chat is not False and tokenizer.chat_template) or isinstance(prompt, list):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            try:
                prompt = render_chat(tokenizer, messages, add_generation_prompt=True)
            except InputError:
                continue
        start, own = (
            tokenizer.encode(t, add_special_tokens=False) for t in (prompt, sample["completion"])
        )
        room = min(source.context_length or 8 * most, 8 * most)
        if start and (own := own[: min(most, room // 2)]):
            texts.append(((start + own)[-room:], len(own)))
    return texts
