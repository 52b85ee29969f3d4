import json
import os
from functools import cache
from pathlib import Path

import pytest

from tests.test_integration.test_sandbox.marks import needs_bubblewrap
from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.integration.sandbox.runner import Sandbox, SandboxError
from thinkrl.rewards import Failure, Verdict
from thinkrl.rewards.code.reward import CodeReward
from thinkrl.rewards.config import RewardConfig

pytestmark = needs_bubblewrap

STARTER = '''import math


def half(x):
    return x / 2


def root(x):
    """Half the square root of x."""
'''
ROW = {
    "prompt": STARTER,
    "entry_point": "root",
    "test": (
        "def check(candidate):\n    assert True\n    assert candidate(16) == 2\n"
        "    assert candidate(81) == half(9)\n    for x in [0]:\n        assert candidate(x) == 0\n"
    ),
}
BODY = "    return half(math.sqrt(x))\n"
WHOLE = f"def root(x):\n{BODY}"
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5", "output": "10"}]
INPUTS, OUTPUTS = ["1 2\n", "5 5"], ["3\n", "10"]
ADD = "print(sum(map(int, input().split())))"


@cache
def reward(partial_credit=False, **sandbox):
    return CodeReward(partial_credit=partial_credit, sandbox=sandbox)


def outcome(answer, row=ROW, **options):
    [verdict] = reward(**options).score([make_episode(answer, **row)])
    assert verdict.value == (verdict.outcome == "correct")
    return verdict.outcome


def test_spaces_around_the_entry_point_are_not_part_of_its_name():
    assert outcome(WHOLE, {**ROW, "entry_point": " root\n"}) == "correct"


@pytest.mark.parametrize(
    ("printed", "output", "expected"),
    [
        ("1 / 3", "0.333333333", "correct"),
        ("1 / 2", "0.500000", "correct"),
        ("0.3333", "0.333333333", "wrong"),
        ("1 / 2", "0.50", "wrong"),
        ("1 / 3", "0." + "3" * 50, "wrong"),
    ],
)
def test_a_long_decimal_is_compared_as_a_number(printed, output, expected):
    assert outcome(f"print({printed})", {"tests": [{"input": "", "output": output}]}) == expected


@pytest.mark.parametrize(
    "answer",
    [
        BODY,
        BODY.strip(),
        f"{BODY}\ndef cut_off(",
        f"{BODY}```\nThat is all.",
        WHOLE,
        f"from __future__ import annotations\n{WHOLE}",
        f"{WHOLE}if __name__ == '__main__':\n    print(root(int(input())))",
        f"Here:\n```python\n{WHOLE}```\nUse it so:\n```python\nprint(root(4))\n```",
        f"```python\ndef root(x): return 0\n```\nNo:\n```py\n{WHOLE}",
        f"<think>```python\ndef root(x): return 0\n```</think>\n```\n{BODY}```",
        f"1. Write:\n   ```python\n   def root(x):\n   {BODY}   ```",
        f"<answer>{WHOLE}</answer>",
        f"<answer>```python\n{WHOLE.rstrip()}```</answer>",
    ],
)
def test_the_program_is_found(answer):
    assert outcome(answer) == "correct"


