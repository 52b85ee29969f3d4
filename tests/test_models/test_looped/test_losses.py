import pytest
import torch

from tests import tiny
from tests.test_models.test_looped import ouro
from thinkrl import InputError
from thinkrl.data import Batch
from thinkrl.models.looped.policy import LoopedPolicy
from thinkrl.registry import ALGORITHM_REGISTRY

RLTT = ALGORITHM_REGISTRY["rltt"]
ROWS = tiny.grouped_rows(num_groups=2, group_size=3)
MASK = ROWS["loss_mask"]


def assert_same_loss(actual, expected, model):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    tiny.assert_same_direction(*(tiny.gradient_of(loss, model) for loss in (actual, expected)))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("fast_path", [True, False])
def test_scores_and_their_gradients_equal_those_of_a_slow_loop(fast_path, checkpointing):
    model = ouro.make_model()
    policy = LoopedPolicy(model, fast_path=fast_path, activation_checkpointing=checkpointing)
    batch = Batch.from_mapping({**ROWS, "temperature": torch.full((6,), 0.7)})

    scores = policy.score(batch, ("logprobs", "loop_logprobs", "exit_probs"))

    assert policy.is_fast_for(100) == fast_path
    logprobs, exits = ouro.slow_scores(model, ROWS, temperature=0.7)
    actual = torch.cat([scores.logprobs[..., None], scores.loop_logprobs, scores.exit_probs], -1)
    expected = torch.cat([logprobs[..., -1:], logprobs, exits], -1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    mix = torch.randn_like(expected)
    assert_same_loss((actual * mix).mean(), (expected * mix).mean(), model)


@pytest.mark.parametrize("aggregation", ["sequence_mean", "token_mean"])
def test_rltt_with_all_weight_on_the_last_loop_is_the_plain_policy_gradient(aggregation):
    model, reference = ouro.make_model(), ouro.make_model(seed=1)
    shared = {"aggregation": aggregation, "kl_coef": 0.1}
    rltt = RLTT(model, reference, loop_weights=[0, 0, 1], **shared)
    plain = ALGORITHM_REGISTRY["grpo"](model, reference, objective="plain", **shared)

    assert_same_loss(rltt.compute_loss(ROWS)["loss"], plain.compute_loss(ROWS)["loss"], model)


@pytest.mark.parametrize(
    ("settings", "weigh"),
    [
        ({}, lambda exits: exits.detach()),
        ({"detach_exit": False}, lambda exits: exits),
        ({"loop_weights": "uniform"}, lambda _: torch.ones(3) / 3),
        ({"loop_weights": "learned"}, lambda _: torch.ones(3) / 3),
        ({"loop_weights": "progressive"}, lambda _: torch.tensor([1, 2, 3]) / 6),
        (
            {"loop_weights": "progressive", "progressive_power": 2},
            lambda _: torch.tensor([1, 4, 9]) / 14,
        ),
        ({"loop_weights": [3, 0, 1]}, lambda _: torch.tensor([0.75, 0, 0.25])),
    ],
)
def test_rltt_follows_its_equation(settings, weigh):
    model, reference = ouro.make_model(), ouro.make_model(seed=1)

    terms = RLTT(model, reference, kl_coef=0.1, **settings).compute_loss(ROWS)

    logprobs, exits = ouro.slow_scores(model, ROWS)
    rewards = ROWS["rewards"].view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    drift = (ouro.slow_scores(reference, ROWS)[0].detach() - logprobs)[..., -1]
    per_token = -advantages.view(6, 1) * (weigh(exits) * logprobs).sum(-1)
    per_token = per_token + 0.1 * (drift.exp() - drift - 1)
    assert_same_loss(terms["loss"], (per_token.sum(1) / MASK.sum(1)).mean(), model)
    first = (weigh(exits)[..., 0] * MASK).sum() / MASK.sum()
    torch.testing.assert_close(terms["loop_1/weight"], first)


def test_learned_weights_move_to_the_loop_that_favours_the_better_answers_and_are_saved():
    model = ouro.make_model()
    settings = {"loop_weights": "learned", "loop_learning_rate": 0.1, "learning_rate": 0}
    rltt, restored = (RLTT(model, kl_coef=0, **settings) for _ in range(2))
    alone = [
        RLTT(model, kl_coef=0, loop_weights=w).compute_loss(ROWS) for w in torch.eye(3).tolist()
    ]
    losses = torch.stack([terms["loss"] for terms in alone])

    rltt.training_step(ROWS)
    restored.load_state_dict(rltt.state_dict())

    terms = restored.compute_loss(ROWS)
    weights = torch.stack([terms[f"loop_{loop}/weight"] for loop in (1, 2, 3)])
    # Adam's first step is the learning rate, against the gradient's sign.
    torch.testing.assert_close(weights, (0.1 * (losses.mean() - losses).sign()).softmax(0))


def test_looped_sft_follows_its_equation():
    model = ouro.make_model()

    terms = ALGORITHM_REGISTRY["looped_sft"](model, exit_entropy_coef=0.3).compute_loss(ROWS)

    logprobs, exits = (scores[MASK.bool()] for scores in ouro.slow_scores(model, ROWS))
    entropy = torch.distributions.Categorical(exits).entropy()
    assert_same_loss(terms["loss"], (-(exits * logprobs).sum(1) - 0.3 * entropy).mean(), model)
    torch.testing.assert_close(terms["loop_2/loss"], -logprobs[:, 1].mean())


def test_a_saturated_gate_leaves_the_gradient_finite():
    model = ouro.make_model()
    torch.nn.init.constant_(model.model.early_exit_gate.bias, 500)
    assert ALGORITHM_REGISTRY["looped_sft"](model).training_step(ROWS)["skipped_updates"] == 0


@pytest.mark.parametrize("name", ["rltt", "looped_sft"])
def test_a_model_without_loops_is_refused(name):
    with pytest.raises(InputError, match="has no loops"):
        ALGORITHM_REGISTRY[name](tiny.make_model())
