import pytest

from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.rewards import Failure
from thinkrl.rewards.matching import ExactMatchReward, MultipleChoiceReward, RegexReward


def outcome(reward, completion, gold):
    (verdict,) = reward.score([make_episode(completion, answer=gold)])
    assert verdict.value == (verdict.outcome == "correct")
    return verdict.outcome


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (" New  York\n", "New York", "correct"),
        ("<think>Rome?</think>So: <answer>NYC</answer>", ["New York", "NYC"], "correct"),
        ("NYC", '["New York", "NYC"]', "correct"),
        ("['a', 'b']", "['a', 'b']", "correct"),
        ("new york", "New York", "wrong"),
        ("It is New York", "New York", "wrong"),
        ("<answer>Rome</answer><answer>NYC</answer>", "NYC", "wrong"),
        ("<think>NYC", "NYC", "no_answer"),
    ],
)
def test_exact_match(completion, gold, expected):
    assert outcome(ExactMatchReward(), completion, gold) == expected


def test_exact_match_can_ignore_case_and_never_scores_a_blank_gold():
    assert outcome(ExactMatchReward(ignore_case=True), "STRASSE", "Straße") == "correct"
    assert isinstance(ExactMatchReward().grade("", ""), Failure)
    assert isinstance(ExactMatchReward().grade("#REF!", "#REF!"), Failure)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("B", "correct"),
        ("(B) Paris", "correct"),
        ("A city must be large. I think the answer is **B**.", "correct"),
        ("A) Rome is out.\nAnswer: B", "correct"),
        (r"Not A, so \boxed{\text{(B)}}", "correct"),
        ("The answer is A. Wait, the answer is B because of the river.", "correct"),
        ("The answer is A because of the river.", "wrong"),
        ("The answer is A or B", "wrong"),
        ("The answer is B, C", "wrong"),
        ("A) Rome\nB) Paris", "wrong"),
        (r"\boxed{A} \boxed{B}", "wrong"),
        ("Both are big cities", "no_answer"),
        ("The answer is A city", "no_answer"),
        ("<think>The answer is B", "no_answer"),
    ],
)
@pytest.mark.parametrize("gold", ["(b)", " B ", ["B"], 1, "1", 1.0, " 1.0"])
def test_multiple_choice(completion, gold, expected):
    assert outcome(MultipleChoiceReward(), completion, gold) == expected


@pytest.mark.parametrize("gold", ["Paris", "26", "1.5", -1, True, "#N/A"])
def test_a_gold_that_names_no_choice_is_not_scored(gold):
    assert isinstance(MultipleChoiceReward().grade("B", gold), Failure)


@pytest.mark.parametrize("unit", ["A, ", " ", "\n", "answer: ", "("])
def test_a_flood_chooses_nothing_right(unit):
    assert outcome(MultipleChoiceReward(), unit * 30_000 + "x", "B") != "correct"


def test_regex_finds_a_pattern_or_captures_the_gold():
    episodes = [make_episode("id: 12"), make_episode("id: x")]
    assert RegexReward(pattern=r"id: \d+").score(episodes) == [1, 0]
    reward = RegexReward(pattern=r"id: (\d+)", column="answer")
    texts = ["id: 12.", "id: 13", "id: 13, id: 12", "12"]
    outcomes = [outcome(reward, text, 12) for text in texts]
    assert outcomes == ["correct", "wrong", "wrong", "no_answer"]


@pytest.mark.parametrize("column", [None, "answer"])
def test_a_pattern_that_never_finishes_is_a_failure(column):
    reward = RegexReward(pattern=r"^(a|aa)+\1b$", column=column, timeout=0.05)
    scores = reward.score([make_episode("a" * 200 + "b!", answer="a")])
    assert scores == [Failure("the pattern did not finish in 0.05 s")]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"pattern": "("}, "not valid"), ({"pattern": "a", "column": "answer"}, "needs a .group")],
)
def test_a_faulty_pattern_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        RegexReward(**options)