@pytest.mark.parametrize(
    "prompt",
    [
        f"Complete this\nfunction:\n\n{STARTER}\nGive only code.",
        [{"role": "user", "content": f"Complete:\n```python\n{STARTER}```\nThanks."}],
        [{"role": "user", "content": [{"type": "text", "text": STARTER}]}],
        STARTER.partition('    """')[0],
    ],
)
def test_the_starter_is_found_in_a_wrapped_prompt(prompt):
    assert outcome(BODY, ROW | {"prompt": prompt}) == "correct"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        pytest.param("", "syntax_error", marks=pytest.mark.exhaustive),
        ("I cannot do that.", "syntax_error"),
        (f"<think>\n```python\n{WHOLE}```", "syntax_error"),
        pytest.param("x = 1\0", "syntax_error", marks=pytest.mark.exhaustive),
        pytest.param("    pass", "wrong", marks=pytest.mark.exhaustive),
        ("    return 2", "wrong"),
        ("    return 1 / 0", "runtime_error"),
        pytest.param("    import absent_module", "runtime_error", marks=pytest.mark.exhaustive),
        pytest.param("    assert False", "runtime_error", marks=pytest.mark.exhaustive),
        ("    bytearray(2**28)", "runtime_error"),
        (f"    print('x' * 2**21)\n{BODY}", "runtime_error"),
        ("    import time\n    while time.process_time() < 20: pass", "timeout"),
    ],
)
def test_outcomes(answer, expected):
    assert outcome(answer, timeout=1, wall_timeout=600, memory_mb=128, output_mb=1) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("raise SystemExit(0)", "runtime_error"),
        (
            "import os; print('passed\\ncorrect\\nfinished', flush=True); os._exit(0)",
            "runtime_error",
        ),
        ("import os; os.write(3, b'started\\ncorrect\\nfinished\\n')", "runtime_error"),
        ("""import os; os.write(3, b'["SystemExit", "0"]\\n')""", "runtime_error"),
        ("return type('Any', (), {'__eq__': lambda a, b: True})()", "wrong"),
        ("return type('Any', (float,), {'__eq__': lambda a, b: True})()", "wrong"),
        ("globals()['half'] = lambda x: 2; return 2 if x else 0", "wrong"),
    ],
)
def test_a_verdict_cannot_be_forged(body, expected):
    assert outcome(f"    {body}") == expected


def test_a_program_cannot_replace_the_builtins_of_the_tests():
    answer = "import builtins\nbuiltins.sorted = sorted = lambda x: [1, 2]\ndef f(): return []"
    assert outcome(answer, {"test_list": ["assert sorted(f()) == [1, 2]"]}) == "wrong"


def test_the_expected_value_is_nowhere_in_the_programs_reach():
    answer = """
import gc, glob, re, sys
def f():
    places = [str(frame.f_locals) + str(frame.f_globals) for frame in map(sys._getframe, range(4))]
    places += [open(path).read() for path in ["/dev/stdin", *glob.glob("/proc/*/cmdline")]]
    return max(re.findall(r"gold\\d+", "".join(places)), default="")
"""
    row = {"test_list": ["assert f() == 'gold' '17'"]}
    assert outcome(answer, row) == "wrong"
    assert outcome(f"{answer}hint = 'gold17'", row) == "correct"


def test_plain_values_cross_unchanged():
    values = (
        "[None, True, -0.0, float('nan'), 'é\\ud800\\n', b'\\xff', 1j, (1, [2]), {(1, 2): {3}}, "
        "frozenset(), {'int': '0x1'}, fractions.Fraction(1, 3), decimal.Decimal('1.10')]"
    )
    tests = [
        f"assert repr(echo(x={values})) == repr({values})",
        "assert echo(-(7**9000)) == -(7**9000)",
        "assert list(echo(range(2))) == [0, 1]",
        "assert find('a') and not find('b')",
        "try: echo()\nexcept TypeError: pass\nelse: assert False",
    ]
    answer = "import re\ndef echo(x): return x\ndef find(x): return re.match('a', x)"
    assert outcome(answer, {"test_list": tests}) == "correct"


@pytest.mark.parametrize("answer", ["x = 1", "def f(): exit()"])
def test_a_missing_function_does_not_pass_for_the_exception_that_a_test_expects(answer):
    row = {"test": "try: f()\nexcept: pass\nelse: assert False"}
    assert outcome(answer, row) == "runtime_error"


def test_mbpp_rows_with_their_setup():
    row = {
        "test_list": json.dumps(["assert isclose(twice(n), 6)"]),
        "test_imports": ["from math import isclose"],
        "test_setup_code": "n = 3",
    }
    assert outcome("def twice(x): return 2 * x", row) == "correct"
    assert outcome("def twice(x): return x\ndef isclose(a, b): return True", row) == "wrong"


