import math

import pytest
import torch

from tests import tiny
from thinkrl import InputError
from thinkrl.algorithms.advantages import group_advantages
from thinkrl.models import CausalPolicy
from thinkrl.registry.algorithms import ALGORITHM_REGISTRY

GRPO = ALGORITHM_REGISTRY["grpo"]


def paper_loss(model, reference, rows, beta):
    """The paper's on-policy objective as a loop over rows."""
    logprobs = tiny.score_one_by_one(model, rows)[0]
    ref_logprobs = tiny.score_one_by_one(reference, rows)[0].detach()
    losses = []
    for row, trained in enumerate(rows["loss_mask"].bool()):
        group = rows["rewards"][rows["group_ids"] == rows["group_ids"][row]]
        advantage = (rows["rewards"][row] - group.mean()) / (group.std() + 1e-6)
        own, ratio = logprobs[row, trained], (ref_logprobs - logprobs)[row, trained].exp()
        per_token = (own - own.detach()).exp() * advantage - beta * (ratio - ratio.log() - 1)
        losses.append(-per_token.mean())
    return torch.stack(losses).mean()


@pytest.mark.parametrize("budget", [1, 25, 60, 10_000])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "mixtral", "bloom", "mistral"])
def test_any_budget_gives_the_papers_gradient(architecture, budget):
    model, reference = tiny.make_model(architecture), tiny.make_model(architecture, seed=1)
    rows = tiny.grouped_rows()
    expected = tiny.gradient_of(paper_loss(model, reference, rows, beta=0.1), model)

    algorithm = GRPO(
        model, reference, kl_coef=0.1, max_grad_norm=None, max_tokens_per_microbatch=budget
    )

    tiny.assert_same_direction(tiny.applied_gradient(algorithm, rows), expected)


def test_flat_groups_are_skipped_and_still_count_in_the_average():
    model, rows, embedded = tiny.make_model(), tiny.grouped_rows(), []
    rows["rewards"][4:] = 1.0
    expected = tiny.gradient_of(paper_loss(model, model, rows, beta=0), model)
    algorithm = GRPO(CausalPolicy(model, fast_path=False), kl_coef=0, max_grad_norm=None)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: embedded.append(ids[0]))

    tiny.assert_same_direction(tiny.applied_gradient(algorithm, rows), expected)

    # One pass, so there was none for the old log-probs, and only over the group that varies.
    assert [len(ids) for ids in embedded] == [4]


def test_the_kl_starts_at_zero_despite_dropout_and_the_reference_stays_put():
    algorithm, rows = GRPO(tiny.make_model("gpt2").train(), learning_rate=1e-2), tiny.grouped_rows()
    assert algorithm.compute_loss(rows)["kl"] == 0
    metrics = algorithm.training_step(rows)
    assert all(type(value) is float for value in metrics.values())
    assert algorithm.compute_loss(rows)["kl"] > 1e-3


def test_old_logprobs_stay_fixed_over_several_updates():
    algorithm = GRPO(tiny.make_model(), learning_rate=1e-2, kl_coef=0, epochs=2, minibatches=5)
    minibatches = list(algorithm.minibatches(algorithm.prepare(tiny.grouped_rows())))

    clipped = [algorithm.training_step(batch)["clip_fraction"] for batch in minibatches]

    assert [batch.num_rows for batch in minibatches] == [3, 3, 2, 2, 2] * 2
    first_epoch = torch.cat([batch["rewards"] for batch in minibatches[:5]])
    assert sorted(first_epoch.tolist()) == sorted(tiny.grouped_rows()["rewards"].tolist())
    assert clipped[0] == 0
    assert max(clipped) > 0.1
    assert algorithm.num_updates == 10


