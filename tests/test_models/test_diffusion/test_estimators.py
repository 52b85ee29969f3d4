import itertools
import math

import pytest
import torch

from tests import tiny
from tests.test_models.cases import few
from tests.test_models.test_diffusion.helpers import (
    ESTIMATORS,
    KINDS,
    MASK,
    logits_of,
    logprobs_under,
    make_model,
    make_policy,
    sampled,
    written,
)
from thinkrl import InputError
from thinkrl.registry import ALGORITHM_REGISTRY


def slow_estimate(model, estimator, row):
    """The papers' formulas. Only the random choices are taken from the batch."""
    tokens, steps, masks = row["input_ids"][0], row["commit_steps"][0], row["masks"][0].T
    canvas = steps > 0

    def under(masked):
        return logprobs_under(model, tokens, masked, temperature=0.7)

    if estimator == "one_step":
        return under(canvas | masks[0])
    if estimator == "elbo":
        return under(masks[0]) * masks[0] * canvas.sum() / masks[0].sum()
    if estimator == "trajectory":
        return sum(under(steps >= step) * (steps == step) for step in range(1, steps.max() + 1))
    part, weights = masks[1], row["mask_weights"][0].amax(0)
    time = 0.5 / weights[1] if part.any() else 1 - 0.5 / weights[2]
    assert 0.2 <= time <= 0.8
    rest = torch.where(part, under(part) / time, under(canvas & ~part) / (1 - time))
    return (under(canvas) + rest) / 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_padded_batch_has_the_logprobs_and_gradient_of_single_rows(kind, estimator):
    policy = make_policy(make_model(kind), estimator=estimator)
    batch = policy.prepare(sampled(policy), 0).with_columns(temperature=torch.full((6,), 0.7))
    rows = [batch.select([row]) for row in range(6)]
    expected = torch.cat(
        [slow_estimate(policy.model, estimator, r)[r["loss_mask"][0]] for r in rows]
    )
    factors = torch.linspace(-1, 2, len(expected))
    gradient = tiny.gradient_of(expected @ factors, policy)
    for policy.fast_path in (True, False):
        actual = policy.score(batch).logprobs[batch["loss_mask"]]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        tiny.assert_same_direction(tiny.gradient_of(actual @ factors, policy), gradient)


@pytest.mark.parametrize("estimator", ["one_step", "coupled", "elbo"])
def test_the_masks_do_not_depend_on_padding(estimator):
    policy, row = make_policy(estimator=estimator), ((1, *range(9, 19)), (20, 21, 22, 0))
    alone = policy.score(policy.prepare(written(row), 5)).logprobs[0]
    beside = policy.score(policy.prepare(written(row, ((1,) * 9, (7,) * 9)), 5)).logprobs[0]
    torch.testing.assert_close(beside[:15], alone)
    assert not torch.allclose(policy.score(policy.prepare(written(row), 6)).logprobs[0], alone)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_mean_of_the_elbo_is_that_over_all_orders_of_writing(kind):
    model, prompt, answer = make_model(kind, initializer_range=0.5), (1, 9), (20, 31, 42)
    by_order = [
        sum(
            logprobs_under(model, prompt + answer, [t in order[step:] for t in range(5)])[position]
            for step, position in enumerate(order)
        )
        for order in itertools.permutations((2, 3, 4))
    ]
    policy = make_policy(model, estimator="elbo", draws=4)
    estimates = policy.score(policy.prepare(written(*[(prompt, answer)] * 1000), 0)).logprobs.sum(1)
    error = estimates.std() / math.sqrt(len(estimates))
    assert abs(estimates.mean() - sum(by_order) / 6) < 3 * error < 0.015 * -estimates.mean()


def test_one_step_masks_the_prompt_at_its_rate_and_gives_entropies():
    policy = make_policy(estimator="one_step")
    batch = policy.prepare(written(*[((9,) * 50, (20, 21))] * 100), 0)
    assert batch["masks"][:, :50].float().mean() == pytest.approx(0.15, abs=0.015)
    row = batch.select([0])
    logits = logits_of(policy.model, row["input_ids"][0].masked_fill(row["masks"][0, :, 0], MASK))
    expected = torch.distributions.Categorical(logits=logits[50:]).entropy()
    torch.testing.assert_close(policy.score(row, ["entropy"]).entropy[0, 50:], expected)


