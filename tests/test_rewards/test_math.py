import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.rewards import Failure
from thinkrl.rewards.math import MathReward


@pytest.fixture(scope="module")
def reward():
    reward = MathReward()
    yield reward
    reward.close()


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        ("120 + 15 = 135.", "135", 1),
        ("120 + 15 = 135", 135, 1),
        ("It is 0.00001", 1e-5, 1),
        ("She earns $1,200.00 a month.", "3 * 400 = <<3*400=1200>>1200\n#### 1,200", 1),
        ("So it is -3", "5 - 8\n#### -3", 1),
        ("So it is 3", "#### -3", 0),
        ("pages 10-4", "4", 1),
        ("#### Step 2\nWe get 7", "7", 1),
        ("#### 1. Add them\nThe total is 72", "72", 1),
        ("#### 7\nAnd 8 is wrong", "7", 1),
        ("<answer>7</answer> 9", "7", 1),
        (r"\boxed{6}, no: \boxed{18 \text{ dollars}} after 2 tries", "18", 1),
        ("half, so 1/2", "0.5", 1),
        (r"\boxed{\dfrac{2}{4}}", r"We find $\boxed{\frac{1}{2}}$.", 1),
        (r"The answer is $2\sqrt{2}$", r"\sqrt{8}", 1),
        (r"\boxed{\sqrt{2}}", r"\sqrt{8}", 0),
        ("135 or 136", "135", 0),
        ("I do not know", "6", 0),
        ("", "6", 0),
        ("What is 120 + 15", "135", 0),
        (r"\boxed{120 + 15}", "135", 0),
    ],
)
def test_answers(reward, completion, gold, expected):
    assert reward.score([make_episode(completion, answer=gold)]) == [expected]


def test_a_cut_off_answer_counts_unless_it_must_be_finished(reward):
    episode = make_episode("7", answer="7", finish_reason="length")
    assert reward.score([episode]) == [1]
    assert MathReward(require_finished=True).score([episode]) == [0]


def test_a_missing_gold_is_reported_and_never_scored(reward):
    with pytest.raises(InputError, match=r"data\.columns\.answer=NAME"):
        reward.check(make_episode("7", label="7").task)
    assert isinstance(reward.score([make_episode("7", answer=" ")])[0], Failure)
    assert MathReward(column="label").score([make_episode("7", label="7", answer="8")]) == [1]


def test_it_works_from_any_thread(reward):
    with ThreadPoolExecutor(2) as pool:
        scores = pool.map(
            reward.grade, [r"\boxed{\frac{1}{2}}", r"\boxed{\frac{1}{3}}"], ["0.5"] * 2
        )
    assert list(scores) == [1, 0]


@pytest.mark.slow
def test_an_endless_comparison_is_a_failure_and_the_next_one_is_scored():
    reward = MathReward(timeout=2)
    assert reward.grade(r"\boxed{9^{9^{9^{9}}}}", "3") == Failure(
        "math-verify did not finish in 2 s"
    )
    assert reward.grade(r"\boxed{\sqrt{9}}", "3") == 1
    reward.close()


@pytest.mark.integration
@pytest.mark.skipif("THINKRL_TEST_DATA" not in os.environ, reason="THINKRL_TEST_DATA is not set")
def test_every_gsm8k_solution_earns_its_own_reward_without_its_mark(reward):
    lines = Path(os.environ["THINKRL_TEST_DATA"], "gsm8k_test.jsonl").read_text().splitlines()
    for gold in (json.loads(line)["answer"] for line in lines):
        assert reward.grade(gold.replace("####", "So the result is"), gold) == 1
