"""The forms in which models write tool calls, as fields of transformers' response templates.

A model's form is the first that reads back what its chat template writes, whatever its name.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from transformers.utils.chat_parsing import parse_response

from thinkrl.data.chat.json_calls import MAX_CALLS, UNREADABLE, Calls, json_at, read_json_calls
from thinkrl.data.chat.messages import Tool, normal_call, parameters_of, tool_call
from thinkrl.utils.errors import InputError

CallReader = Callable[[str, Sequence[Tool]], tuple[str, Calls]]
"""Takes a reply and the tools, and returns the text beside any calls, and the calls."""

_NAME = r"(?P<name>[\w.:/-]+)"
_AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_FAULTS = (ValueError, KeyError, TypeError, RecursionError, InputError)


@dataclass(frozen=True)
class _Form:
    """A `CallReader`.

    Attributes:
        start: A pattern for where the calls begin.
        field: The response template's field for them.
        rewrite: Brings their text into the shape that the field reads.
        end: The mark after the calls, if the reply's text follows it.
    """

    start: str
    field: Mapping[str, Any]
    rewrite: Callable[[str], str] = str
    end: str | None = None

    def __call__(self, text: str, tools: Sequence[Tool]) -> tuple[str, Calls]:
        if (begun := re.search(self.start, text)) is None:
            return text, []
        template = {"start_anchor": "\0", "fields": {"tool_calls": dict(self.field)}}
        calls: Calls = []
        with suppress(*_FAULTS):
            written = self.rewrite(text[begun.start() :])
            parsed = parse_response(written, template, prefix="", tools=list(tools))
            calls = [_typed(normal_call(call), tools) for call in parsed["tool_calls"]]
        after = text.rpartition(self.end)[2] if self.end and calls and self.end in text else ""
        return text[: begun.start()] + after, calls or [tool_call(UNREADABLE, {})]


def _each(opening: str, closing: str, content: str = "json", **options: Any) -> dict[str, Any]:
    anchors = {"open_pattern": opening, "close_pattern": closing}
    parsing = {"content": content, "content_args": options, "transform": _AS_CALL}
    return {**anchors, **parsing, "repeats": True}


def _python_list(opening: str, closing: str) -> dict[str, Any]:
    each = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    parsing = {"content": "python-call-list", "transform": each, "transform_each": True}
    return {"open": opening, "close": closing, **parsing}


def _lines_as_list(text: str) -> str:
    calls = re.split("</?function_calls>", text)[1].strip()
    return f"<function_calls>[{', '.join(calls.splitlines())}]</function_calls>"


_DEEPSEEK = {
    part: f"<{_BAR}tool{_SPACE}{part.replace(' ', _SPACE)}{_BAR}>"
    for part in ("calls begin", "call begin", "sep", "call end")
}
_FORMS = (
    # Qwen3-Coder, Qwen3.5 and Nemotron.
    _Form(
        "<tool_call>|<function=",
        _each(
            f"<function={_NAME}>",
            "</function>",
            "xml-inline",
            tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
    ),
    # GLM.
    _Form(
        "<tool_call>",
        _each(
            rf"<tool_call>\s*{_NAME}",
            "</tool_call>",
            "xml-inline",
            tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    ),
    # Gemma 4.
    _Form(
        r"<\|tool_call>",
        _each(
            rf"<\|tool_call>call:{_NAME}",
            r"<tool_call\|>",
            unquoted_keys=True,
            string_delims=[['<|"|>', '<|"|>']],
        ),
        end="<tool_call|>",
    ),
    # gpt-oss names the function before the channel or after it.
    _Form(
        r"(?:<\|channel\|>\w+)? ?to=functions\.",
        _each(rf"to=functions\.{_NAME}.{{0,80}}?<\|message\|>", r"<\|call\|>"),
    ),
    # Mistral.
    _Form(
        r"\[TOOL_CALLS\]",
        _each(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
    ),
    # DeepSeek-V3 and R1, V3.1, and from V3.2 on.
    _Form(
        _DEEPSEEK["calls begin"],
        _each(rf"{_DEEPSEEK['sep']}{_NAME}\s*```json", rf"```\s*{_DEEPSEEK['call end']}"),
    ),
    _Form(
        _DEEPSEEK["calls begin"],
        _each(f"{_DEEPSEEK['call begin']}{_NAME}{_DEEPSEEK['sep']}", _DEEPSEEK["call end"]),
    ),
    _Form(
        f"<{_BAR}DSML{_BAR}",
        _each(
            f'<{_BAR}DSML{_BAR} ?invoke name="{_NAME}">',
            f"</{_BAR}DSML{_BAR} ?invoke>",
            "xml-inline",
            tag_pattern=r'parameter name="(?P<key>[^"]+)" string="(?P<is_text>\w+)">'
            rf"(?P<value>.*?)</{_BAR}DSML{_BAR} ?parameter>",
            value_parser_by={"group": "is_text", "parsers": {"false": {"name": "json"}}},
        ),
    ),
    # LFM2 and OLMo 3.
    _Form(r"<\|tool_call_start\|>", _python_list("<|tool_call_start|>", "<|tool_call_end|>")),
    _Form(
        "<function_calls>", _python_list("<function_calls>", "</function_calls>"), _lines_as_list
    ),
)


def find_reader(
    written: str, call: Mapping[str, Any], tools: Sequence[Tool], response_template: Any = None
) -> CallReader | None:
    """Return what reads a template's calls, or None if nothing does.

    Args:
        written: The reply that the template writes for `call`.
        call: A call whose name and first argument occur nowhere else in it.
        tools: Its schema.
        response_template: The tokenizer's own, if it has one.
    """
    for reader in _candidates(written, call["function"]["name"], response_template):
        if [found["function"] for found in reader(written, tools)[1]] == [call["function"]]:
            return reader
    return None


def _candidates(written: str, name: str, response_template: Any) -> Iterator[CallReader]:
    yield read_json_calls
    yield from _FORMS
    if response_template is not None:
        yield partial(_read_by_template, response_template)
    # Any other form that is a name and then JSON, between words of its own.
    before, _, after = written.partition(name)
    words = (re.escape(text.strip()) for text in (before, after.partition("{")[0]))
    if before.strip():
        yield partial(_read_named_json, re.compile(rf"\s*{_NAME}\s*".join(words) + r"\s*(?=\{)"))


def _read_by_template(template: Any, text: str, tools: Sequence[Tool]) -> tuple[str, Calls]:
    try:
        parsed = parse_response(text, template, prefix="", tools=list(tools))
        calls = [normal_call(call) for call in parsed.get("tool_calls", ())]
    except _FAULTS:
        return "", [tool_call(UNREADABLE, {})]
    return parsed.get("content", "") if calls else text, calls


def _read_named_json(opening: re.Pattern[str], text: str, _: Sequence[Tool]) -> tuple[str, Calls]:
    calls, first, end = [], len(text), 0
    for match in islice(opening.finditer(text), MAX_CALLS):
        if match.start() >= end:
            arguments, end = json_at(text, match.end())
            calls.append(tool_call(UNREADABLE if arguments is None else match[1], arguments or {}))
            first = min(first, match.start())
    return text[:first], calls


def _typed(call: dict[str, Any], tools: Sequence[Tool]) -> dict[str, Any]:
    """Some templates write a list or a dict as Python prints it, which is not JSON."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    own = next((parameters_of(tool) for tool in tools if tool["function"]["name"] == name), {})
    for key, value in arguments.items():
        kind = own[key].get("type") if isinstance(own.get(key), dict) else None
        if isinstance(value, str) and kind in ("array", "object"):
            with suppress(*_FAULTS, SyntaxError, MemoryError):
                arguments[key] = ast.literal_eval(value)
    return call
