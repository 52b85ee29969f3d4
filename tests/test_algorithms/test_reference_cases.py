"""Figures computed with verl, TRL and OpenRLHF, against the code that training runs."""

import torch

from tests import tiny
from tests.test_algorithms.reference import TablePolicy, assert_matches, cases, table_batch, tensors
from thinkrl.algorithms.aggregation import loss_weights
from thinkrl.algorithms.kl import kl_estimate
from thinkrl.algorithms.objectives import log_ratio
from thinkrl.registry import ALGORITHM_REGISTRY

AGGREGATIONS = {
    "token_mean": "token_mean",
    "seq_mean_token_mean": "sequence_mean",
    "seq_mean_token_sum": "sequence_sum",
    "constant": "constant",
}


@cases("group_advantage", lambda case: case["params"]["baseline"] == "group_mean")
def test_group_advantages(case):
    inputs, params = tensors(case["inputs"]), case["params"]
    mask = torch.ones(8, 1)
    eps = {"advantage_eps": params["eps"]} if "eps" in params else {}
    algorithm = ALGORITHM_REGISTRY["grpo"](
        TablePolicy(mask), kl_coef=0, advantage_scale=params["scale"], **eps
    )
    batch = table_batch(mask, rewards=inputs["rewards"], group_ids=inputs["group"])
    assert_matches(algorithm.prepare(batch)["advantages"][:, 0], case["expected"]["advantages"])


def is_grpo(case):
    params = case["params"]
    return params["objective"] == "ppo_clip" and not {"is_level", "nll_coef"} & params.keys()


@cases("policy_loss", is_grpo)
def test_policy_losses_and_gradients(case):
    inputs, params = tensors(case["inputs"]), case["params"]
    algorithm = ALGORITHM_REGISTRY["grpo"](
        TablePolicy(inputs["logp"]),
        aggregation=AGGREGATIONS[params["aggregation"]],
        clip_low=params["eps_low"],
        clip_high=params["eps_high"],
        dual_clip=params["dual_clip"],
        kl_coef=params.get("kl_coef", 0),
        kl_estimator="k3_times_ratio" if params.get("kl_times_ratio") else "k3",
        max_grad_norm=None,
    )
    batch = table_batch(
        inputs["mask"],
        prepared=True,
        advantages=inputs["advantages"].reshape(8, -1) * inputs["mask"],
        old_logprobs=inputs["old_logp"],
        ref_logprobs=inputs.get("ref_logp"),
        max_new_tokens=torch.full((8,), params.get("norm_length", 0)),
    )
    assert_matches(algorithm.compute_loss(batch)["loss"], case["expected"]["loss"])
    gradient = tiny.applied_gradient(algorithm, batch)
    assert_matches(gradient.reshape(8, -1), case["expected"]["grad_logp"])


@cases("policy_loss", lambda case: "shards" in case["params"])
def test_each_ranks_weights_are_its_share_of_the_whole_updates(case):
    mask, params = tensors(case["inputs"])["mask"].bool(), case["params"]
    aggregation = AGGREGATIONS[params["aggregation"]]
    ranks = [[row for part in rank for row in part] for rank in params["shards"]]
    count = mask.sum() if aggregation == "token_mean" else mask.any(1).sum()
    for rows in ranks:
        weights = loss_weights(mask[rows], aggregation, total=lambda _: count)
        torch.testing.assert_close(weights, loss_weights(mask, aggregation)[rows])


@cases("kl")
def test_kl_estimators(case):
    inputs, params = tensors(case["inputs"]), case["params"]
    logprobs = inputs["logp"].requires_grad_()
    estimator = "k3_with_k2_gradient" if params["k2_gradient"] else params["estimator"]
    kl = kl_estimate(log_ratio(logprobs, inputs["ref_logp"], inputs["mask"].bool()), estimator)
    assert_matches(kl, case["expected"]["kl"])
    assert_matches(torch.autograd.grad(kl.sum(), logprobs)[0], case["expected"]["grad_logp"])
