"""Every chat template that comes with TRL, against transformers' own rendering."""

import json
import re
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from itertools import groupby

import pytest

from tests.test_data.test_chat.formats import TOOL, call, example, make_tokenizer, say, tags_in
from thinkrl import InputError
from thinkrl.data.chat.format import ChatFormat
from thinkrl.data.chat.messages import Conversation
from thinkrl.data.chat.supplied import supplied_template
from thinkrl.utils.tokenizer import find_stop_tokens

try:
    FILES = sorted(distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
except PackageNotFoundError:
    FILES = []
TEMPLATES = {file.stem: file for file in FILES}
pytestmark = pytest.mark.skipif(not FILES, reason="needs the files of TRL's wheel")

# Left out are the versions that write no calls, or do not escape a quote in one.
FAMILIES = (
    r"qwen2_5(_v2|_base|_training)?$|qwen3|llama3_[12](_training)?$|gptoss|gemma4|glm|nemotron|"
    r"deepseekv(?!3_v3)|mistral_(large|medium)|lfm2_2_5_v[34]|olmo3_instruct"
)
# What these models' generation configs declare.
STOP = ("<|user|>", "<|observation|>", "<|call|>", "<|tool_response>")
ARGUMENTS = {"city": 'New "York",\n  NY', "days": 3, "hours": ["six", "ten"]}
THOUGHT = "Rain is likely."
FIRST, SECOND = say("user", "Wet in Oslo?"), say("user", "And in Rome?")
CALLING = say("assistant", "", tool_calls=[call(ARGUMENTS, id="abc123XYZ")])
RESULT = say("tool", "Showers at noon", name="forecast", tool_call_id="abc123XYZ")
ROWS = {
    "plain": [FIRST, say("assistant", "Yes, very.")],
    "multi-turn": [
        say("system", "Answer briefly."),
        *(FIRST, say("assistant", "Yes, very."), SECOND, say("assistant", "Not today.")),
    ],
    "reasoning": [FIRST, say("assistant", "Yes, very.", reasoning_content=THOUGHT)],
    "parts": [FIRST, say("assistant", "Yes, very.")],
    "tools": [FIRST, CALLING, RESULT, say("assistant", "Yes, at noon.")],
}


def as_parts(message):
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def as_json(message):
    calls = [call(json.dumps(ARGUMENTS), id="abc123XYZ")]
    return {**message, "tool_calls": calls} if "tool_calls" in message else message


def open_template(name):
    source = TEMPLATES[name].read_text(encoding="utf-8")
    tags = [*tags_in(source), "<bos>", "<eos>"]
    declared = [tag for tag in STOP if tag in tags and (tag != "<|user|>" or "glm" in name)]
    return make_tokenizer(source, tags, "<eos>", bos_token="<bos>"), declared


def served(tokenizer, messages, **options):
    """A server gives the template its content as parts, and arguments as text, if it needs to."""
    source = supplied_template(tokenizer)
    for change in (dict, as_json, as_parts):
        try:
            text = tokenizer.apply_chat_template(
                [*map(change, messages)], chat_template=source, tokenize=False, **options
            )
        except Exception:
            continue
        if FIRST["content"] in text:
            return text
    return None


def turns_of(traces):
    """Yield the tokens before each trained stretch, and its own."""
    for trace in traces:
        for is_trained, run in groupby(enumerate(trace.loss_mask), lambda pair: pair[1]):
            places = [place for place, _ in run]
            if is_trained:
                yield trace.token_ids[: places[0]], trace.token_ids[places[0] : places[-1] + 1]


@cache
def refusal_of(name, kind):
    """Return why a row is refused, or else assert that it is trained as it would be served."""
    (tokenizer, declared), messages = open_template(name), ROWS[kind]
    tools = {"tools": [TOOL]} if kind == "tools" else {}
    given = [*map(as_parts if kind == "parts" else as_json, messages)]
    try:
        traces = example(tokenizer, {"messages": given, **tools}, stop=declared).traces
    except InputError as error:
        return str(error)
    stop_tokens = {*find_stop_tokens(tokenizer), *tokenizer.convert_tokens_to_ids(declared)}
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for place, (before, own) in zip(places, turns_of(traces), strict=True):
        prompt = served(tokenizer, messages[:place], add_generation_prompt=True, **tools)
        assert list(before) == tokenizer.encode(prompt, add_special_tokens=False), kind
        said = (m["content"] for m in messages[:place] if m["role"] != "assistant")
        assert all(text in prompt for text in said), kind
        assert not tools or TOOL["function"]["description"] in prompt
        assert [token in stop_tokens for token in own] == [False] * (len(own) - 1) + [True], kind
        text, turn = tokenizer.decode(own[:-1]), messages[place]
        parts = [turn["content"], turn.get("reasoning_content", "")]
        assert all(part in text for part in parts + ["forecast", "six"] * ("tool_calls" in turn))
        assert not any(m["content"] in text for m in messages[:place] if m["content"]), kind
        whole = served(tokenizer, messages[: place + 1], **tools) or ""
        if whole.startswith(prompt) and all(part in whole for part in parts):
            assert whole.startswith(prompt + text), kind
    return None


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_row_differs_silently_from_what_is_served(name):
    """One test has all of a template's checks, as compiling it takes most of their time."""
    for kind in ROWS:
        refusal = refusal_of(name, kind)
        # Some have thinking off unless it is asked for.
        assert refusal is None or (kind == "reasoning" and "has thinking off" in refusal)
    if re.match(FAMILIES, name):
        assert_a_call_and_a_thought_parse_back(name)
        assert_text_beside_a_call_is_trained_once_and_a_thought_comes_first(name)


@pytest.mark.exhaustive
def test_few_rows_are_refused():
    refused = [(name, kind) for name in TEMPLATES for kind in ROWS if refusal_of(name, kind)]
    assert len(TEMPLATES) >= 100
    assert len(refused) <= 0.03 * len(TEMPLATES) * len(ROWS), refused


def assert_a_call_and_a_thought_parse_back(name):
    tokenizer, declared = open_template(name)
    stop_tokens, tools = tokenizer.convert_tokens_to_ids(declared), [TOOL]
    chat = ChatFormat(tokenizer, stop_tokens=stop_tokens, runs_calls=True)
    options = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
    once = [call(ARGUMENTS)]
    twice = once if re.match("llama3|gptoss", name) else [*once, call({"city": "Rome"})]
    turns = [
        say("assistant", "Yes, very.", reasoning_content=THOUGHT),
        say("assistant", "", tool_calls=once),
        say("assistant", "", reasoning_content=THOUGHT, tool_calls=twice),
    ]
    for turn in turns:
        row = {"messages": [FIRST, turn], "tools": tools, **options}
        ((before, own),) = turns_of(example(tokenizer, row, stop=declared).traces)
        opening = "<think>" * tokenizer.decode(before).rstrip().endswith("<think>")
        assert chat.parse(tokenizer.decode(own[:-1]), opening, tools) == turn
    # The calls were in the model's own form.
    assert "set writes_calls = true" not in (supplied_template(tokenizer) or "")


def last_turn(name, messages, **columns):
    tokenizer, declared = open_template(name)
    traces = example(tokenizer, {"messages": messages, **columns}, stop=declared).traces
    return tokenizer.decode([*turns_of(traces)][-1][1])


def assert_text_beside_a_call_is_trained_once_and_a_thought_comes_first(name):
    thinking = {
        "tools": [TOOL],
        "chat_template_kwargs": {"enable_thinking": True, "thinking": True},
    }
    beside = [FIRST, {**CALLING, "content": "Checking."}, RESULT, say("assistant", "Done")]
    assert "Checking." not in last_turn(name, beside, **thinking)

    inline = last_turn(
        name, [FIRST, {**CALLING, "content": f"<think>{THOUGHT}</think>"}], **thinking
    )
    assert inline.index(THOUGHT) < inline.index("forecast")


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "mistral_medium_3_5"])
def test_reasoning_in_other_marks_is_written_in_the_templates_own(name):
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    inline = last_turn(
        name, [FIRST, say("assistant", f"<think>{THOUGHT}</think>Yes, very.")], **options
    )
    assert inline == last_turn(name, ROWS["reasoning"], **options)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "gptoss"])
@pytest.mark.parametrize("content", ["Close it with </think> then", "<think>Hm</think>Then"])
def test_reasoning_in_its_key_takes_nothing_from_the_content(name, content):
    text = last_turn(name, [FIRST, say("assistant", content, reasoning_content=THOUGHT)])
    assert all(part in text for part in (THOUGHT, *re.split("</?think>", content)))


def test_reasoning_that_is_never_closed_is_no_reply():
    with pytest.raises(InputError, match="never closed"):
        last_turn("qwen3", [FIRST, say("assistant", "<think>cut off")])


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("gptoss", {**CALLING, "tool_calls": [call(ARGUMENTS), call({"city": "Rome"})]}),
        ("llama3_1", {**CALLING, "content": "Checking."}),
    ],
)
def test_a_reward_model_is_not_trained_on_part_of_a_reply(name, turn):
    with pytest.raises(InputError, match="leaves out"):
        ChatFormat(open_template(name)[0]).transcript(Conversation([FIRST, turn], [TOOL]))