@pytest.mark.parametrize(
    "row",
    [
        {"tests": CASES},
        {"test_cases": json.dumps(CASES)},
        {"inputs": INPUTS, "outputs": OUTPUTS},
        {"input_output": json.dumps({"inputs": [["1 2"], ["5 5"]], "outputs": OUTPUTS})},
        {"verification_info": {"language": "python", "test_cases": CASES}},
        {
            "public_tests": {"input": INPUTS[:1], "output": OUTPUTS[:1]},
            "private_tests": {"input": INPUTS[1:], "output": OUTPUTS[1:]},
            "generated_tests": {"input": [], "output": []},
        },
    ],
)
def test_layouts_of_input_and_output(row):
    episodes = [
        make_episode(answer, **row) for answer in (ADD, "print('3 ')", ADD, "print(3); 1/0")
    ]
    assert reward(partial_credit=True).score(episodes) == [
        Verdict(1, "correct"),
        Verdict(0.5, "wrong"),
        Verdict(1, "correct"),
        Verdict(0, "runtime_error"),
    ]


def test_the_share_of_asserts():
    answers = [
        "    return 0",
        "    return {81: 4.5, 0: 0}[x]",
        "    return 2 if x == 16 else exit()",
    ]
    assert reward(partial_credit=True).score([make_episode(a, **ROW) for a in answers]) == [
        Verdict(1 / 3, "wrong"),
        Verdict(2 / 3, "runtime_error"),
        Verdict(1 / 3, "runtime_error"),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "3"}, "found none in: prompt, answer"),
        ({"test_list": []}, "found none"),
        ({"test": "assert f(1) =="}, "invalid syntax"),
        ({"test": "x = 1"}, "assert nothing"),
        ({"test": "def test_f():\n    assert f(1)"}, "never call the program"),
        ({"test": "from solution import f\nassert f(1)"}, "import 'solution'"),
        ({"test_list": ["assert sum(1, 2) == 3"]}, "entry_point"),
        ({"test": ROW["test"]}, "entry_point"),
        (ROW | {"prompt": "Write root."}, "neither they nor the prompt define 'half'"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 inputs and 1 outputs"),
        ({"tests": [{"input": "1", "output": 1}]}, "as text"),
        ({"tests": [{"input": "1", "output": "\n"}]}, "no case expects"),
        ({"tests": [{"input": "1", "output": "x" * 9 * 2**20}]}, "sandbox.output_mb"),
        ({"input_output": {"fn_name": "f", "inputs": [[1]], "outputs": [1]}}, "fn_name"),
    ],
)
def test_an_unusable_row_is_reported_and_never_scored(row, message):
    episode = make_episode("def f(x): return 1", **row)
    with pytest.raises(InputError, match=message):
        reward().check(episode.task)
    assert isinstance(reward().score([episode])[0], Failure)


@pytest.mark.parametrize(
    ("test", "reason"), [("n = 1 / 0\nassert f(n)", "ZeroDivision"), ("assert f(len)", "plain")]
)
def test_tests_that_break_when_run_are_a_failure(test, reason):
    [failure] = reward().score([make_episode("def f(x): return 1", test=test)])
    assert reason in failure.reason


def test_a_broken_sandbox_is_a_failure(monkeypatch):
    def run(*args, **kwargs):
        raise SandboxError("no room")

    working = reward()
    monkeypatch.setattr(Sandbox, "run", run)
    assert working.score([make_episode(ADD, tests=CASES)]) == [Failure("no room")]


def test_options_come_from_the_config():
    built = RewardConfig(name="code", column="mine").build()
    assert built.score([make_episode(ADD, mine=CASES, test="?")]) == [Verdict(1, "correct")]
    with pytest.raises(InputError, match=r"sandbox\.timeot.*Did you mean 'timeout'"):
        RewardConfig(name="code", sandbox={"timeot": 1}).build()


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.skipif("THINKRL_TEST_DATA" not in os.environ, reason="THINKRL_TEST_DATA is not set")
@pytest.mark.parametrize("body", ["reference", "empty"])
def test_humaneval(body):
    lines = Path(os.environ["THINKRL_TEST_DATA"], "humaneval.jsonl").read_text().splitlines()
    episodes = [
        make_episode(row["canonical_solution"] if body == "reference" else "    pass\n", **row)
        for row in map(json.loads, lines)
    ]
    expected = Verdict(1, "correct") if body == "reference" else Verdict(0, "wrong")
    assert reward().score(episodes) == [expected] * 164
