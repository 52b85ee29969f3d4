"""Rows as other tools publish them. Each is compared with the text that it should train."""

import json

import pytest

from tests.test_data.test_chat.formats import CALLING, PLAIN, TOOL, asked, call, say, trained
from thinkrl import InputError
from thinkrl.data.rendering import DroppedRowError

ASK, YES, NO = say("user", "Wet?"), say("assistant", "Yes"), say("assistant", "No")
OSLO = {"city": "Oslo"}
FUNCTION = {"name": "forecast", "arguments": OSLO}
LISTING = f"<system>{json.dumps([TOOL])}<end>"
RUN = 'RUN forecast {"city": "Oslo"}'
WITH_A_CALL = f"{LISTING}<user>Wet?<end><assistant>{{{{{RUN}<end>}}}}"
WITH_A_CALL += "<tool>Rain<end><assistant>{{Yes<end>}}"
OPENAI = [
    ASK,
    {"role": "assistant", "tool_calls": [call(json.dumps(OSLO), id="c1")]},
    say("tool", "Rain", tool_call_id="c1"),
    YES,
]
FLAT_TOOL = {"type": "function", **TOOL["function"]}


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def text(words, kind="text"):
    return {"type": kind, "text": words}


@pytest.mark.parametrize(
    "row",
    [
        pytest.param({"messages": OPENAI, "tools": [TOOL]}, id="OpenAI"),
        pytest.param({"messages": OPENAI, "tools": json.dumps([TOOL])}, id="tools as text"),
        pytest.param({"prompt": [ASK], "completion": OPENAI[1:], "tools": [TOOL]}, id="TRL"),
        pytest.param(
            {
                "messages": [
                    ASK,
                    say(
                        "assistant", None, function_call={**FUNCTION, "arguments": json.dumps(OSLO)}
                    ),
                    say("function", "Rain", name="forecast"),
                    YES,
                ],
                "functions": [TOOL["function"]],
            },
            id="OpenAI's functions",
        ),
        pytest.param(
            {
                "request": {"model": "a", "messages": OPENAI[:3], "tools": [TOOL]},
                "response": {
                    "choices": [{"message": {**YES, "refusal": None, "tool_calls": None}}]
                },
            },
            id="a log",
        ),
        pytest.param(
            {
                "body": {"messages": OPENAI[:3], "tools": [TOOL]},
                "response": {"status_code": 200, "body": {"choices": [{"message": YES}]}},
            },
            id="a batch",
        ),
        pytest.param(
            {
                "input": [
                    say("user", [text("Wet?", "input_text")]),
                    {"type": "function_call", "call_id": "c1", "id": "f1", **FUNCTION},
                    {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
                ],
                "tools": [FLAT_TOOL],
                "output": [{"type": "message", **say("assistant", [text("Yes", "output_text")])}],
            },
            id="the Responses API",
        ),
        pytest.param(
            {
                "conversations": sharegpt(
                    ("human", "Wet?"),
                    ("function_call", json.dumps(FUNCTION)),
                    ("observation", "Rain"),
                    ("gpt", "Yes"),
                ),
                "tools": json.dumps([TOOL["function"]]),
            },
            id="LlamaFactory",
        ),
        pytest.param(
            {
                "messages": [
                    *(
                        ASK,
                        say("tool_call", json.dumps(FUNCTION)),
                        say("tool_response", "Rain"),
                        YES,
                    )
                ],
                "tools": json.dumps([TOOL]),
            },
            id="ms-swift",
        ),
        pytest.param(
            {
                "messages": [
                    ASK,
                    say("assistant", [{"type": "tool_use", "name": "forecast", "input": OSLO}]),
                    say("user", [{"type": "tool_result", "content": [text("Rain")]}]),
                    YES,
                ],
                "tools": [TOOL],
            },
            id="Anthropic",
        ),
        pytest.param(
            {
                "messages": [
                    {**ASK, "tool_calls": None},
                    say("assistant", None, tool_calls=[call({**OSLO, "of_another": None})]),
                    *OPENAI[2:],
                ],
                "tools": [{**TOOL, "function": {**TOOL["function"], "strict": None}}],
            },
            id="a table's nulls",
        ),
    ],
)
def test_a_call_is_the_same_in_every_layout(row):
    assert trained(row, CALLING) == [WITH_A_CALL]


def test_calls_in_messages_of_their_own_are_one_turn():
    calls = [say("tool_call", json.dumps(FUNCTION))] * 2
    (sequence,) = trained({"messages": [ASK, say("assistant", "Look. "), *calls]}, CALLING)
    assert sequence.endswith(f"<assistant>{{{{Look. {RUN}{RUN}<end>}}}}")


@pytest.mark.parametrize(
    "tools", [{"tools": [TOOL]}, {"chat_template_kwargs": {"tools": [TOOL]}}], ids=str
)
def test_a_rows_tools_are_in_the_prompt_of_an_online_run(tools):
    assert asked({"prompt": "Wet?", **tools}, CALLING) == f"{LISTING}<user>Wet?<end><assistant>"


def test_parts_are_their_text_and_reasoning():
    thought = {"type": "thinking", "thinking": "Hm."}
    chat = [say("user", [text("We"), text("t?")]), say("assistant", [thought, text("Yes")])]
    assert asked({"messages": chat}) == "<user>Wet?<end><assistant>"
    assert trained({"messages": chat})[0].endswith("{{<think>\nHm.\n</think>\n\nYes<end>}}")


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"loss_scale": 0.0}, {"train": "false"}]
)
def test_a_marked_turn_is_only_read(mark):
    chat = [ASK, {**NO, **mark}, ASK, {**YES, "weight": 1}]
    expected = "<user>Wet?<end><assistant>No<end><user>Wet?<end><assistant>{{Yes<end>}}"
    assert trained({"messages": chat}) == [expected]
    with pytest.raises(DroppedRowError, match="no turn"):
        trained({"messages": chat[:2]})


