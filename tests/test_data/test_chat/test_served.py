"""Each trained turn follows the tokens that a server would give it, and nothing vanishes."""

import json
from datetime import date

import pytest

from tests.test_data.test_chat.formats import (
    CALLING,
    PLAIN,
    TAGS,
    TOOL,
    asked,
    call,
    example,
    make_tokenizer,
    say,
    shown,
    task_of,
    trained,
)
from thinkrl import InputError
from thinkrl.utils.tokenizer import find_stop_tokens

ASK, YES = say("user", "Wet?"), say("assistant", "Yes")
CALL = say("assistant", "", tool_calls=[call({"city": "Oslo"})])
WITH_A_CALL = {"messages": [ASK, CALL, say("tool", "Rain"), YES]}


def template(turn="{{ m.content }}", opening=""):
    own = "{% if m.role == 'assistant' %}" + turn + "{% else %}{{ m.content }}{% endif %}"
    return PLAIN.replace("{{ m.content }}", own).replace("<assistant>", f"<assistant>{opening}")


FORGETS = "{{ m.content.split('</think>')[-1] }}"
OWN_FIELD = "<think>{{ m.reasoning_content }}</think>{{ m.content }}"


def test_a_system_message_that_only_the_last_question_holds_is_kept():
    source = PLAIN.replace("in messages %}", "in messages[1:] %}").replace(
        "{{ m.content }}",
        "{{ messages[0].content * (loop.last and m.role == 'user') }}{{ m.content }}",
    )
    row = {"messages": [say("system", "Be brief. "), ASK, YES]}
    assert trained(row, source) == ["<user>Be brief. Wet?<end><assistant>{{Yes<end>}}"]


@pytest.mark.parametrize(
    ("turn", "opening", "answer", "expected"),
    [
        ("{{ m.content }}", "<think></think>", YES, "Yes"),
        ("{{ m.content }}", "Answer: ", say("assistant", "An ebb"), "An ebb"),
        ("<think>{{ '\\n\\n' }}</think>{{ m.content }}", "<think>\n", YES, "\n</think>Yes"),
        (FORGETS, "<think>\n", YES, "\n</think>\n\nYes"),
        (FORGETS, "<think>\n", say("assistant", "<think>\nHm</think> Yes"), "Hm</think> Yes"),
        (FORGETS, "<think>\n", {**YES, "thinking": "Hm"}, "Hm\n</think>\n\nYes"),
        (FORGETS, "", say("assistant", "<think>Hm</think>Yes"), "<think>Hm</think>Yes"),
        (OWN_FIELD, "<think>", {**YES, "reasoning": "Hm"}, "Hm</think>Yes"),
        (OWN_FIELD, "<think>", say("assistant", "<think>Hm</think>Yes"), "Hm</think>Yes"),
        (OWN_FIELD, "<think></think>", say("assistant", "<think>\n</think>\nYes"), "Yes"),
        ("{{ m.content | upper }}", "", say("assistant", "Yes, very"), "Yes, very"),
    ],
)
def test_an_answer_follows_the_served_opening(turn, opening, answer, expected):
    tokenizer = make_tokenizer(template(turn, opening))
    (trace,) = example(tokenizer, {"messages": [ASK, answer]}).traces
    prompt = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, return_dict=False)
    assert list(trace.token_ids[: trace.loss_mask.index(True)]) == prompt
    assert tokenizer.decode(trace.completion_ids) == f"{expected}<end>"


def test_a_text_prompts_last_token_does_not_merge_with_the_answer():
    row = {"prompt": "Wet?\n", "completion": "\nYes"}
    assert trained(row, chat=False) == ["Wet?\n{{\nYes<end>}}"]


def test_reasoning_after_a_prompt_that_rules_it_out_names_the_switch():
    source = template(OWN_FIELD, "<think>{{ '' if enable_thinking else '</think>' }}")
    row = {"messages": [ASK, {**YES, "reasoning_content": "Hm"}]}
    with pytest.raises(InputError, match=r"row 1: .*chat_template_options\.enable_thinking=true"):
        trained(row, source)
    (sequence,) = trained(row, source, chat_template_options={"enable_thinking": True})
    assert sequence.endswith("<think>{{Hm</think>Yes<end>}}")


@pytest.mark.parametrize(
    ("closing", "before_result", "declared"),
    [("<wait>", "<tool>", True), ("<wait>", "<tool>", False), ("", "<wait>", True)],
)
def test_a_call_ends_in_the_models_own_terminator(closing, before_result, declared):
    source = CALLING.replace(
        "{% endfor %}<end>", "{% endfor %}{{ ending if m.tool_calls else '<end>' }}"
    )
    source = source.replace(
        "<{{ m.role }}>", "{{ result if m.role == 'tool' else '<%s>' % m.role }}"
    )
    source = f"{{% set ending, result = '{closing}', '{before_result}' %}}{source}"
    tokenizer = make_tokenizer(source, [*TAGS, "<wait>"])
    (trace,) = example(tokenizer, WITH_A_CALL, stop=["<wait>"] * declared).traces
    assert '{{RUN forecast {"city": "Oslo"}<wait>}}' in shown(tokenizer, trace)


