from dataclasses import replace

import pytest

from tests.test_integration.test_sandbox.marks import needs_bubblewrap
from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.integration.sandbox.runner import Sandbox
from thinkrl.rewards import Verdict
from thinkrl.rewards.code.speedup import SpeedupReward
from thinkrl.rewards.config import RewardConfig

pytestmark = needs_bubblewrap

SLOW = "print(sum(range(int(input()) + 1)))"
FAST = "n = int(input())\nprint(n * (n + 1) // 2)"
ROW = {"baseline": SLOW, "tests": [{"input": "100", "output": "5050"}]}


def test_the_median_ratio_after_the_warm_up_counts(monkeypatch):
    reward = SpeedupReward(repeats=3, compile_bonus=0.1, correct_bonus=0.2)
    seconds = {SLOW: iter([9, 6, 4, 14]), FAST: iter([1, 2, 4, 2])}
    run = Sandbox.run
    monkeypatch.setattr(
        Sandbox, "run", lambda *args: replace(run(*args), cpu_seconds=next(seconds[args[1]]))
    )
    assert reward.score([make_episode(FAST, **ROW)]) == [Verdict(pytest.approx(3.3), "correct")]


def test_the_time_is_the_programs_own_and_not_the_tests():
    # These loops watch the CPU clock, so no load on the machine changes what they cost.
    spin = "import time\ndef f():\n    while time.process_time() < {}: pass\n    return 1"
    row = {"baseline": spin.format(0.6), "test_list": ["assert f() == 1"]}
    [verdict] = SpeedupReward(repeats=1).score([make_episode(spin.format(0.3), **row)])
    assert verdict.value == pytest.approx(2, abs=0.5)


def test_codedllms_formula():
    reward = RewardConfig(name="speedup", compile_bonus=0.1, correct_bonus=0.2).build()
    answers = [f"```python\n# Faster!\n{SLOW}\n```", "print(1)", "print("]
    assert reward.score([make_episode(answer, **ROW) for answer in answers]) == [
        Verdict(pytest.approx(1.3), "correct"),
        Verdict(0.1, "wrong"),
        Verdict(0, "syntax_error"),
    ]


def test_work_cannot_be_handed_to_a_child():
    answer = f"import os\nif os.fork() == 0:\n    {SLOW}\nelse:\n    os.wait()"
    assert SpeedupReward().score([make_episode(answer, **ROW)]) == [Verdict(0, "runtime_error")]


def test_a_wrong_baseline_is_a_failure():
    episode = make_episode(FAST, **ROW, input="print(0)")
    [failure] = SpeedupReward(baseline_column="input").score([episode])
    assert "the baseline does not pass its own tests (wrong)" in failure.reason


@pytest.mark.parametrize(
    ("columns", "message"), [({}, "baseline_column"), ({"baseline": "print("}, "compiles")]
)
def test_a_row_without_a_baseline_is_reported(columns, message):
    with pytest.raises(InputError, match=message):
        SpeedupReward().check(make_episode("", tests=ROW["tests"], **columns).task)
