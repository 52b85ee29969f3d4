"""Figures computed with verl, TRL and OpenRLHF, against the algorithms that training runs."""

import pytest
import torch

from tests import tiny
from tests.test_algorithms.reference import (
    CASES,
    TablePolicy,
    assert_matches,
    cases,
    table_batch,
    tensors,
)
from thinkrl.algorithms.advantages import rewards_to_go, token_rewards
from thinkrl.algorithms.aggregation import loss_weights
from thinkrl.algorithms.kl import kl_estimate
from thinkrl.algorithms.objectives import log_ratio
from thinkrl.registry import ALGORITHM_REGISTRY

AGGREGATIONS = {
    "token_mean": "token_mean",
    "seq_mean": "sequence_mean",
    "seq_mean_token_mean": "sequence_mean",
    "seq_mean_token_sum": "sequence_sum",
    "constant": "constant",
}
OBJECTIVES = {
    "reinforce": "plain",
    "ppo_clip": "clip",
    "gspo": "sequence_clip",
    "sequence_clip": "sequence_product_clip",
    "cispo": "clipped_weight",
}


def make(name, table, **settings):
    return ALGORITHM_REGISTRY[name](TablePolicy(table), max_grad_norm=None, **settings)


def assert_loss_and_gradient(algorithm, batch, expected, gradient_key="grad_logp", skip=0):
    """Check the whole batch's loss, and the gradient that is accumulated one unit at a time."""
    assert_matches(algorithm.compute_loss(batch)["loss"], expected["loss"])
    wanted = torch.tensor(expected[gradient_key])
    gradient = tiny.applied_gradient(algorithm, batch)[skip:][: wanted.numel()]
    assert_matches(gradient.reshape(wanted.shape), expected[gradient_key])


def with_token_rewards(inputs):
    """A batch in which every token is a step that earns the case's reward for it."""
    mask = inputs["mask"]
    return table_batch(
        mask,
        rewards=torch.zeros(len(mask)).double(),
        step_rewards=inputs["token_rewards"],
        step_ends=mask,
    )


def whitens_like_verl(case):
    return case["params"]["ddof"] == 1


@cases("group_advantage")
def test_group_advantages(case):
    inputs, params = tensors(case["inputs"]), case["params"]
    mask = inputs.get("mask", torch.ones(8, 1))
    settings = {"advantage_eps": params["eps"]} if "eps" in params else {}
    name = "rloo" if params["baseline"] == "leave_one_out" else "grpo"
    algorithm = make(
        name, mask, kl_coef=params.get("kl_coef", 0), advantage_scale=params["scale"], **settings
    )
    batch = table_batch(
        mask,
        rewards=inputs["rewards"],
        group_ids=inputs["group"],
        old_logprobs=inputs.get("old_logp"),
        ref_logprobs=inputs.get("ref_logp"),
    )
    assert_matches(algorithm.prepare(batch)["advantages"][:, 0], case["expected"]["advantages"])


@cases("token_reward")
def test_token_rewards(case):
    inputs = tensors(case["inputs"])
    mask = inputs["mask"].bool()
    kl = case["params"]["kl_coef"] * log_ratio(inputs["old_logp"], inputs["ref_logp"], mask)
    assert_matches(token_rewards(inputs["rewards"], mask, kl), case["expected"]["token_rewards"])


@cases("reinforce_pp", whitens_like_verl)
def test_reinforce_pp(case):
    inputs = tensors(case["inputs"])
    mask, per_token = inputs["mask"], inputs["token_rewards"]
    assert_matches(rewards_to_go(per_token, mask.bool(), 1.0), case["expected"]["returns"])
    # With a coefficient of 1, a token's reward is minus its log-ratio to the reference.
    batch = table_batch(
        mask,
        rewards=torch.zeros(len(mask)).double(),
        old_logprobs=-per_token,
        ref_logprobs=0 * mask,
    )
    prepared = make("reinforce_pp", mask, kl_coef=1).prepare(batch)
    assert_matches(prepared["advantages"], case["expected"]["advantages"])


@cases("reinforce_pp_baseline", whitens_like_verl)
def test_reinforce_pp_baseline(case):
    inputs = tensors(case["inputs"])
    batch = table_batch(inputs["mask"], rewards=inputs["rewards"], group_ids=inputs["group"])
    prepared = make("reinforce_pp_baseline", inputs["mask"]).prepare(batch)
    assert_matches(prepared["advantages"], case["expected"]["advantages"])


