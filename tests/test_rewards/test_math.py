import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.rewards import Failure, MathReward, Verdict

CORRECT, WRONG, NO_ANSWER = Verdict(1, "correct"), Verdict(0, "wrong"), Verdict(0, "no_answer")

needs_data = pytest.mark.skipif(
    "THINKRL_TEST_DATA" not in os.environ, reason="THINKRL_TEST_DATA is not set"
)


@pytest.fixture(scope="module")
def reward():
    reward = MathReward()
    yield reward
    reward.close()


def real_rows(name):
    lines = Path(os.environ["THINKRL_TEST_DATA"], name).read_text(encoding="utf-8").split("\n")
    return [json.loads(line) for line in lines if line]


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("120 + 15 = 135.", "135"),
        ("120 + 15 = 135", 135),
        ("The sum of 30 and 9 is 39.", "39"),
        ("$30 + 9 = 39$", "39"),
        ("It is 0.00001", 1e-5),
        ("She earns $1,200.00 a month.", "3 * 400 = <<3*400=1200>>1200\n#### 1,200"),
        ("One costs $5 and two cost $10", "Twice five is ten.\nAnswer: 10"),
        ("So it is \u22123", "5 - 8\n#### -3"),
        ("pages 10-4", "4"),
        ("By 2020, 45 were left", "45"),
        ("5 is the value of $x$.", "5"),
        ("#### Step 2\nWe get 7", "7"),
        ("#### 1. Add them\nThe total is 72", "72"),
        ("#### 7\nAnd 8 is wrong", "7"),
        ("<answer>7</answer> 9", "7"),
        ("<answer>She has 7 apples</answer> 9", "7"),
        (r"\boxed{6}, no: \boxed{18 \text{ dollars}} after 2 tries", "18"),
        (r"\boxed{3} or \boxed{4}. Wait, I dropped one. \boxed{5}", "5"),
        (r"First \boxed{9} eggs. The final answer is \boxed{18}.", "18"),
        (r"\boxed{0.5}, or \boxed{\frac12}", "1/2"),
        (r"\boxed{5}, \boxed{3} and \boxed{7}", "3, 5, 7"),
        (r"<think>\boxed{3} or \boxed{4}?</think> It is 5.", "5"),
        (r"\boxed{\boxed{1\,200}}", "1200 dollars"),
        ("half, so 1/2", "0.5"),
        (r"\boxed{\dfrac{2}{4}}", r"We find $\boxed{\frac{1}{2}}$."),
        (r"The answer is $2\sqrt{2}$", r"\sqrt{8}"),
        ("The answer is x^2 + 1.", "1+x^2"),
        (r"\boxed{evelyn}", r"\text{Evelyn}"),
        (r"\boxed{\text{no real roots}}", r"\text{no real roots}"),
        (r"\boxed{zx + yz + xy}", "xy + yz + zx"),
    ],
)
def test_correct_answers(reward, completion, gold):
    assert reward.score([make_episode(completion, answer=gold)]) == [CORRECT]


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("So it is 3", "#### -3"),
        (r"\boxed{\sqrt{2}}", r"\sqrt{8}"),
        (r"It is $3\sqrt{2}$", "2"),
        ("What is 120 + 15", "135"),
        (r"\boxed{120 + 15}", "135"),
        (r"\boxed{seat}", "east"),
        (r"\boxed{5}. No, that is wrong: \boxed{6}", "5"),
        (r"<think>\boxed{5}</think> 6", "5"),
    ],
)
def test_wrong_answers(reward, completion, gold):
    assert reward.grade(completion, gold) == WRONG


@pytest.mark.parametrize(
    "completion",
    [
        r"\boxed{3} \boxed{4} \boxed{5}",
        "<answer>3</answer><answer>5</answer>",
        "#### 3\n#### 5",
        "It is 3 or 4 or 5",
        "Maybe 3, or maybe 5.",
        "So x = 3 or x = 5",
        "It is one of\n- 3\n- 4\n- 5",
        " ".join(map(str, range(100, 2, -1))),
        ", ".join(map(str, range(1, 6))),
        r"\boxed{\{3, 4, 5\}}",
        r"\boxed{3 \text{ or } 5}",
        r"\boxed{5 \text{ or 3}}",
        r"\boxed{2 \quad 3}",
        r"\boxed{\pm 5}",
        "<answer>Either 3 or 5</answer>",
    ],
)
def test_listing_answers_does_not_pay(reward, completion):
    assert [reward.grade(completion, gold) for gold in ("3", "5")] == [WRONG, WRONG]


@pytest.mark.parametrize(
    "completion",
    ["", "I do not know", r"\boxed{}", r"<think>so \boxed{6}", r"<think>\boxed{6}</think> Done."],
)
def test_no_answer_is_not_a_wrong_one(reward, completion):
    assert reward.grade(completion, "6") == NO_ANSWER
    assert reward.final_answer(completion) is None


