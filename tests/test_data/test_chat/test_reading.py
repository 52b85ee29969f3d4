"""What a model writes, read as reasoning, a reply and calls."""

import pytest

from tests.test_data.test_chat.formats import CALLING, TOOL, call, make_tokenizer, task_of
from thinkrl.data.chat.format import ChatFormat
from thinkrl.data.chat.json_calls import UNREADABLE, read_json_calls
from thinkrl.data.records import Trace, answered
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.weighted import WeightedRewards

MARKS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


def scores(text, opening, *rewards):
    tokenizer = make_tokenizer(CALLING.replace("%}<assistant>", "%}<assistant>" + opening))
    task = task_of(tokenizer, {"prompt": "2+3?", "answer": "5"})
    episode = answered(task, text, Trace((), (), finish_reason="stop_token"))
    ((scored,),) = WeightedRewards([RewardConfig(name=name) for name in rewards]).score([[episode]])
    return list(scored.rewards.values())


@pytest.mark.parametrize("prompt_opens", [False, True])
@pytest.mark.parametrize(("opening", "closing"), MARKS)
def test_only_the_reply_is_graded(opening, closing, prompt_opens):
    start, rewards = opening * (not prompt_opens), ("math", "exact_match", "format")
    given = opening * prompt_opens
    assert scores(f"{start}Is it 4?{closing}5", given, *rewards) == [1, 1, 1]
    assert scores(f"{start}Is it 5?{closing}7", given, *rewards) == [0, 0, 1]
    assert scores(f"{start}5", given, *rewards) == [0, 0, 0]


def test_a_function_may_name_the_two_parts():
    seen = []

    def one(completion, completion_content, completion_reasoning):
        seen.append((completion, completion_content, completion_reasoning))
        return 1

    def many(completions, completion_content):
        seen.append((completions, completion_content))
        return [1]

    scores("Hm</think>5", "<think>", one, many)
    assert seen[-2:] == [("Hm</think>5", "5", "Hm"), (["Hm</think>5"], ["5"])]


def test_a_judge_is_not_shown_the_reasoning():
    task = task_of(make_tokenizer(CALLING + "<think>"), {"prompt": "2+3?"})
    for text, reply in (("Hm</think>\n\n5", "5"), ("It is 5, or", "")):
        (message,) = answered(task, text, Trace((), ())).replies
        assert message == {"role": "assistant", "content": reply}


def reader(form):
    own = "RUN {{ c.function.name }} {{ c.function.arguments | tojson }}"
    return ChatFormat(make_tokenizer(CALLING.replace(own, form)), runs_calls=True)


XML = (
    "<function={{ c.function.name }}>{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function>"
)
CHANNEL = " to=functions.{{ c.function.name }}<|message|>{{ c.function.arguments | tojson }}"


@pytest.mark.parametrize(
    ("form", "text", "content", "arguments"),
    [
        (
            "DO {{ c.function.name }}: {{ c.function.arguments | tojson }}",
            'Well. DO forecast:{"city": "DO a: {}"}',
            "Well.",
            {"city": "DO a: {}"},
        ),
        (
            XML,
            "<function=forecast><parameter=city>\n  7\n</parameter><parameter=days>7</parameter>"
            "<parameter=hours>['a']</parameter></function>",
            "",
            {"city": "  7", "days": 7, "hours": ["a"]},
        ),
        (XML, "<function=forecast></function>", "", {}),
        (
            CHANNEL,
            '<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{"days": 1}',
            "",
            {"days": 1},
        ),
    ],
)
def test_a_call_is_read_in_the_templates_form(form, text, content, arguments):
    message = reader(form).parse(text, tools=[TOOL])
    assert message == {"role": "assistant", "content": content, "tool_calls": [call(arguments)]}


def test_a_call_in_the_reasoning_is_none_and_a_broken_one_is_marked():
    chat, text = reader(XML), "<function=forecast></function>"
    assert "tool_calls" not in chat.parse(text, "<think>", [TOOL])
    assert "tool_calls" not in chat.parse(f"{text}</think>Done.", "<think>", [TOOL])
    (broken,) = chat.parse("<tool_call>forecast", tools=[TOOL])["tool_calls"]
    assert broken["function"]["name"] == UNREADABLE


@pytest.mark.parametrize(
    ("text", "content", "names"),
    [
        ('Like {"name": "Bob", "parameters": {}}. So 42.', None, []),
        ('{"name": "nothing", "parameters": {}}', "", ["nothing"]),
        ('So {"name": "forecast", "parameters": {}}', "So ", ["forecast"]),
        (
            '<tool_call>{"name": "forecast", "arguments": {}}</tool_call><tool_call>{"na',
            "",
            ["forecast", "unreadable_call"],
        ),
    ],
)
def test_json_is_a_call_only_where_one_is_meant(text, content, names):
    before, calls = read_json_calls(text, [TOOL])
    assert before == (text if content is None else content)
    assert [found["function"]["name"] for found in calls] == names
