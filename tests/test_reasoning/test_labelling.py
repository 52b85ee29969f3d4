import math

import pytest

from tests.test_reasoning.scripted import END, ScriptedSampler, explorer_of
from thinkrl.reasoning.batching import run_together
from thinkrl.reasoning.labelling import MonteCarloLabeller, OmegaPRMLabeller, omega_priority


def with_planted_error(length, position):
    """Its first solution slips at `position`, after which nothing helps. All others are right."""
    slips = iter([True])

    def options(question, steps):
        if len(steps) == length - 1:
            return [f"{0 if 'slip' in steps else 1}{END}"]
        return ["slip\n" if len(steps) == position and next(slips, False) else "ok\n"]

    return ScriptedSampler(options)


@pytest.mark.parametrize("position", [0, 1, 17, 31, 32, 62])
def test_omega_prm_finds_a_planted_error_in_logarithmically_many_probes(position):
    explorer, sampler = explorer_of(answer="1"), with_planted_error(64, position)
    labeller = OmegaPRMLabeller(solutions=2, rollouts=2)

    ((wrong, right),) = run_together([labeller.run(explorer)], sampler)

    assert wrong["steps"] == ["ok"] * position + ["slip"]
    assert (wrong["first_error"], wrong["labels"][-1]) == (position, 0)
    assert set(wrong["labels"][:-1]) <= {1, None}
    assert (right["first_error"], len(right["steps"])) == (None, 64)
    assert len(sampler.calls) - 1 == math.log2(64)
    assert explorer.num_samples == 2 + 6 * 2


def test_the_plain_method_probes_every_step():
    explorer = explorer_of(answer="1")
    labeller = MonteCarloLabeller(solutions=1, rollouts=2)
    ((row,),) = run_together([labeller.run(explorer)], with_planted_error(8, 3))
    assert row["labels"] == [1] * 3 + [0] * 5
    assert explorer.num_samples == 1 + 7 * 2


def test_a_soft_label_is_the_share_of_right_completions():
    def options(question, steps):
        return [f"{answer}{END}" for answer in "10000000"] if steps else ["hm\n"]

    labeller = MonteCarloLabeller(solutions=2, rollouts=8)
    explorer = explorer_of(answer="1")
    (rows,) = run_together([labeller.run(explorer)], ScriptedSampler(options))
    assert rows == [
        {"steps": ["hm", "1"], "labels": [1 / 8, 1]},
        {"steps": ["hm", "0"], "labels": [1 / 8, 0]},
    ]
    assert explorer.num_samples == 2 + 8


@pytest.mark.parametrize("answer", ["1", "2"])
def test_omega_prm_passes_over_a_problem_that_is_always_or_never_solved(answer):
    sampler = ScriptedSampler(lambda *_: [f"1{END}"])
    assert run_together([OmegaPRMLabeller().run(explorer_of(answer=answer))], sampler) == [[]]


def test_omega_prms_priority():
    assert omega_priority(0.5, 250, 0, 0) == pytest.approx(0.6708, abs=5e-5)
    assert omega_priority(0.5, 250, 1, 4) == pytest.approx(0.6708 + 0.125, abs=5e-5)


@pytest.mark.parametrize("labeller", [MonteCarloLabeller, OmegaPRMLabeller])
def test_a_step_of_a_right_solution_is_never_labelled_wrong(labeller):
    def options(question, steps):
        return [f"{answer}{END}" for answer in "10000000"] if steps else ["hm\n"]

    work = labeller(solutions=2, rollouts=3).run(explorer_of(answer="1"))
    (rows,) = run_together([work], ScriptedSampler(options))
    assert [row["labels"][0] for row in rows] == [1 / 4] * 2
    assert {row.get("first_error") for row in rows} <= {None, 1}
