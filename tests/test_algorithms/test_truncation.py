"""Under min_p, top_k and top_p, the policy that is trained is the one that was sampled."""

import pytest
import torch
import transformers

import thinkrl
from tests import tiny
from tests.test_integration.stand_in import StandIn
from thinkrl.algorithms.reinforce import Reinforce
from thinkrl.models.kernels.truncation import Truncation

SETTINGS = [
    {"top_p": 0.7},
    {"top_k": 5},
    {"min_p": 0.2},
    {"min_p": 0.05, "top_k": 20, "top_p": 0.8},
]


def warped(logits, min_p=0, top_k=0, top_p=1):
    """transformers' own filters, in vLLM's order."""
    warpers = [
        min_p and transformers.MinPLogitsWarper(min_p),
        top_k and transformers.TopKLogitsWarper(top_k),
        top_p < 1 and transformers.TopPLogitsWarper(top_p),
    ]
    for warper in filter(None, warpers):
        logits = warper(None, logits)
    return logits


@pytest.mark.parametrize("settings", [*SETTINGS, {"top_p": 1e-9}, {"top_k": 900}, {"min_p": 1.0}])
@pytest.mark.parametrize("spread", [0.01, 3])
def test_the_same_tokens_are_kept_as_in_transformers(settings, spread):
    logits = torch.randn(20, 500, generator=torch.Generator().manual_seed(0)).double() * spread
    assert torch.equal(Truncation(**settings)(logits), warped(logits, **settings))


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_expected_gradient_is_that_of_the_truncated_policys_reward(settings):
    model = tiny.make_model().eval()
    logits = model(input_ids=torch.tensor([[3, 4]])).logits[:, -1]
    chances = warped(logits / 0.8, **settings)[0].softmax(0)
    rewards = torch.linspace(0, 1, len(chances))
    expected = -tiny.gradient_of(chances @ rewards, model)

    algorithm = Reinforce(model, advantage="reward_to_go", advantage_scale="none", kl_coef=0)
    constants = {name: [value] for name, value in {**settings, "temperature": 0.8}.items()}
    actual = torch.zeros_like(expected)
    for token in chances.nonzero()[:, 0].tolist():
        row = {"input_ids": [[3, 4, token]], "loss_mask": [[0, 0, 1]], "rewards": rewards[[token]]}
        loss = algorithm.compute_loss(row | constants)["loss"]
        actual += chances[token].item() * tiny.gradient_of(loss, model)
    tiny.assert_same_direction(actual, expected)


def test_a_token_that_has_left_the_set_keeps_a_finite_logprob_on_both_paths():
    rows, gradients = tiny.grouped_rows() | {"top_k": torch.full((12,), 3)}, []
    for obstacle in (None, "the oracle"):
        algorithm = Reinforce(tiny.make_model(), entropy_coef=0.1)
        algorithm.policy.obstacle = obstacle
        gradients.append(tiny.applied_gradient(algorithm, rows))
    tiny.assert_same_direction(*gradients)


@pytest.mark.parametrize("sampler", ["local", "vllm"])
def test_a_runs_trainer_and_sampler_agree(sampler, config, model_dir, caplog):
    config["rollout"] |= {**SETTINGS[-1], "temperature": 0.3}
    with StandIn(model_dir) as server:
        if sampler == "vllm":
            config["rollout"] |= {"sampler": "vllm", "vllm": {"url": server.url, "bridge_port": 0}}
        steps = thinkrl.train(config, {"train.steps": 2, "data.eval": None}).metrics
    assert [line["mismatch_gap"] for line in steps] == pytest.approx([0, 0], abs=1e-4)
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert "biases" not in caplog.text
