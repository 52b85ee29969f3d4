"""Searches of a tree of 27 paths, whose best the scorer's first impression points away from."""

import itertools
import math
import re
from fractions import Fraction

import pytest

from tests.test_reasoning.scripted import END, ScriptedSampler, explorer_of, scorer_of
from thinkrl import InputError
from thinkrl.data.tasks.game24 import can_reach_target, game24
from thinkrl.reasoning import Node
from thinkrl.reasoning.batching import run_together
from thinkrl.reasoning.equations import equations
from thinkrl.reasoning.game24 import Game24
from thinkrl.reasoning.problem import MathSteps
from thinkrl.reasoning.search import choose_solution
from thinkrl.registry import SEARCH_REGISTRY
from thinkrl.utils.imports import construct

WORTH = {"a": 0.6, "b": 0.5, "ba": 0.7, "bac": 1.0, "aa": 0.3, "aaa": 0.4}
BEST = "213"


def name_of(steps):
    return "".join(step[0] for step in steps)


def letters(question, steps):
    if len(steps) < 2:
        return [f"{letter}\n" for letter in "abc"]
    code = "".join(str(" abc".index(letter)) for letter in name_of(steps))
    return [f"{letter} {code}{number}{END}" for number, letter in enumerate("abc", start=1)]


def worth(steps):
    return WORTH.get(name_of(steps), 0.1)


def search_with(name, explorers, sampler=None, scorer=worth, **settings):
    search = SEARCH_REGISTRY[name].parse(settings)
    sampler = sampler or ScriptedSampler(letters)
    found = run_together([search.run(e) for e in explorers], sampler, scorer_of(scorer))
    winners = [
        choose_solution(e, own, search.vote) for e, own in zip(explorers, found, strict=True)
    ]
    return [node and e.answer(node) for e, node in zip(explorers, winners, strict=True)]


STEPWISE = {"width": 3, "max_step_tokens": 8}
TOT = {**STEPWISE, "thoughts": "sample", "judge": "scorer"}
SEARCHES = [
    ("best_of_n", {"samples": 27, "vote": "prm_last_max"}),
    ("best_of_n", {"samples": 27, "vote": "prm_min_max"}),
    ("beam", {**STEPWISE, "beams": 2}),
    ("mcts", {**STEPWISE, "paths": 6}),
    ("tot", {**TOT, "beams": 2}),
    ("tot", {**TOT, "order": "depth"}),
]


@pytest.mark.parametrize(("name", "settings"), SEARCHES)
def test_each_search_finds_the_optimum(name, settings):
    assert search_with(name, [explorer_of()], **settings) == [BEST]


@pytest.mark.parametrize(("name", "settings"), [("beam", {"beams": 1}), ("mcts", {"paths": 1})])
def test_a_greedy_search_does_not(name, settings):
    assert search_with(name, [explorer_of()], **STEPWISE, **settings) == ["111"]


@pytest.mark.parametrize(("name", "settings"), [*SEARCHES, ("cot", {"samples": 9})])
def test_each_search_keeps_its_budget_and_counts_its_tokens(name, settings):
    unlimited = explorer_of()
    search_with(name, [unlimited], **settings)
    for budget in (1, 7, 20, unlimited.num_tokens - 1):
        explorer, sampler = explorer_of(budget=budget), ScriptedSampler(letters)
        search_with(name, [explorer], sampler, **settings)
        assert explorer.num_tokens == sampler.num_tokens == budget


@pytest.mark.parametrize(("name", "settings"), SEARCHES[2:])
def test_problems_share_their_calls_and_do_not_affect_each_other(name, settings):
    def trees(seeds):
        explorers = [explorer_of(seed=seed) for seed in seeds]
        sampler = ScriptedSampler(letters, in_turn=False)
        search_with(name, explorers, sampler, **settings)
        return [[node.solution for node in e.root.walk()] for e in explorers], len(sampler.calls)

    alone = [trees([seed]) for seed in range(6)]
    together, num_calls = trees(range(6))
    assert together == [tree for (tree,), _ in alone]
    assert num_calls == max(count for _, count in alone)