def test_merged_steps_are_scored_together():
    steps = torch.tensor([[0, 3, 1, 5, 2, 4]])
    batch = written(((1,), (9,) * 5)).with_columns(commit_steps=steps)
    batch = make_policy(estimator="trajectory", merged_steps=2).prepare(batch, 0)
    assert batch["masks"][0].T.tolist() == [
        [0, 1, 1, 1, 1, 1],
        [0, 1, 0, 1, 0, 1],
        [0, 0, 0, 1, 0, 0],
    ]
    assert batch["mask_weights"][0, 1:].argmax(1).tolist() == [1, 0, 2, 0, 1]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_ratio_is_1_before_an_update_and_not_after(estimator):
    policy = make_policy(estimator=estimator)
    settings = {"epochs": 2, "minibatches": 2, "kl_coef": 0.1, "learning_rate": 1e-2}
    grpo = ALGORITHM_REGISTRY["grpo"](policy, max_tokens_per_microbatch=30, **settings)
    batch = grpo.prepare(sampled(policy))
    for rows in grpo.minibatches(batch):
        for other in ("old_logprobs", "ref_logprobs"):
            assert ((policy.score(rows).logprobs - rows[other]).exp() - 1).abs().max() < 1e-4
    metrics = grpo.training_step(batch)
    assert metrics["clip_fraction"] == 0
    assert metrics["kl"] == pytest.approx(0, abs=1e-7)
    assert (policy.score(batch).logprobs - batch["old_logprobs"]).abs().max() > 0.1


@pytest.mark.parametrize(
    "name",
    few(
        ["sft", "grpo", "rloo", "cispo", "dpo", "kto", "orpo", "star"], "sft", "grpo", "dpo", "kto"
    ),
)
def test_splitting_a_batch_changes_no_gradient(name):
    batch = sampled(make_policy())
    whole, split = (
        tiny.applied_gradient(
            ALGORITHM_REGISTRY[name](make_model(), max_tokens_per_microbatch=budget), batch
        )
        for budget in (10_000, 1)
    )
    tiny.assert_same_direction(split, whole)


def test_a_row_costs_its_length_once_for_each_pass():
    policy = make_policy(estimator="elbo", draws=3)
    batch = written(*[((1, 9), (20, 21, 22))] * 4)
    assert [len(part) for part in policy.split(batch, 30)] == [2, 2]


def test_gspo_on_the_elbo_is_espo():
    policy = make_policy(estimator="elbo", draws=2)
    bounds = {"clip_low": 0.2, "clip_high": 0.2, "advantage_scale": "none"}
    gspo = ALGORITHM_REGISTRY["gspo"](policy, epochs=2, learning_rate=3e-4, **bounds)
    batch = gspo.prepare(sampled(policy))
    gspo.training_step(batch)
    change = policy.score(batch).logprobs.sum(1) - batch["old_logprobs"].sum(1)
    ratio, rewards = (change / batch["loss_mask"].sum(1)).exp(), batch["rewards"].view(2, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    expected = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    torch.testing.assert_close(gspo.compute_loss(batch)["loss"], expected)


def test_dpo_scores_the_reference_under_each_epochs_own_masks():
    dpo = ALGORITHM_REGISTRY["dpo"](make_model(), learning_rate=0.0)
    batch = written(((1, 9), (20, 21, 22, 23, 0)), ((1, 9), (30, 31, 32, 0)))
    assert [dpo.training_step(batch)["loss"] for _ in range(3)] == pytest.approx([math.log(2)] * 3)


def test_what_cannot_be_scored_is_refused():
    batch = written(((1, 9), (20, 0)))
    with pytest.raises(InputError, match="needs the commit_steps"):
        make_policy(estimator="trajectory").score(batch)
    with pytest.raises(InputError, match="only under the masks that gave them"):
        make_policy().prepare(batch.with_columns(old_logprobs=torch.zeros(1, 4)), 0)