@cases("gae")
def test_gae(case):
    inputs, params, expected = tensors(case["inputs"]), case["params"], case["expected"]
    settings = {"kl_coef": 0, "gamma": params["gamma"], "gae_lambda": params["lam"]}
    for scale, key in (("none", "advantages"), ("whiten", "whitened")):
        critic = TablePolicy(inputs["values"])
        algorithm = make("ppo", inputs["mask"], critic=critic, advantage_scale=scale, **settings)
        prepared = algorithm.prepare(with_token_rewards(inputs))
        assert_matches(prepared["returns"], expected["returns"])
        if key in expected:
            assert_matches(prepared["advantages"], expected[key])


@cases("vapo_gae")
def test_vapo_gae(case):
    inputs, expected = tensors(case["inputs"]), case["expected"]
    critic, alpha = TablePolicy(inputs["values"]), case["params"]["alpha"]
    algorithm = make("vapo", inputs["mask"], critic=critic, advantage_scale="none", gae_alpha=alpha)
    prepared = algorithm.prepare(with_token_rewards(inputs))
    assert_matches(algorithm.lambdas(inputs["mask"].sum(1))[0], expected["lam_policy"])
    assert_matches(prepared["advantages"], expected["advantages"])
    assert_matches(prepared["returns"], expected["returns"])


@cases("process_advantage")
def test_process_advantages(case):
    inputs = tensors(case["inputs"])
    batch = table_batch(
        inputs["mask"],
        rewards=torch.zeros(8).double(),
        group_ids=inputs["group"],
        step_rewards=inputs["step_rewards"],
        step_ends=inputs["step_end"],
    )
    prepared = make("grpo", inputs["mask"]).prepare(batch)
    assert_matches(prepared["advantages"], case["expected"]["advantages"])


def policy_loss_settings(params):
    settings = {
        "objective": OBJECTIVES[params["objective"]],
        "aggregation": AGGREGATIONS[params["aggregation"]],
        "clip_low": params.get("eps_low", 1 - params.get("weight_min", 0)),
        "clip_high": params.get("eps_high", params.get("weight_max", 0) - 1),
        "dual_clip": params.get("dual_clip"),
        "constant_length": params.get("norm_length"),
        "kl_coef": params.get("kl_coef", 0),
        "kl_estimator": "k3_times_ratio" if params.get("kl_times_ratio") else "k3",
    }
    if settings["objective"] == "plain":
        del settings["clip_low"], settings["clip_high"]
    if "is_level" in params:
        settings["mismatch_correction"] = f"{params['is_level']}_{params['is_mode']}"
        settings |= {"mismatch_min": params["is_min"] or 0, "mismatch_max": params["is_max"]}
    return settings


@cases("policy_loss")
def test_policy_losses(case):
    inputs, params = tensors(case["inputs"]), case["params"]
    mask, name, settings = inputs["mask"], "grpo", policy_loss_settings(params)
    if "nll_coef" in params:
        # A critic that is exactly right adds nothing to the loss.
        name, settings = "vapo", {"critic": TablePolicy(0 * mask), "critic_warmup_steps": 0}
    batch = table_batch(
        mask,
        prepared=True,
        advantages=inputs["advantages"].reshape(8, -1) * mask,
        rewards=inputs.get("correct"),
        old_logprobs=inputs.get("old_logp"),
        ref_logprobs=inputs.get("ref_logp"),
        sampler_logprobs=inputs.get("rollout_logp"),
        old_values=0 * mask,
        returns=0 * mask,
    )
    assert_loss_and_gradient(make(name, inputs["logp"], **settings), batch, case["expected"])


@cases("policy_loss", lambda case: "shards" in case["params"])
def test_each_part_on_each_rank_has_its_share_of_the_loss(case):
    inputs, params = tensors(case["inputs"]), case["params"]
    mask, algorithm = inputs["mask"], make("grpo", inputs["logp"], **policy_loss_settings(params))
    aggregation = algorithm.config.aggregation
    weights = loss_weights(mask, aggregation)
    advantages = inputs["advantages"].reshape(8, -1) * mask
    batch = table_batch(mask, advantages=advantages, old_logprobs=inputs["old_logp"])
    for parts, losses in zip(params["shards"], case["expected"]["shard_losses"], strict=True):
        for rows, expected in zip(parts, losses, strict=True):
            part = batch.with_columns(loss_weights=weights, metric_weights=weights).select(rows)
            # The peers multiply by the number of ranks, as their backends average over them.
            assert_matches(2 * algorithm.loss(part)["loss"], expected)


