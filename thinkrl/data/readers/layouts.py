"""Giving rows the usual column names: other spellings, and the layouts of other tools."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeGuard

from thinkrl.data.chat.messages import from_json
from thinkrl.data.readers.turns import as_turns, is_conversation
from thinkrl.data.records import Row
from thinkrl.utils.errors import InputError

# A prompt is taken from the first of these that a row has.
OWN_PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "instruction", "query")
COMPLETION_COLUMNS = ("completion", "response", "output", "answer", "solution")
USUAL_COLUMNS = frozenset(
    {*OWN_PROMPT_COLUMNS, "input", "text", "completion", "response", "output", "chosen", "rejected"}
    | {"label", "answer", "ground_truth", "final_answer", "solution", "target"}
)
_CHAT_COLUMNS = ("prompt", "messages", "completion", "chosen", "rejected")
_REQUEST_KEYS = ("tools", "functions", "chat_template_kwargs")
_LOG = ("request", "body", "response", "choices", "output")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
SOURCES = {
    "messages": ("conversations", "conversation", *_LOG, "input"),
    "chosen": ("preferred_output", "messages", *COMPLETION_COLUMNS),
    "rejected": ("non_preferred_output", "rejected_messages", "rejected_response"),
    "label": ("kto_tag",),
    "tools": ("functions", "request", "body", "input"),
    "chat_template_kwargs": ("request", "body"),
    "text": ("messages",),
}
"""The columns from which `standardised` may make each usual one."""


def standardised(row: Row) -> Row:
    """Return the row with the usual columns added. The user's own stay beside them."""
    columns = dict(row.columns)
    try:
        for alias, name in _aliases(tuple(columns)).items():
            columns[alias] = columns[name]
        _decode_conversations(columns)
        _add_logged_messages(columns)
        _add_sharegpt_messages(columns)
        for name in _CHAT_COLUMNS:
            if isinstance(value := columns.get(name), (list, dict)):
                columns[name] = as_turns(value)
        _add_pair(columns)
        _add_other_names(columns)
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from error
    return row._replace(columns=columns)


def plain_name(name: str) -> str:
    """Return a column's name as code would spell it: `Final Answer ` as `final_answer`."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def without_aliases(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns without the second names that `standardised` gave them, for writing."""
    aliases = {
        alias
        for name, value in columns.items()
        if (alias := plain_name(name)) != name and alias in columns and columns[alias] is value
    }
    return {name: value for name, value in columns.items() if name not in aliases}


def is_request(value: Any) -> bool:
    """Whether a column holds a request to OpenAI's API, or the list of items that one sends."""
    if isinstance(value, list):
        return all(_is_dict(item) and item.keys() & {"role", "type"} for item in value)
    return _is_dict(value) and bool(value.keys() & {"messages", "input", "body"})


@lru_cache(maxsize=256)
def _aliases(names: tuple[Any, ...]) -> dict[str, str]:
    """Map each plain name that the row lacks to the one column that is spelled like it."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        if isinstance(name, str):
            spellings.setdefault(plain_name(name), []).append(name)
    for alias, own in spellings.items():
        if len(own) > 1 and alias not in own and alias in USUAL_COLUMNS:
            raise InputError(f"both {own[0]!r} and {own[1]!r} could be '{alias}'. Rename one.")
    return {alias: own[0] for alias, own in spellings.items() if len(own) == 1 and own != [alias]}


def _decode_conversations(columns: dict[str, Any]) -> None:
    """Tables keep a conversation, or each of its turns, as JSON text."""
    for name in ("conversations", "conversation", *_CHAT_COLUMNS):
        value = columns.get(name)
        # Beside a plain prompt, JSON is what the model is to write.
        if name == "completion" and not isinstance(columns.get("prompt"), list):
            continue
        if isinstance(value, list) and value and all(isinstance(turn, str) for turn in value):
            value = f"[{','.join(value)}]"
        if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
            turns = from_json(value)
            if isinstance(turns, list) and all(_is_dict(t) and _is_turn(t) for t in turns):
                columns[name] = turns


def _is_turn(turn: Mapping[str, Any]) -> bool:
    has_text = not turn.keys().isdisjoint(("content", "tool_calls", "function_call"))
    return ("role" in turn and has_text) or turn.keys() >= {"from", "value"}


def _add_logged_messages(columns: dict[str, Any]) -> None:
    """Read a request to OpenAI's API, bare or in an envelope, and any response beside it."""
    if columns.keys() & {*OWN_PROMPT_COLUMNS} - {"messages"}:
        return
    envelopes = (columns.get(name) for name in ("request", "body", "input"))
    inner = (e["body"] if isinstance(e.get("body"), dict) else e for e in envelopes if _is_dict(e))
    request = next((body for body in inner if body.keys() & {"messages", "input"}), columns)
    replies = _logged_replies(columns)
    is_bare_input = replies and "messages" not in request and isinstance(request.get("input"), list)
    if request is columns and not (replies and ("messages" in columns or is_bare_input)):
        return
    asked = request.get("messages") or request.get("input")
    asked = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    if not isinstance(asked, list) or (request is not columns and "messages" in columns):
        return
    system = request.get("instructions") or request.get("system")
    start = [{"role": "system", "content": system}] if system and request is not columns else []
    columns["messages"] = [*start, *asked, *replies]
    columns |= {key: request[key] for key in _REQUEST_KEYS if request.get(key)}


