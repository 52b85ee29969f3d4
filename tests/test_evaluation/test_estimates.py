from fractions import Fraction
from itertools import combinations

import pytest
from scipy.stats import binom, binomtest

from thinkrl import InputError
from thinkrl.evaluation import bootstrap_interval, majority_vote, pass_at_k
from thinkrl.evaluation.metrics import compare, estimates


@pytest.mark.parametrize(("correct", "k"), [(3, 5), (0, 4), (3, 1), (1, 10), (8, 3)])
def test_pass_at_k_is_the_share_of_subsets_with_a_correct_sample(correct, k):
    subsets = list(combinations([True] * correct + [False] * (10 - correct), k))
    assert pass_at_k(10, correct, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.mark.parametrize(
    ("counts", "fault"),
    [((4, 1, 5), "k is 5"), ((4, 1, 0), "k is 0"), ((4, 5, 1), "is 5"), ((4, -1, 1), "is -1")],
)
def test_pass_at_k_refuses_counts_that_cannot_be(counts, fault):
    with pytest.raises(InputError, match=fault):
        pass_at_k(*counts)


def test_an_interval_needs_values():
    with pytest.raises(InputError, match="no values"):
        bootstrap_interval([])


def test_the_interval_of_a_share_is_the_binomial_one():
    mean, *interval = bootstrap_interval([1] * 60 + [0] * 140)
    assert mean == 0.3
    assert interval == pytest.approx(binom.ppf([0.025, 0.975], 200, 0.3) / 200, abs=0.006)
    assert bootstrap_interval([0.5]) == (0.5, None, None)


def test_pairing_finds_a_small_gain_among_problems_that_differ_widely():
    before = [{"reward": float(n)} for n in range(20)] + [{"reward": None}]
    after = [{"reward": n + 0.5} for n in range(21)]
    assert compare(after, before) == {"reward": {"mean": 0.5, "low": 0.5, "high": 0.5, "rows": 20}}


def test_votes_go_to_equivalent_answers_and_ties_to_the_first():
    def same(first, second):
        return Fraction(first) == Fraction(second)

    answers = [None, None, None, "3", "1/2", "0.5"]
    assert majority_vote(answers, equivalent=same) == 4
    assert majority_vote(answers) == 3
    assert majority_vote(answers, equivalent=same, weights=[9, 9, 9, 1, 0.4, 0.4]) == 3
    assert majority_vote([None]) is None


def test_a_share_that_no_row_has_is_not_certain_to_be_0():
    exact = binomtest(0, 10).proportion_ci(method="exact")
    figure = estimates([{"accuracy": 0.0}] * 10)["accuracy"]
    assert (figure["low"], figure["high"]) == pytest.approx((exact.low, exact.high))


def test_the_intervals_of_few_rows_are_students_within_each_figures_bounds():
    rows = [{"accuracy": v, "reward": v, "tokens": 8 * v} for v in (0.25, 0.5)]
    found, gains = (
        {name: (own["low"], own["high"]) for name, own in estimates(rows, are_gains=gain).items()}
        for gain in (False, True)
    )
    # The tables' t for one degree of freedom, and a standard error of 1/8.
    low, high = 0.375 - 12.706 / 8, 0.375 + 12.706 / 8
    assert found["reward"] == gains["reward"] == pytest.approx((low, high), abs=1e-3)
    assert found["tokens"] == pytest.approx((0, 8 * high), abs=1e-2)
    assert (found["accuracy"], gains["accuracy"]) == ((0, 1), (-1, 1))