@pytest.mark.parametrize("label", ["label", "kto_tag"])
def test_a_label_is_about_the_last_turn(label):
    expected = "<user>Wet?<end><assistant>Yes<end><user>Wet?<end><assistant>{{No<end>}}"
    assert trained({"messages": [ASK, YES, ASK, NO], label: False}, kind="labelled") == [expected]


@pytest.mark.parametrize("options", [{"brief": True, "other": None}, '{"brief": true}'])
def test_a_rows_options_overrule_the_configs(options):
    template, settings = "{{ brief }} {{ other }}" + PLAIN, {"brief": False, "other": 1}
    row = {"prompt": "Wet?", "completion": "Yes", "chat_template_kwargs": options}
    assert asked(row, template, chat_template_options=settings).startswith("True 1<user>")
    assert trained(row, template, chat_template_options=settings)[0].startswith("True 1<user>")


HISTORY = "<user>Hi<end><assistant>Hello<end>"


@pytest.mark.parametrize("name", ["prompt", "question", "instruction", "query", "mine"])
@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ({"input": "In Oslo."}, "<user>Wet?\n\nIn Oslo.<end>"),
        ({"context": ["In Oslo.", "In May."]}, "<user>Wet?\n\nIn Oslo.\nIn May.<end>"),
        ({"context": "", "input": None, "history": []}, "<user>Wet?<end>"),
        ({"system": "Be brief."}, "<system>Be brief.<end><user>Wet?<end>"),
        ({"system_prompt": "Be brief."}, "<system>Be brief.<end><user>Wet?<end>"),
        ({"history": [["Hi", "Hello"]]}, f"{HISTORY}<user>Wet?<end>"),
    ],
)
def test_context_reaches_the_model_whichever_column_names_the_prompt(name, context, expected):
    row = {name: "Wet?", "output": "Yes", **context}
    settings = {"columns": {"prompt": "mine"}} if name == "mine" else {}
    assert asked(row, **settings) == f"{expected}<assistant>"
    assert trained(row, **settings) == [f"{expected}<assistant>{{{{Yes<end>}}}}"]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Wet in: Oslo", "context": "Oslo"}, {}, "<user>Wet in: Oslo<end>"),
        ({"prompt": "Wet?", "context": "Oslo"}, {"context": []}, "<user>Wet?<end>"),
        ({"prompt": "Wet?", "place": "Oslo"}, {"context": ["place"]}, "<user>Wet?\n\nOslo<end>"),
        ({"q": "Wet", "context": "Oslo"}, {"prompt_template": "{q}?"}, "<user>Wet?<end>"),
        ({"input": "Wet?"}, {}, "<user>Wet?<end>"),
        ({"prompt": "Wet?", "input": "5"}, {"columns": {"answer": "input"}}, "<user>Wet?<end>"),
        (
            {"messages": [ASK], "system": "A"},
            {"system_prompt": "B"},
            "<system>A<end><user>Wet?<end>",
        ),
        ({"prompt": "Wet?", "system": "A"}, {"chat": False}, None),
    ],
)
def test_context_is_given_once_and_as_the_config_says(row, settings, expected):
    assert asked(row, **settings) == (f"{expected}<assistant>" if expected else "A\n\nWet?")


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversation": [
                {"human": "Hi", "assistant": "Hello"},
                {"human": "Wet?", "assistant": "Yes"},
            ]
        },
        {"messages": [say("user", "Hi"), say("assistant", "Hello"), ASK], "response": "Yes"},
    ],
)
def test_no_last_answer_is_lost(row):
    assert trained(row)[0].endswith("<user>Wet?<end><assistant>{{Yes<end>}}")