def test_empty_repeated_and_cut_off_steps_are_dropped():
    explorer = explorer_of()
    sampler = ScriptedSampler(lambda *_: ["\n", "a\n", "a \n", "much too long\n", END, f"5{END}"])
    (children,) = run_together([explorer.expand([explorer.root], 6, 4)], sampler)
    assert [(child.text, child.status) for child in children] == [
        ("a\n", "open"),
        ("5", "finished"),
    ]


def test_a_step_that_cannot_be_scored_is_not_followed():
    explorer = explorer_of()
    answers = search_with(
        "beam", [explorer], scorer=lambda steps: worth(steps) / (steps[0] != "b"), **STEPWISE
    )
    assert answers == ["111"]
    assert "ZeroDivisionError" in explorer.failures[0]


def test_the_five_votes():
    explorer, leaves = explorer_of(), []
    solutions = [
        ("1", 0.1, 0.1), ("2", 0.9, 0.6), ("1.0", 0.1, 0.1), ("3", 0.1, 0.9), ("1", 0.1, 0.1),
        ("4", 0.4, 0.4), ("4", 0.4, 0.4), ("5", 0.1, 0.7), ("5", 0.1, 0.7), ("no answer", 1, 1),
    ]  # fmt: skip
    for answer, first, last in solutions:
        step = Node((), "so\n", parent=explorer.root, score=first)
        leaves.append(Node((), answer, parent=step, status="finished", score=last))
    votes = ("majority_vote", "prm_min_max", "prm_last_max", "prm_min_vote", "prm_last_vote")
    assert [choose_solution(explorer, leaves, vote).text for vote in votes] == list("12345")


def test_puct_follows_the_formula():
    root = Node(())
    child, _ = (
        Node((1,), "a", parent=root, logprobs=(math.log(p),) * 2, score=0.3) for p in (0.6, 0.2)
    )
    mcts, weight = SEARCH_REGISTRY["mcts"](), 1.25 + math.log((9 + 19653) / 19652)
    assert mcts.priority(child, 9) == pytest.approx(0.3 + weight * 0.75 * 3)
    child.visits, child.total_value = 2, 1.6
    assert mcts.priority(child, 9) == pytest.approx(0.8 + weight * 0.75 * 3 / 3)


def test_the_gold_of_a_merged_table_is_the_column_that_is_filled():
    task, rules = explorer_of(answer=None, solution="7").task, MathSteps()
    assert rules.gold(task) == "7"
    assert [rules.is_correct(task, [f"So it is {n}."]) for n in (7, 8)] == [True, False]


def test_a_key_of_the_math_reward_that_a_search_would_ignore_is_refused():
    with pytest.raises(InputError, match="no option 'require_finished'"):
        construct(MathSteps, {"require_finished": True})


def moves(numbers):
    for (a, b), sign in itertools.product(itertools.permutations(numbers, 2), "+-*/"):
        if b or sign != "/":
            yield f"{a} {sign} {b} = {eval(f'a {sign} b')}"


def solvable(numbers):
    if len(numbers) == 1:
        return numbers[0] == 24
    for i, j in itertools.permutations(range(len(numbers)), 2):
        a, b, rest = numbers[i], numbers[j], [n for k, n in enumerate(numbers) if k not in (i, j)]
        if any(solvable([*rest, c]) for c in (a + b, a - b, a * b, *([a / b] if b else []))):
            return True
    return False


def expert(question, steps):
    """Answers the three questions of Tree of Thoughts, and starts each list with a false move."""
    hands = [list(map(Fraction, line.split())) for line in re.findall(r"Numbers: (.*)", question)]
    if question.startswith("Combine"):
        return ["\n".join(["1. 6 * 4 = 25", *moves(hands[-1])]) + END]
    if question.startswith("Can"):
        return [f"Not sure at first, but {'sure' if solvable(hands[-1]) else 'impossible'}{END}"]
    return [f"Choice {1 + list(map(solvable, hands)).index(True)}{END}"]