@pytest.mark.parametrize(
    "unit",
    [
        r"\boxed{",
        "<answer>",
        pytest.param("#", marks=pytest.mark.exhaustive),
        pytest.param("#### ", marks=pytest.mark.exhaustive),
        "$",
        pytest.param(r"\(", marks=pytest.mark.exhaustive),
        "1 ",
        pytest.param("1,", marks=pytest.mark.exhaustive),
        pytest.param("1+", marks=pytest.mark.exhaustive),
        pytest.param(" ", marks=pytest.mark.exhaustive),
        "a",
        pytest.param(r"\text{", marks=pytest.mark.exhaustive),
        pytest.param("a ", marks=pytest.mark.exhaustive),
    ],
)
def test_a_flood_is_scored_without_the_checker(reward, unit, monkeypatch):
    monkeypatch.setattr(reward._comparer.checker, "is_equal", None)
    assert reward.grade(unit * 30_000 + "7", "8") in (WRONG, NO_ANSWER)


def test_a_cut_off_answer_counts_unless_it_must_be_finished(reward):
    episode = make_episode("7", answer="7", finish_reason="length")
    assert reward.score([episode]) == [CORRECT]
    assert MathReward(require_finished=True).score([episode]) == [NO_ANSWER]


def test_a_missing_gold_column_is_an_error(reward):
    with pytest.raises(InputError, match=r"data\.columns\.answer=NAME"):
        reward.check(make_episode("7", label="7").task)
    episode = make_episode("7", label="7", answer="8")
    assert MathReward(column="label").score([episode]) == [CORRECT]


@pytest.mark.parametrize("gold", ["", " ", None, float("nan"), "??", "It cannot be determined."])
def test_an_unreadable_gold_is_reported_and_never_scored(gold, caplog):
    reward, episode = MathReward(), make_episode(str(gold), answer=gold)
    reward.check(episode.task)
    assert "rows.jsonl, line 3: the reference answer" in caplog.text
    assert isinstance(reward.score([episode])[0], Failure)


@pytest.mark.parametrize(
    ("gold", "number"), [("(3)", "3"), ("( 2.50 )", "2.50"), ("($1,200)", "1,200"), ("$ (7)", "7")]
)
def test_a_number_in_brackets_may_be_negative_so_it_is_reported(gold, number, caplog):
    reward, episode = MathReward(), make_episode(f"-{number}", answer=gold)
    reward.check(episode.task)
    assert f"write -{number} or {number}" in caplog.text
    assert isinstance(reward.score([episode])[0], Failure)


@pytest.mark.parametrize("gold", ["(1,200)", "(0, 1)", "(0,100.5)", "(-3)", "(3)(4)"])
def test_other_brackets_are_mathematics(reward, gold):
    assert reward.grade(f"\\boxed{{{gold}}}", gold) == CORRECT


def test_a_column_of_prose_stops_the_run():
    reward, task = MathReward(), make_episode("7", answer="See the back page").task
    tasks = [replace(task, row=task.row._replace(place=str(line))) for line in range(20)]
    for task in tasks[:-1]:
        reward.check(task)
    with pytest.raises(InputError, match="none of the first 20"):
        reward.check(tasks[-1])


def test_it_works_from_any_thread(reward):
    with ThreadPoolExecutor(2) as pool:
        verdicts = pool.map(reward.equivalent, [r"\frac{1}{2}", r"\frac{1}{3}"], ["0.5"] * 2)
    assert list(verdicts) == [True, False]


@pytest.mark.slow
def test_an_endless_comparison_is_a_failure_and_the_next_one_is_scored():
    reward = MathReward(timeout=2)
    assert reward.grade(r"\boxed{9^{9^{9^{9}}}}", "3") == Failure(
        "math-verify did not finish in 2 s"
    )
    assert reward.grade(r"\boxed{\sqrt{9}}", "3") == CORRECT
    reward.close()


@pytest.mark.integration
@needs_data
def test_every_gsm8k_solution_earns_its_own_reward_without_its_mark(reward):
    for gold in (row["answer"] for row in real_rows("gsm8k_test.jsonl")):
        assert reward.grade(gold.replace("####", "So the result is"), gold) == CORRECT


@pytest.mark.integration
@needs_data
def test_it_agrees_with_the_flags_that_gsm8k_was_published_with(reward):
    agreements = [
        (reward.grade(answer["solution"], row["ground_truth"]) == CORRECT) == answer["is_correct"]
        for row in real_rows("gsm8k_model_solutions.jsonl")
        for answer in row.values()
        if isinstance(answer, dict)
    ]
    assert sum(agreements) >= 0.99 * len(agreements) > 0


@pytest.mark.integration
@needs_data
def test_math500_solutions_match_their_own_gold_and_no_other(reward):
    rows = real_rows("math500.jsonl")
    own = [reward.grade(row["solution"], row["answer"]) for row in rows]
    others = [
        reward.grade(row["solution"], before["answer"])
        for before, row in zip([rows[-1], *rows], rows, strict=False)
        if before["answer"] != row["answer"]
    ]
    assert own.count(CORRECT) >= 0.99 * len(own)
    assert others.count(WRONG) >= 0.99 * len(others) > 0