EARLIER = [say("user", "Hi"), say("assistant", "Hello"), ASK]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*EARLIER, YES], "rejected_response": "No"},
        {"messages": [*EARLIER, YES], "rejected_response": [NO]},
        {"messages": [*EARLIER, YES], "rejected_messages": [*EARLIER, NO]},
        {
            "query": "Wet?",
            "history": [["Hi", "Hello"]],
            "response": "Yes",
            "rejected_response": "No",
        },
        {"input": {"messages": EARLIER}, "preferred_output": [YES], "non_preferred_output": [NO]},
        {"messages": EARLIER, "chosen": YES, "rejected": NO},
    ],
)
def test_a_pair_is_the_same_in_every_layout(row):
    start = f"{HISTORY}<user>Wet?<end><assistant>"
    assert trained(row, kind="pairs") == [start + "{{Yes<end>}}", start + "{{No<end>}}"]


def test_a_text_for_pretraining_may_be_one_turn():
    assert trained({"messages": [say("assistant", "Rain")]}) == ["R{{ain<end>}}"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [ASK, {**YES, "weight": 0.5}]}, "'weight' is 0.5.*0 or 1"),
        ({"messages": [ASK, say("assistant", "", tool_calls=[call("{city")])]}, "a JSON object"),
        ({"messages": [ASK, say("tool_call", "forecast()")]}, "must be JSON"),
        ({"messages": [say("user", [{"type": "input_audio"}]), YES]}, "type 'input_audio'"),
        ({"messages": [ASK, YES], "tools": "a hammer"}, "data.columns.tools=null"),
        ({"messages": [ASK, YES], "chat_template_kwargs": {"chat_template": "a"}}, "cannot"),
        ({"prompt": "Wet?", "output": "Yes", "history": "long"}, "data.columns.history=null"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_row(row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        trained(row)


@pytest.mark.parametrize("result", [["Paris", "Lyon"], [{"text": "a", "url": "b"}], []])
def test_a_result_that_is_a_list_stays_one(result):
    row = {"messages": [*OPENAI[:2], say("tool", result), YES], "tools": [TOOL]}
    assert f"<tool>{json.dumps(result)}<end>" in trained(row, CALLING)[0]


def test_an_argument_that_a_table_has_filled_with_null_is_left_out():
    calling = say("assistant", "", tool_calls=[call({**OSLO, "days": None})])
    row = {"messages": [ASK, calling, *OPENAI[2:]], "tools": [TOOL]}
    assert trained(row, CALLING) == [WITH_A_CALL]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"question": "The following", "input": "low"}, {}, "<user>The following\n\nlow<end>"),
        ({"prompt": [ASK], "input": "content"}, {}, "<user>Wet?\n\ncontent<end>"),
        ({"question": "Q", "input": {"input": "1"}}, {}, '<user>Q\n\n{"input": "1"}<end>'),
        (
            {"prompt": [ASK], "context": ["P1", "P2"], "history": [["Hi", "Ho"]]},
            {},
            "<user>Hi<end><assistant>Ho<end><user>Wet?\n\nP1\nP2<end>",
        ),
        (
            {"prompt": "<user>Q<end><assistant>", "context": "P"},
            {"chat": False},
            "P\n\n<user>Q<end>",
        ),
        ({"prompt": "Q", "tools": ["search"]}, {"context": []}, "<user>Q<end>"),
        ({"messages": [ASK], "functions": ["abs", "len"]}, {}, "<user>Wet?<end>"),
    ],
)
def test_context_neither_vanishes_nor_takes_the_questions_place(row, settings, expected):
    assert asked(row, **settings) == f"{expected}<assistant>"


def test_a_formatted_text_gets_no_context():
    assert trained({"text": "<user>Q<end>", "system": "S"}) == ["<user>{{Q<end>}}"]


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": YES, "finish_reason": "length"}]},
        {"choices": [{"message": say("assistant", None)}]},
        {"status": "incomplete", "output": [{"type": "reasoning", "summary": [text("Hm")]}]},
    ],
)
def test_a_logged_reply_that_is_not_whole_is_not_trained(response):
    with pytest.raises(DroppedRowError):
        trained({"request": {"messages": [ASK]}, "response": response})


@pytest.mark.parametrize("saved", [json.dumps([ASK, YES]), [json.dumps(ASK), json.dumps(YES)]])
def test_a_conversation_may_be_json_text(saved):
    assert asked({"messages": saved}) == "<user>Wet?<end><assistant>"


def test_a_tables_floats_and_empty_cells_are_undone():
    calling = say("assistant", "", tool_calls=[call({**OSLO, "days": 2.0})])
    (row,) = trained({"messages": [ASK, calling], "tools": [TOOL], "input": float("nan")}, CALLING)
    assert '<user>Wet?<end><assistant>{{RUN forecast {"city": "Oslo", "days": 2}' in row


def test_half_of_a_turn_cannot_be_marked():
    calls = [say("tool_call", json.dumps(FUNCTION), loss=mark) for mark in (False, True)]
    with pytest.raises(InputError, match="Mark them alike"):
        trained({"messages": [ASK, *calls], "tools": [TOOL]}, CALLING)
