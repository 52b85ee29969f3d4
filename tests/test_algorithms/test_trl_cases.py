"""Losses and gradients that TRL's own trainers gave on the same numbers. See `trl_cases.py`."""

import json
import math
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.test_algorithms.reference import TablePolicy, table_batch, tensors
from thinkrl import InputError
from thinkrl.models import Scores
from thinkrl.models.kernels.divergence import Divergence, TeacherOutput, token_divergences
from thinkrl.models.kernels.head import LinearHead, LogitTransform
from thinkrl.models.kernels.logprobs import OutputHead
from thinkrl.registry import ALGORITHM_REGISTRY

CASES = json.loads(Path(__file__).with_name("trl_cases.json").read_text())
MASK = torch.tensor(CASES["mask"])


def assert_matches(actual, expected, tolerance=1e-6):
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.detach().double(), expected, rtol=0, atol=tolerance)


def assert_as_in_trl(name, policy, batch, case, **settings):
    """The gradient is accumulated a row, or a pair, at a time."""
    algorithm = ALGORITHM_REGISTRY[name](policy, max_grad_norm=None, **settings)
    assert_matches(algorithm.compute_loss(batch)["loss"], case["loss"])
    assert_matches(tiny.applied_gradient(algorithm, batch).view(MASK.shape), case["grad_logprobs"])


@pytest.mark.parametrize(
    ("case", "name", "settings"),
    [
        ("sapo", "sapo", {}),
        ("top_entropy", "grpo", {"aggregation": "token_mean", "top_entropy_quantile": 0.4}),
    ],
)
def test_a_policy_gradient(case, name, settings):
    class WithEntropy(TablePolicy):
        def score(self, batch, want=("logprobs",)):
            own = super().score(batch).quantities | {"entropy": batch["entropy"]}
            return Scores({quantity: own[quantity] for quantity in want})

    inputs = tensors(CASES[case]["inputs"])
    columns = {"old_logprobs": inputs["old"], "entropy": inputs["entropy"]}
    batch = table_batch(
        MASK, prepared=True, advantages=inputs["advantages"][:, None] * MASK, **columns
    )
    policy = WithEntropy(inputs["logprobs"])
    assert_as_in_trl(name, policy, batch, CASES[case], kl_coef=0, **settings)


@pytest.mark.parametrize(
    ("case", "loss"),
    [
        *((name, name) for name in ("hinge", "apo_zero", "apo_down")),
        ("sft", ["sft"]),
        ("weighted", {"sigmoid": 0.8, "apo_zero": 0.2, "sft": 1}),
    ],
)
def test_the_terms_of_dpo(case, loss):
    inputs = tensors(CASES[case]["inputs"])
    batch = table_batch(MASK, ref_logprobs=inputs["reference"])
    assert_as_in_trl(
        "dpo", TablePolicy(inputs["logprobs"]), batch, CASES[case], beta=0.7, loss=loss
    )


def test_online_dpo():
    inputs = tensors((case := CASES["online_dpo"])["inputs"])
    columns = {"rewards": inputs["rewards"], "group_ids": torch.tensor([0, 1, 0, 1])}
    batch = table_batch(MASK, ref_logprobs=inputs["reference"], **columns)
    assert_as_in_trl("online_dpo", TablePolicy(inputs["logprobs"]), batch, case, beta=0.7)


def advantages_of(columns, group_size, **settings):
    size = len(columns["rewards"])
    algorithm = ALGORITHM_REGISTRY["grpo"](TablePolicy(torch.zeros(size, 1)), kl_coef=0, **settings)
    batch = table_batch(torch.ones(size, 1), group_ids=torch.arange(size) // group_size, **columns)
    return algorithm.prepare(batch)["advantages"][:, 0]


def test_each_reward_is_normalised_before_the_sum():
    case, columns = CASES["normalize_then_sum"], {"rewards": torch.zeros(8)}
    for label, (scores, weight) in enumerate(zip(case["scores"], case["weights"], strict=True)):
        columns[f"rewards/{label}"] = torch.tensor([math.nan if s is None else s for s in scores])
        columns[f"weights/{label}"] = torch.full((8,), weight)
    actual = advantages_of(columns, 4, normalize_each_reward=True, advantage_eps=1e-4)
    assert_matches(actual, case["advantages"], 1e-5)


def test_maxrl_divides_by_the_mean_reward():
    """TRL lacks it. The groups' means are 1/4, 0, 1 and, without the unscored row, 2/3."""
    rewards = torch.tensor([1.0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 0, math.nan])
    expected = [3, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0, 0.5, 0.5, -1, 0]
    assert_matches(advantages_of({"rewards": rewards}, 4, advantage="maxrl"), expected)
    with pytest.raises(InputError, match="rewards of 0 or more"):
        advantages_of({"rewards": rewards - 0.5}, 4, advantage="maxrl")


@pytest.mark.parametrize("name", ["forward_kl", "jsd", "reverse_kl"])
@pytest.mark.parametrize("chunk_size", [6, None])
def test_a_divergence(name, chunk_size):
    inputs = {key: value.requires_grad_() for key, value in tensors(CASES[name]["inputs"]).items()}

    def head(weight, bias, **transform):
        transform = LogitTransform(vocab_size=5, **transform)
        return OutputHead(tiny.make_model(), transform, LinearHead(weight, bias, transform))

    theirs = head(inputs["teacher_weight"], None, scale=0.5)
    teacher = TeacherOutput(inputs["teacher_hidden"], theirs, Divergence(name, 0.3))
    own = head(inputs["weight"], inputs["bias"], softcap=3.0)
    (
        loss := token_divergences(inputs["hidden"], own, teacher, 0.8, chunk_size)[0].mean()
    ).backward()

    assert_matches(loss, CASES[name]["loss"])
    for key in ("hidden", "weight", "bias"):
        assert_matches(inputs[key].grad, CASES[name][f"grad_{key}"])
    assert inputs["teacher_weight"].grad is None


def test_the_reference_follows_the_policy_when_it_is_due():
    case = tensors(CASES["reference_sync"])
    policy, reference = (TablePolicy(case[name].view(4, 1)) for name in ("policy", "reference"))
    algorithm = ALGORITHM_REGISTRY["dpo"](
        policy, reference, learning_rate=0, reference_sync_every=2
    )
    batch = table_batch(torch.ones(4, 1)).with_columns(input_ids=torch.arange(4)[:, None])
    for expected in ("reference", "synced"):
        algorithm.training_step(batch)
        in_pairs = case[expected][[0, 2, 1, 3]].tolist()
        assert_matches(algorithm.prepare(batch)["ref_sums"], in_pairs)
