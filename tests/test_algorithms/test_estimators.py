"""An advantage estimator of one's own."""

import pytest
import torch

from tests import tiny
from thinkrl import InputError
from thinkrl.algorithms import AdvantageEstimator
from thinkrl.registry import ALGORITHM_REGISTRY

ROWS = {
    "input_ids": [[4, 5, 6]] * 4,
    "loss_mask": [[0, 1, 1]] * 4,
    "rewards": [1, 3, None, 5],
    "group_ids": [0] * 4,
}


class OverTheWorst(AdvantageEstimator):
    compares_groups = True

    def estimate(self, batch, rewards, penalties):
        return rewards - rewards[rewards.isfinite()].min()


class OverTheLast(AdvantageEstimator):
    def estimate(self, batch, rewards, penalties):
        return rewards - sum(self.state)

    def after_update(self, rewards):
        self.state = [float(rewards.nanmean())]


class Misshapen(AdvantageEstimator):
    compares_groups = True

    def estimate(self, batch, rewards, penalties):
        return rewards.nanmean()


def grpo(estimator, **settings):
    name = f"{__name__}:{estimator}"
    return ALGORITHM_REGISTRY["grpo"](tiny.make_model(), advantage=name, kl_coef=0, **settings)


@pytest.mark.parametrize(("scale", "std"), [("none", 1), ("group_std", 2)])
def test_its_estimates_are_masked_and_scaled(scale, std):
    advantages = grpo("OverTheWorst", advantage_scale=scale).prepare(ROWS)["advantages"]
    expected = torch.tensor([[0, 0, 0], [0, 2, 2], [0, 0, 0], [0, 4, 4]]) / std
    torch.testing.assert_close(advantages, expected)


def test_its_state_is_saved():
    first, second = (grpo("OverTheLast", advantage_scale="none") for _ in range(2))
    first.learn(ROWS)
    second.load_state_dict(first.state_dict())
    assert second.prepare(ROWS)["advantages"][:, 1].tolist() == [-2, 0, 0, 2]


@pytest.mark.parametrize(
    ("estimator", "settings", "message"),
    [
        ("ROWS", {}, "not a subclass of thinkrl.algorithms.AdvantageEstimator"),
        ("OverTheLast", {}, "set advantage_scale to whiten or none"),
        ("OverTheWorst", {"gamma": 0.5}, "'gamma' has no effect"),
        ("Misshapen", {}, r"the shape \[4\] or \[4, 3\]"),
    ],
)
def test_a_fault_is_named(estimator, settings, message):
    with pytest.raises(InputError, match=message):
        grpo(estimator, **settings).prepare(ROWS)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r"advantage: .*group_mean"):
        ALGORITHM_REGISTRY["grpo"](tiny.make_model(), advantage="group_maen")


def test_a_subclass_of_ppo_chooses_the_lambdas():
    class MonteCarlo(ALGORITHM_REGISTRY["ppo"]):
        def lambdas(self, lengths):
            return 1.0, 1.0

    algorithm = MonteCarlo(tiny.make_model(), kl_coef=0, gae_lambda=0.1, advantage_scale="none")
    batch = algorithm.prepare({**ROWS, "rewards": [1, 3, 4, 5]})
    returns = torch.tensor([[1.0], [3], [4], [5]]).expand(4, 2)
    torch.testing.assert_close(batch["returns"][:, 1:], returns)
    torch.testing.assert_close(batch["advantages"][:, 1:], returns - batch["old_values"][:, 1:])
