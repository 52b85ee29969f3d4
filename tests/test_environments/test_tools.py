import json
import shutil

import pytest

from tests.test_rollouts.scripted import make_tokenizer
from thinkrl import InputError
from thinkrl.data.chat.format import ChatFormat
from thinkrl.data.chat.template import PROBE_TOOL
from thinkrl.data.config import DataSource
from thinkrl.data.readers.sources import read_rows
from thinkrl.data.records import Episode, Task
from thinkrl.environments.calculator import calculator
from thinkrl.registry import ENVIRONMENT_REGISTRY, REWARD_REGISTRY
from thinkrl.rewards import Failure, Verdict

CALL = '{"name": "f", "arguments": {"x": "}"}}'
needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def read_json_calls(text):
    return ChatFormat(make_tokenizer()).parse(text, tools=[PROBE_TOOL])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "ff"),
        ('<|python_tag|>{"name": "f", "parameters": {"x": "}"}}', "f"),
        (f"[TOOL_CALLS] [{CALL}]", "f"),
        ('{"arguments": "{\\"x\\": \\"}\\"}", "name": "f"}', "f"),
        (f"<think>{CALL}</think>Done.", ""),
        (f"<think>{CALL}", ""),
        ('The answer is {"name": "Ada", "age": 36}.', ""),
        ('{"name": ' * 50_000, ""),
    ],
    ids=range(8),
)
def test_calls_are_read_in_the_usual_json_forms(text, names):
    calls = [call["function"] for call in read_json_calls(text).get("tool_calls", ())]
    assert calls == [{"name": name, "arguments": {"x": "}"}} for name in names]


def results(environment, text):
    return [m["content"] for m in environment.step(read_json_calls(text)).observation]


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


async def repeat(text: str, times: int) -> list[str]:
    """Repeat a text.

    Args:
        text: The text.
        times: How often.
    """
    return [text] * times


def test_the_model_is_told_of_its_mistakes():
    environment = ENVIRONMENT_REGISTRY["calculator"](tools=[repeat], max_calls=2, max_characters=99)
    assert results(environment, call("repeat", text="a", times=2)) == ['["a", "a"]']
    assert "[...]" in results(environment, call("repeat", text="a", times=999))[0]
    assert "TypeError" in results(environment, call("repeat", word="a"))[0]
    assert "calculator, repeat" in results(environment, call("abacus"))[0]
    assert "could not be read" in results(environment, "<tool_call>{name: calculator}")[0]
    sums = results(environment, call("calculator", expression="1+1") * 9)
    assert sums == ["2", "2", "Error: at most 2 calls are run in one turn."]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("(12 + 30) * 2^3 / sqrt(16)", "84"),
        ("0.1 + 0.2", "0.3"),
        ("-7 // 2 + 7 % 4", "-1"),
        ("2**70", "1180591620717411303424"),
        ("100000000000*123.0+0.5", "12300000000000.5"),
        ("1/3", "0.333333333333"),
        ("cos(pi)", "-1"),
    ],
)
def test_the_calculator_works_sums_out(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    "expression", ["9^9^9", "1/0", "print(1)", "(1).real", "'a'*9", "(-1)^0.5", "1+" * 999, "1e999"]
)
def test_the_calculator_refuses_anything_else(expression):
    with pytest.raises((ValueError, ArithmeticError)):
        calculator(expression)


@needs_sandbox
@pytest.mark.integration
def test_the_python_tool_runs_programs_in_the_sandbox(tmp_path):
    (tmp_path / "outside").write_text("mine")
    environment = ENVIRONMENT_REGISTRY["python"](sandbox={"timeout": 1})
    programs = ["print(6 * 7)", "x = 1", f"open({str(tmp_path / 'outside')!r})", "while True: pass"]
    seen = results(environment, "".join(call("python", code=code) for code in programs))
    assert seen[:2] == ["42", "The program printed nothing."]
    assert "FileNotFoundError" in seen[2]
    assert "out of time" in seen[3]


def gym_rows(role, **options):
    return list(read_rows(DataSource(path="builtin:reasoning_gym", options=options), role))


@needs_sandbox
@pytest.mark.integration
def test_reasoning_gym_tasks_are_scored_by_their_own_scorer(tmp_path):
    first, second = gym_rows("train", task="countdown", size=2, max_numbers=4)
    planted = f"__import__('pathlib').Path({str(tmp_path / 'planted')!r}).touch()"
    attempts = [
        # Another spelling than the stored answer's, which only the task's scorer accepts.
        (first, f"<answer>({first.columns['answer']})</answer>"),
        (second, f"<answer>{first.columns['answer']}</answer>"),
        (first, first.columns["answer"]),
        (first, f"<answer>{planted}</answer>"),
    ]
    episodes = [
        Episode(Task(row, (), ()), ({"role": "assistant", "content": text},), ())
        for row, text in attempts
    ]
    right, wrong, unmarked, code = REWARD_REGISTRY["reasoning_gym"]().score(episodes)
    assert (right, unmarked) == (Verdict(1, "correct"), Verdict(0, "no_answer"))
    assert wrong.value < 0.1
    assert isinstance(code, Failure) or code.value < 0.1
    assert not (tmp_path / "planted").exists()


def test_reasoning_gym_holds_other_questions_out():
    easy = {"task": "chain_sum", "size": 100, "max_terms": 2, "max_digits": 1}
    train, held_out = (
        {r.columns["prompt"] for r in gym_rows(role, **easy)} for role in ("train", "eval")
    )
    assert held_out
    assert not train & held_out
    for options, message in (
        ({}, "missing a required.* 'task'"),
        ({"task": "countdwn"}, "Did you mean 'countdown'"),
        ({"task": "countdown", "level": 3}, "level"),
    ):
        with pytest.raises(InputError, match=message):
            gym_rows("train", **options)
