"""Whole runs end at the optimum that theory gives. It is a short form of the script's runs."""

import pytest

from benchmarks.results import theory
from tests.test_models.cases import few

pytestmark = pytest.mark.slow
METHODS = ["PPO", "RLOO", "REINFORCE", "GRPO", "DPO"]


def test_the_closed_form():
    assert theory.optimum(0.5, 1) == pytest.approx(0.7310586)


@pytest.mark.parametrize("method", few(METHODS, "GRPO", "DPO"))
def test_a_run_converges_to_it(method, tmp_path):
    steps = 80 if method == "DPO" else 200
    start, end, expected = theory.converge(method, 0.5, 0, tmp_path, steps)
    assert expected - start > 0.3
    assert end == pytest.approx(expected, abs=0.02)