def _logged_replies(columns: Mapping[str, Any]) -> list[Any]:
    response = columns["response"] if _is_dict(columns.get("response")) else columns
    response = response["body"] if _is_dict(response.get("body")) else response
    choices, output = response.get("choices"), response.get("output")
    if isinstance(choices, list) and choices and _is_dict(choices[0]) and "message" in choices[0]:
        is_unfinished = choices[0].get("finish_reason") in ("length", "content_filter")
        return [{**choices[0]["message"], "weight": 0} if is_unfinished else choices[0]["message"]]
    if isinstance(output, list) and all(_is_dict(item) and "type" in item for item in output):
        replies = as_turns(output)
    else:
        replies = [response] if response is not columns and "role" in response else []
    is_cut = response.get("status") == "incomplete" or response.get("stop_reason") == "max_tokens"
    return [{**reply, "weight": 0} if is_cut else reply for reply in replies]


def _add_sharegpt_messages(columns: dict[str, Any]) -> None:
    turns = columns.get("conversations") or columns.get("conversation")
    if not (turns and isinstance(turns, list)) or columns.keys() & OWN_PROMPT_COLUMNS:
        return
    messages = as_turns(turns)
    if _is_dict(messages[0]) and "role" in messages[0]:
        system = columns.get("system")
        adds_one = isinstance(system, str) and system.strip() and messages[0]["role"] != "system"
        columns["messages"] = [{"role": "system", "content": system}] * bool(adds_one) + messages


def _add_pair(columns: dict[str, Any]) -> None:
    """ms-swift gives the chosen completion as it does for SFT, and the rejected one beside it."""
    if "chosen" in columns or "rejected" in columns:
        return
    if columns.get("preferred_output") and columns.get("non_preferred_output"):
        columns["chosen"] = as_turns(columns["preferred_output"])
        columns["rejected"] = as_turns(columns["non_preferred_output"])
        return
    rejected = as_turns(columns.get("rejected_messages") or columns.get("rejected_response"))
    chosen = columns.get("messages")
    if rejected is None:
        return
    if is_conversation(chosen) and chosen:
        if isinstance(rejected, str):
            rejected = [{"role": "assistant", "content": rejected}]
        # Unless it is a whole conversation, it takes the place of all after the last question.
        asked = max((i + 1 for i, m in enumerate(chosen) if m["role"] == "user"), default=0)
        if isinstance(rejected, list) and _is_dict(rejected[0]):
            rejected = chosen[:asked] * (rejected[0].get("role") == "assistant") + rejected
    else:
        chosen = next((columns[name] for name in COMPLETION_COLUMNS if name in columns), None)
    if chosen is not None:
        columns |= {"chosen": chosen, "rejected": rejected}


def _add_other_names(columns: dict[str, Any]) -> None:
    if "kto_tag" in columns:
        columns.setdefault("label", columns["kto_tag"])
    # Other data sets list mere names there.
    if "messages" in columns and re.search(r"\bname\W+:", str(columns.get("functions"))):
        columns.setdefault("tools", columns["functions"])
    # ms-swift gives a text for pretraining as one turn of the assistant.
    if isinstance(messages := columns.get("messages"), list) and len(messages) == 1:
        turn = messages[0] if _is_dict(messages[0]) else {}
        if turn.get("role") == "assistant" and isinstance(turn.get("content"), str):
            columns.setdefault("text", turn["content"])
    # verl keeps the reference answer inside this column.
    if _is_dict(verl := columns.get("reward_model")) and "ground_truth" in verl:
        columns.setdefault("ground_truth", verl["ground_truth"])


def _is_dict(value: Any) -> TypeGuard[dict[str, Any]]:
    return isinstance(value, dict)