def test_the_gradient_is_clipped_once_after_accumulation():
    rows = tiny.grouped_rows()
    free = tiny.applied_gradient(GRPO(tiny.make_model(), max_grad_norm=None), rows)
    algorithm = GRPO(tiny.make_model(), max_grad_norm=0.01, max_tokens_per_microbatch=20)
    tiny.assert_same_direction(tiny.applied_gradient(algorithm, rows), free * 0.01 / free.norm())


def test_a_callers_own_backward_pass_does_not_leak_into_the_update():
    algorithm, rows = GRPO(tiny.make_model(), max_grad_norm=None), tiny.grouped_rows()
    algorithm.compute_loss(rows)["loss"].backward()
    expected = torch.cat([weight.grad.flatten() for weight in algorithm.policy.parameters()])
    tiny.assert_same_direction(tiny.applied_gradient(algorithm, rows), expected)


def test_masked_cut_off_rows_leave_the_denominator_too():
    rows = {**tiny.grouped_rows(), "truncated": torch.arange(12) >= 8}
    options = {"aggregation": "token_mean", "max_grad_norm": None}
    masked = tiny.applied_gradient(GRPO(tiny.make_model(), mask_truncated=True, **options), rows)
    finished = {name: column[:8] for name, column in rows.items()}
    expected = tiny.applied_gradient(GRPO(tiny.make_model(), **options), finished)
    tiny.assert_same_direction(masked, expected)


@pytest.mark.parametrize(
    "rewards", [[1, 1, math.nan, 1], [-1, math.nan, -1, -1], [math.nan] * 4, [0.35] * 8, [3.0]]
)
def test_flat_or_unscored_groups_have_no_advantage(rewards):
    advantages = group_advantages(torch.tensor(rewards), torch.zeros(len(rewards)), eps=1e-9)
    assert advantages.tolist() == [0] * len(rewards)


def test_an_unscored_row_stays_out_of_the_baseline():
    advantages = group_advantages(torch.tensor([1, math.nan, 0]), torch.zeros(3), scale="none")
    assert advantages.tolist() == [0.5, 0, -0.5]


def test_junk_at_padding_changes_nothing():
    model, rows = tiny.make_model(), tiny.grouped_rows()
    old = tiny.score_one_by_one(model, rows)[0].detach() + 0.1
    algorithm = GRPO(model)
    expected = algorithm.compute_loss({**rows, "old_logprobs": old})["loss"]

    junk = old.masked_fill(rows["loss_mask"] == 0, -1e10)
    loss = algorithm.compute_loss({**rows, "old_logprobs": junk})["loss"]

    assert torch.equal(tiny.gradient_of(loss, model), tiny.gradient_of(expected, model))


def test_a_gradient_that_is_not_finite_is_skipped_and_counted():
    model, rows = tiny.make_model(), tiny.grouped_rows()
    algorithm, before = GRPO(model, learning_rate=1e-2), tiny.flat_weights(model)
    broken = {**rows, "old_logprobs": torch.full(rows["input_ids"].shape, torch.nan)}

    assert algorithm.training_step(broken)["skipped_updates"] == 1

    assert torch.equal(tiny.flat_weights(model), before)
    assert algorithm.training_step(rows)["skipped_updates"] == 0


def test_half_precision_weights_are_warned_about(caplog):
    GRPO(tiny.make_model().bfloat16())
    assert "small updates round away" in caplog.text


def test_settings_are_checked():
    model = tiny.make_model()
    with pytest.raises(InputError, match="Did you mean 'learning_rate'"):
        GRPO(model, learning_rte=1e-5)
    with pytest.raises(InputError, match="'advantage_eps' has no effect"):
        GRPO(model, advantage_scale="none", advantage_eps=1e-4)
    with pytest.raises(InputError, match="ref_model is the model"):
        GRPO(model, model)
    with pytest.raises(InputError, match="lacks rewards"):
        GRPO(model).training_step({"input_ids": [[1, 2]], "labels": [[-100, 2]]})
    with pytest.raises(InputError, match="no weights that require a gradient"):
        GRPO(model.requires_grad_(False))