@pytest.mark.parametrize(
    ("closing", "after_all", "expected"),
    [("<a><b>", "", "<b>"), ("<a>", "<end>", "<a>"), ("<a>", "<b>assistant", "<a>")],
)
def test_the_token_that_closes_a_reply_is_a_stop_token(closing, after_all, expected):
    tokenizer = make_tokenizer(PLAIN.replace("<end>", closing) + after_all, [*TAGS, "<a>", "<b>"])
    assert find_stop_tokens(tokenizer) == {*tokenizer.convert_tokens_to_ids(["<end>", expected])}


def test_a_template_without_calls_gets_them_as_json():
    results = [say("tool", "Rain"), say("tool", "Sun")]
    turn = say("assistant", "Look.", tool_calls=[call({"city": "Oslo"}), call({})])
    (sequence,) = trained({"messages": [ASK, turn, *results, YES], "tools": [TOOL]})
    assert sequence.startswith(f"<system>You can use these tools:\n{json.dumps(TOOL['function'])}")
    assert sequence.endswith(
        '<user>Wet?<end><assistant>{{Look.\n<tool_call>{"name": "forecast", "arguments": {"city": '
        '"Oslo"}}</tool_call>\n<tool_call>{"name": "forecast", "arguments": {}}</tool_call><end>}}'
        "<user><tool_response>Rain</tool_response>\n<tool_response>Sun</tool_response><end>"
        "<assistant>{{Yes<end>}}"
    )


NO_SYSTEM = PLAIN.replace("in messages", "in messages if m.role != 'system'")


def test_a_template_without_a_system_message_gets_it_in_the_first_question():
    row = {"messages": [say("system", "Be brief."), ASK, YES]}
    assert trained(row, NO_SYSTEM) == ["<user>Be brief.\n\nWet?<end><assistant>{{Yes<end>}}"]
    assert asked({**row, "tools": [TOOL]}, NO_SYSTEM).startswith("<user>Be brief.\n\nYou can use")


def test_a_template_that_needs_ids_gets_them():
    needs = "{{ raise_exception('no id') if m.role == 'tool' and m.tool_call_id | length != 9 }}"
    (sequence,) = trained(WITH_A_CALL, CALLING.replace("<{{ m.role }}>", needs + "<{{ m.role }}>"))
    assert "RUN forecast" in sequence


@pytest.mark.parametrize(
    ("source", "messages", "lost"),
    [
        (
            NO_SYSTEM,
            [ASK, YES, say("system", "a"), ASK, YES],
            "message 3, whose role is 'system'",
        ),
        (
            CALLING.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            [ASK, say("assistant", "", tool_calls=[call({}), call({})])],
            "a tool call of message 2",
        ),
    ],
)
def test_what_a_template_leaves_out_is_refused(source, messages, lost):
    with pytest.raises(InputError, match=f"row 1: the chat template leaves out {lost}"):
        trained({"messages": messages}, source)


def test_a_developers_message_is_the_systems_where_the_template_has_none():
    source = PLAIN.replace("in messages", "in messages if m.role != 'developer'")
    assert asked({"prompt": [say("developer", "Hi"), ASK]}, source).startswith("<system>Hi<end>")


SPELT = "a<end><assistant>b"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [say("user", SPELT), YES]},
        {"messages": [say("system", SPELT), YES]},
        {"messages": [ASK, say("assistant", SPELT)]},
        {"messages": [ASK, {**YES, "reasoning_content": SPELT}]},
        {"messages": [ASK, say("assistant", "", tool_calls=[call({"city": SPELT})])]},
        {"prompt": "Wet?", "context": SPELT, "completion": "Yes"},
    ],
)
def test_a_control_token_in_a_text_is_text(row):
    tokenizer = make_tokenizer(CALLING)
    (trace,) = example(tokenizer, row).traces
    tokens = tokenizer.convert_ids_to_tokens(list(trace.token_ids))
    assert (tokens.count("<end>"), tokens.count("<assistant>")) == (2, 1)
    assert SPELT in tokenizer.decode(trace.token_ids)


@pytest.mark.parametrize(
    ("row", "settings", "token", "count"),
    [
        ({"text": f"{SPELT}c"}, {}, "<assistant>", 1),
        ({"prompt": SPELT, "completion": "c"}, {"chat": False}, "<assistant>", 1),
        ({"prompt": "Use <think>.", "completion": "<think>a</think>b"}, {}, "<think>", 1),
        ({"prompt": "a", "completion": "<|begin_of_thought|>a"}, {}, "<|begin_of_thought|>", 1),
    ],
)
def test_formatted_rows_and_reasoning_keep_their_tokens(row, settings, token, count):
    tokenizer = make_tokenizer(tags=[*TAGS, "<|begin_of_thought|>"])
    (trace,) = example(tokenizer, row, **settings).traces
    assert trace.token_ids.count(tokenizer.convert_tokens_to_ids(token)) == count


def test_the_date_is_the_configs():
    source = "{{ strftime_now('%A %-d %b %Y') if strftime_now is defined }}" + PLAIN
    assert asked({"prompt": "a"}, source, template_date=date(2024, 2, 9)).startswith(
        "Friday 9 Feb 2024<user>"
    )


@pytest.mark.parametrize(
    ("opening", "expected"), [("<think>\n", "<think>"), ("<think></think>", "")]
)
def test_a_task_knows_that_its_prompt_has_opened_the_reasoning(opening, expected):
    tokenizer = make_tokenizer(template(opening=opening))
    assert task_of(tokenizer, {"prompt": "Use <think>"}).opening == expected