@cases("value_loss")
def test_value_losses(case):
    inputs = tensors(case["inputs"])
    mask, critic = inputs["mask"], TablePolicy(inputs["values"])
    algorithm = make("ppo", mask, critic=critic, kl_coef=0, value_clip=case["params"]["clip"])
    batch = table_batch(
        mask,
        prepared=True,
        advantages=0 * mask,
        old_values=inputs["old_values"],
        returns=inputs["returns"],
    )
    assert_loss_and_gradient(algorithm, batch, case["expected"], "grad_values", skip=mask.numel())


@cases("kl")
def test_kl_estimators(case):
    inputs, params = tensors(case["inputs"]), case["params"]
    logprobs = inputs["logp"].requires_grad_()
    estimator = "k3_with_k2_gradient" if params["k2_gradient"] else params["estimator"]
    kl = kl_estimate(log_ratio(logprobs, inputs["ref_logp"], inputs["mask"].bool()), estimator)
    assert_matches(kl, case["expected"]["kl"])
    assert_matches(torch.autograd.grad(kl.sum(), logprobs)[0], case["expected"]["grad_logp"])


@cases("adaptive_kl")
def test_adaptive_kl(case):
    params = case["params"]
    mask = torch.ones(params["n_sequences"], 2).double()
    settings = {"kl_target": params["target"], "kl_horizon": params["horizon"]}
    algorithm = make("reinforce_pp", mask, kl_coef=params["init_coef"], **settings)
    for kl, expected in zip(case["inputs"]["observed_kl"], case["expected"]["coef"], strict=True):
        columns = {"old_logprobs": mask * kl / 2, "ref_logprobs": 0 * mask}
        algorithm.training_step(table_batch(mask, rewards=0 * mask[:, 0], **columns))
        assert algorithm.kl_coef == pytest.approx(expected, rel=1e-7)


@cases("overlong_penalty")
def test_overlong_penalty(case):
    lengths, limit = torch.tensor(case["inputs"]["lengths"]), case["params"]["max_length"]
    mask = torch.arange(lengths.max()) < lengths[:, None]
    # Against a baseline of 0, an advantage is the shaped reward. The buffer is DAPO's default.
    algorithm = make("dapo", mask.double(), advantage="running_mean", advantage_scale="none")
    limits = torch.full_like(lengths, limit)
    batch = table_batch(mask, rewards=0 * lengths.double(), max_new_tokens=limits)
    assert_matches(algorithm.prepare(batch)["advantages"][:, 0], case["expected"]["penalty"])


@cases("preference")
def test_preference_losses(case):
    inputs, params, expected = tensors(case["inputs"]), dict(case["params"]), case["expected"]
    name, logprobs = params.pop("loss"), inputs["logp"]
    batch = table_batch(inputs["mask"], ref_logprobs=inputs.get("ref_logp"))
    if name == "orpo_odds_term":
        algorithm = make("orpo", logprobs, odds_coef=params["weight"])
        term = algorithm.compute_loss(batch)["odds_loss"]
        assert_matches(term, expected["loss"])
        assert_matches(torch.autograd.grad(term, algorithm.policy.table)[0], expected["grad_logp"])
        return
    if name == "robust":
        name, params["robust"] = "dpo", True
    if name == "ipo":
        params["average_logprobs"] = params.pop("length_normalise")
    assert_loss_and_gradient(make(name, logprobs, **params), batch, expected)


@cases("kto")
def test_kto(case):
    inputs = tensors(case["inputs"])
    algorithm = make("kto", inputs["logp"], **case["params"])
    mismatched = inputs["mismatched_logp"] - inputs["mismatched_ref_logp"]
    algorithm.mismatched_log_ratios = lambda batch: mismatched
    batch = table_batch(
        inputs["mask"], rewards=inputs["desirable"], ref_logprobs=inputs["ref_logp"]
    )
    assert_loss_and_gradient(algorithm, batch, case["expected"])


@cases("bradley_terry")
def test_bradley_terry(case):
    scores = torch.tensor(case["inputs"]["scores"], dtype=torch.float64)[:, None]
    margins = case["inputs"]["margin"] and torch.tensor(case["inputs"]["margin"] * 2).double()
    batch = table_batch(torch.ones_like(scores), margins=margins)
    algorithm = make("reward_model", scores, **case["params"])
    assert_loss_and_gradient(algorithm, batch, case["expected"], "grad_scores")


def test_no_case_is_left_out_but_those_with_another_whitening():
    marks = [mark for test in globals().values() for mark in getattr(test, "pytestmark", ())]
    covered = {case["name"] for mark in marks for case in mark.args[1]}
    left_out = {case["name"] for case in CASES} - covered
    assert left_out == {"reinforce_pp_openrlhf", "reinforce_pp_baseline_openrlhf"}