@pytest.mark.parametrize(
    ("judge", "order"), list(itertools.product(["value", "vote"], ["breadth", "depth"]))
)
def test_tree_of_thoughts_solves_the_game_of_24(judge, order):
    hands = ["4 9 10 13", "3 3 8 8", "1 5 5 5"]
    explorers = [explorer_of(Game24(), prompt=hand) for hand in hands]
    settings = {"width": 60, "beams": 1, "judgements": 1, "max_reply_tokens": 999}

    answers = search_with(
        "tot", explorers, ScriptedSampler(expert), judge=judge, order=order, **settings
    )

    for hand, answer in zip(hands, answers, strict=True):
        assert sorted(re.findall(r"\d+", answer)) == sorted(hand.split())
        assert eval(answer) == pytest.approx(24)
    assert explorers[0].root.children[0].status == "invalid"


@pytest.mark.parametrize(("judgement", "answer"), [("sure", "2"), ("Hm.", None)])
def test_a_proposed_answer_ends_a_maths_problem_if_it_can_be_judged(judgement, answer):
    def model(question, steps):
        return [f"\\boxed{{2}}{END}" if "List" in question else f"{judgement}{END}"]

    explorer = explorer_of()
    assert search_with("tot", [explorer], ScriptedSampler(model)) == [answer]
    assert bool(explorer.failures) == (explorer.root.children[0].score is None) == (not answer)


def test_ratings_add_up_and_a_state_that_is_reached_twice_scores_nothing():
    def model(question, steps):
        if question.startswith("Combine"):
            return [f"1 + 2 = 3\n2 + 1 = 3{END}"]
        return [f"{word}{END}" for word in ("sure", "Likely.", "impossible", "not sure")]

    explorer = explorer_of(Game24(), prompt="1 2 8")
    search_with("tot", [explorer], ScriptedSampler(model), judgements=4, max_steps=1)
    assert [child.score for child in explorer.root.children] == [21.001, 0]


@pytest.mark.parametrize(
    ("steps", "is_legal"),
    [
        (["13 - 9 = 4 (left: 4 4 10)", "10 - 4 = 6", "6 x 4 = 24"], True),
        (["13 - 9 = 4", "10 - 4 = 6", "6 + 4 = 10"], False),
        (["13 - 9 = 5"], False),
        (["9 + 9 = 18"], False),
        (["I give up."], False),
    ],
)
def test_the_rules_of_the_game(steps, is_legal):
    assert Game24().is_legal(explorer_of(prompt="4 9 10 13").task, steps) == is_legal


@pytest.mark.slow
def test_the_built_in_hands_can_be_solved():
    for row in game24("eval")[:5]:
        assert solvable(list(map(Fraction, row["numbers"].split())))
    assert not can_reach_target((Fraction(1),) * 4)


@pytest.mark.parametrize(
    ("step", "score"),
    [
        ("So 12 + 7 = 19.", 1),
        ("2 * (3 + 4) = 2 * 7 = 15", 0),
        ("$1,200 / 7 = 171.43", 1),
        ("1000 + 1 = 1002", 0),
        ("1000.5 + 1 = 1008.5", 0),
        ("- 5 + 12 = 17", 1),
        ("5 x 3 = 15, and $5 \\times 4 = 20$", 1),
        ("We get x = 2 + 2 = 5", 0),
        ("Let x = 3.", 0.5),
        ("2x + 3 = 7", 0.5),
        ("x - 3 = 7", 0.5),
        ("3 + 4 = 2y", 0.5),
        ("20% of 50 = 10", 0.5),
    ],
)
def test_the_equation_checker(step, score):
    assert equations(["1 = 2", step]) == score
