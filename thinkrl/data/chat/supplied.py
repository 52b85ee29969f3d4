"""The Jinja that ThinkRL adds where a model's own chat template falls short.

A model that was trained with it is saved with it, and so is served the text that it has learnt.
"""

import json
from datetime import date
from pathlib import Path
from string import ascii_letters

from transformers import PreTrainedTokenizerBase
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

from thinkrl.utils.tokenizer import PLAIN_CHAT_TEMPLATE, adds_bos

_NOTE = "_thinkrl_chat_template"
_HOW_TO_CALL = (
    '\n\nTo use one, write\n<tool_call>{"name": "...", "arguments": {...}}</tool_call>\n'
    "and end your turn. You will then get its result."
)
# It rewrites `messages` and `tools` for the model's own template, which follows it.
_TOOLS = """\
{%- macro text_of(content) -%}
  {%- if content is string -%}{{ content }}
  {%- else -%}{%- for part in content or [] -%}{{ part.text }}{%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- set rewritten = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- if writes_calls and message.tool_calls -%}
    {%- set rewritten.text = text_of(message.content) -%}
    {%- for call in message.tool_calls -%}
      {%- set arguments = call.function.arguments -%}
      {%- set rewritten.text = rewritten.text ~ ('\\n' if rewritten.text[-1:] | trim else '')
        ~ '<tool_call>{"name": ' ~ call.function.name | tojson ~ ', "arguments": '
        ~ (arguments if arguments is string else arguments | tojson) ~ '}</tool_call>' -%}
    {%- endfor -%}
  {%- elif writes_calls and message.role == 'tool' -%}
    {%- set rewritten.text = rewritten.text ~ ('\\n' if rewritten.text else '')
      ~ '<tool_response>' ~ text_of(message.content) ~ '</tool_response>' -%}
  {%- else -%}
    {%- set rewritten.messages = rewritten.messages + [message] -%}
  {%- endif -%}
  {%- if rewritten.text and not (message.role == 'tool' and not loop.last
      and loop.nextitem.role == 'tool') -%}
    {%- set rewritten.messages = rewritten.messages + [{
      'role': 'user' if message.role == 'tool' else 'assistant',
      'content': [{'type': 'text', 'text': rewritten.text}] if needs_parts else rewritten.text}] -%}
    {%- if message.reasoning_content -%}
      {%- set rewritten.messages = rewritten.messages[:-1]
        + [dict(rewritten.messages[-1], reasoning_content=message.reasoning_content)] -%}
    {%- endif -%}
    {%- set rewritten.text = '' -%}
  {%- endif -%}
{%- endfor -%}
{%- if tools -%}
  {%- set rewritten.text = 'You can use these tools:' -%}
  {%- for tool in tools -%}
    {%- set rewritten.text = rewritten.text ~ '\\n' ~ (tool.function or tool) | tojson -%}
  {%- endfor -%}
  {%- set guide = rewritten.text ~ how_to_call -%}
  {%- set first = rewritten.messages[0] -%}
  {%- set has_one = first.role in ('system', 'developer') -%}
  {%- set text = text_of(first.content) ~ '\\n\\n' ~ guide if has_one else guide -%}
  {%- set rewritten.messages = [{'role': first.role if has_one else 'system',
    'content': [{'type': 'text', 'text': text}] if needs_parts else text}]
    + rewritten.messages[has_one | int:] -%}
{%- endif -%}
{%- set messages, tools = rewritten.messages, none %}
"""
_SYSTEM = """\
{%- if messages | length > 1 and messages[0].role in ('system', 'developer')
    and messages[1].role == 'user' -%}
  {%- set system, first = messages[0].content, messages[1].content -%}
  {%- set system = system if system is string else system | map(attribute='text') | join -%}
  {%- set messages = [{'role': 'user', 'content': system ~ '\\n\\n' ~ first if first is string
    else [{'type': 'text', 'text': system ~ '\\n\\n'}] + first}] + messages[2:] -%}
{%- endif %}
"""


def plain_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the template of a model that has none."""
    return "{{ bos_token }}" * adds_bos(tokenizer) + PLAIN_CHAT_TEMPLATE


def with_system(source: str) -> str:
    """Return a template that starts the first question with the system message."""
    return _SYSTEM + source


def with_tools(source: str, *, writes_calls: bool, needs_parts: bool) -> str:
    """Return a template that lists the tools in the system message.

    Args:
        source: A template that does not show them.
        writes_calls: Also write calls as JSON in `<tool_call>`, and results as the user's turns.
        needs_parts: Whether `source` reads content only as a list of parts.
    """
    settings = {
        "writes_calls": writes_calls,
        "how_to_call": _HOW_TO_CALL * writes_calls,
        "needs_parts": needs_parts,
    }
    lines = (f"{{%- set {name} = {json.dumps(value)} -%}}\n" for name, value in settings.items())
    return "".join(lines) + _TOOLS + source


def with_date(source: str, day: date) -> str:
    """Return a template for which it is always that day. transformers passes it no function."""
    if "strftime_now" not in source:
        return source
    codes = [f"%{flag}{letter}" for letter in ascii_letters for flag in ("", "-")]
    values = ((code, day.strftime(code)) for code in codes if code in source)
    filters = "".join(f" | replace('{code}', {json.dumps(value)})" for code, value in values)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{source}"


def note_supplied(tokenizer: PreTrainedTokenizerBase, source: str) -> None:
    """Note that rows were written with this template. Of two, the longer holds the other."""
    vars(tokenizer)[_NOTE] = max(source, supplied_template(tokenizer) or "", key=len)


def supplied_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return the template that `note_supplied` was given, if any."""
    source: str | None = vars(tokenizer).get(_NOTE)
    return source


def save_supplied(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Write any supplied template over that of the tokenizer, which has been saved in `folder`."""
    if (source := supplied_template(tokenizer)) is None:
        return
    own = tokenizer.chat_template
    is_for_tools = isinstance(own, dict) and source.endswith(own.get("tool_use", "\0"))
    name = f"{CHAT_TEMPLATE_DIR}/tool_use.jinja" if is_for_tools else CHAT_TEMPLATE_FILE
    (folder / name).write_text(source, encoding="utf-8")
