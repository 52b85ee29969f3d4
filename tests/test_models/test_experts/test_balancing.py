"""The routers' balancing loss is transformers' own on the whole update, however that is split."""

import copy

import pytest
import torch
from transformers import AutoModelForSequenceClassification
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests import tiny
from tests.test_models.cases import few
from tests.test_models.test_experts.mixtures import (
    ASKING,
    COEF,
    MIXTURES,
    WITH_A_LOSS,
    make_mixture,
    make_wrapped,
    padded_logprobs,
    padded_output,
)
from thinkrl.algorithms import Algorithm
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.registry import ALGORITHM_REGISTRY

SFT, GRPO, PPO = (ALGORITHM_REGISTRY[name] for name in ("sft", "grpo", "ppo"))
UNCLIPPED = {"max_grad_norm": None, "learning_rate": 0.0}


@pytest.fixture
def rows():
    """The middle group is flat, so GRPO leaves it out."""
    rows = tiny.grouped_rows()
    rows["rewards"][4:8] = 0.5
    return rows


def step(algorithm, rows):
    """Return an update's metrics and the gradient that it applies."""
    seen, training_step = {}, algorithm.training_step
    algorithm.training_step = lambda batch: seen.update(training_step(batch))
    return seen, tiny.applied_gradient(algorithm, rows)


def nll(model, rows):
    return -padded_logprobs(model, rows).sum() / rows["loss_mask"].sum()


def trunk_loss(model, rows):
    """For a head under which transformers takes no such loss itself."""
    logits = padded_output(model.base_model, rows, output_router_logits=True).router_logits
    return load_balancing_loss_func(logits, 4, 2, rows["attention_mask"])


def count_passes(model):
    passes = []
    model.get_input_embeddings().register_forward_hook(
        lambda *_: passes.append(torch.is_grad_enabled())
    )
    return passes


@pytest.mark.parametrize(
    "name", few([*WITH_A_LOSS, "wrapped"], "mixtral", "gpt_oss", "jetmoe", "wrapped")
)
def test_sft_in_parts_has_the_loss_and_gradient_of_transformers(name, rows):
    model = make_wrapped(**ASKING) if name == "wrapped" else make_mixture(name, **ASKING)
    aux_loss = padded_output(model, rows).aux_loss
    loss = nll(model, rows) + COEF * aux_loss
    expected = tiny.gradient_of(loss, model)

    algorithm = SFT(CausalPolicy(model), max_tokens_per_microbatch=70, **UNCLIPPED)
    metrics, gradient = step(algorithm, rows)

    assert metrics["aux_loss"] == pytest.approx(aux_loss.item(), rel=1e-5)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    tiny.assert_same_direction(gradient, expected)


@pytest.mark.parametrize("budget", few([1, 40, 1000], 40))
@pytest.mark.parametrize(
    "options", [{}, {"fast_path": False}, {"activation_checkpointing": True}], ids=str
)
def test_rows_that_grpo_leaves_out_still_count(options, budget, rows):
    model, silent = make_mixture("qwen3_moe", **ASKING), make_mixture("qwen3_moe")
    aux_loss = padded_output(model, rows).aux_loss
    _, without = step(GRPO(silent, **UNCLIPPED), rows)

    algorithm = GRPO(CausalPolicy(model, **options), max_tokens_per_microbatch=budget, **UNCLIPPED)
    expected = tiny.gradient_of(COEF * aux_loss, model)
    metrics, gradient = step(algorithm, rows)

    assert metrics["aux_loss"] == pytest.approx(aux_loss.item(), rel=1e-5)
    tiny.assert_same_direction(gradient - without, expected)


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("lacking", ["rewards", "loss_mask"])
def test_an_update_without_another_gradient_still_balances(lacking, fast_path, rows):
    rows[lacking].zero_()
    model = make_mixture("mixtral", **ASKING)
    expected = tiny.gradient_of(COEF * padded_output(model, rows).aux_loss, model)
    algorithm = GRPO(CausalPolicy(model, fast_path=fast_path), **UNCLIPPED)

    whole = tiny.gradient_of(algorithm.compute_loss(rows)["loss"], model)

    tiny.assert_same_direction(whole, expected)
    tiny.assert_same_direction(step(algorithm, rows)[1], expected)


def test_compute_loss_and_evaluate_include_it(rows):
    model = make_mixture("mixtral", **ASKING)
    aux_loss = padded_output(model, rows).aux_loss
    loss = nll(model, rows) + COEF * aux_loss
    algorithm = SFT(model, max_tokens_per_microbatch=30)

    terms, evaluated = algorithm.compute_loss(rows), algorithm.evaluate(rows)

    tiny.assert_same_direction(*(tiny.gradient_of(x, model) for x in (terms["loss"], loss)))
    for name, expected in (("loss", loss), ("aux_loss", aux_loss)):
        assert [terms[name].item(), evaluated[name]] == pytest.approx([expected.item()] * 2)


class Own(Algorithm):
    """Has no gradient of its own, and treats its rows in ways that shared code cannot foresee."""

    habit = None

    def weigh(self, batch):
        if self.habit == "repeats rows":
            return batch.select([0, 1, 1, 5, 0])
        if self.habit == "makes a new batch":
            return Batch(
                {name: batch[name] for name in ("input_ids", "attention_mask", "loss_mask")}
            )
        return batch

    def loss(self, part):
        if self.habit == "scores thrice":
            self.logprobs(part)
            self.policy.score(part.select([0]))
        return {"loss": 0 * self.policy.score(part).logprobs.sum()}


@pytest.mark.parametrize("habit", ["repeats rows", "makes a new batch", "scores thrice"])
def test_each_row_counts_once_in_a_users_algorithm(habit, rows):
    model = make_mixture("mixtral", **ASKING)
    expected = tiny.gradient_of(COEF * padded_output(model, rows).aux_loss, model)
    algorithm = Own(model, max_tokens_per_microbatch=40, **UNCLIPPED)
    algorithm.habit = habit

    tiny.assert_same_direction(step(algorithm, rows)[1], expected)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_reward_model_is_balanced(fast_path, rows):
    del rows["group_ids"]
    algorithm_class, gradients = ALGORITHM_REGISTRY["reward_model"], []
    for changes in ({}, ASKING):
        model = make_mixture("mixtral", AutoModelForSequenceClassification, num_labels=1, **changes)
        policy = algorithm_class.make_policy(model, fast_path=fast_path)
        gradients += step(algorithm_class(policy, max_tokens_per_microbatch=50, **UNCLIPPED), rows)

    expected = tiny.gradient_of(COEF * trunk_loss(model, rows), model)
    tiny.assert_same_direction(gradients[3] - gradients[1], expected)


def test_a_critic_is_balanced_and_a_frozen_policy_is_not_run(rows):
    model = make_mixture("mixtral", **ASKING)
    expected = pytest.approx(trunk_loss(model, rows).item(), rel=1e-5)
    settings = {"kl_coef": 0.0, "critic_warmup_steps": 1, "critic_learning_rate": 0.0}
    algorithm = PPO(model, max_tokens_per_microbatch=60, **settings)
    passes = count_passes(model)

    warming_up = algorithm.training_step(rows)
    assert not passes
    later = algorithm.training_step(rows)

    assert "aux_loss" not in warming_up
    assert [warming_up["critic/aux_loss"], later["critic/aux_loss"], later["aux_loss"]] == [
        expected
    ] * 3


@pytest.mark.parametrize(
    ("changes", "budget", "num_counting"),
    [
        ({}, 1, 0),
        ({**ASKING, "router_aux_loss_coef": 0.0}, 1, 0),
        (ASKING, 999, 0),
        (ASKING, 1, 12),
    ],
)
def test_tokens_are_counted_ahead_only_for_a_loss_in_several_parts(
    changes, budget, num_counting, rows
):
    model = make_mixture("mixtral", **changes)
    algorithm = SFT(CausalPolicy(model, fast_path=False), max_tokens_per_microbatch=budget)
    passes = count_passes(model)

    algorithm.training_step(rows)

    assert passes == [False] * num_counting + [True] * (12 if budget == 1 else 1)


def test_a_model_whose_code_has_no_such_loss_gets_none_and_says_so(rows, caplog):
    model = make_mixture("deepseek_v3", **ASKING)
    loss = nll(model, rows)
    assert getattr(padded_output(model, rows), "aux_loss", None) is None

    metrics = SFT(model).training_step(rows)

    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert "deepseek_v3 models do not define" in caplog.text


@pytest.mark.parametrize(
    "name",
    few(
        [name for name in MIXTURES if name not in ("jetmoe", "llama4_text")],
        "mixtral",
        "gpt_oss",
        "deepseek_v3",
    ),
)
def test_the_load_is_that_of_the_tokens_that_the_experts_compute(name, rows):
    rows = {key: column[:2, :9] if column.ndim > 1 else column[:2] for key, column in rows.items()}
    rows["loss_mask"] = rows["attention_mask"].cumsum(1) > 1
    rows["attention_mask"][1, 6:] = 0
    sizes = {key: 16 for key in MIXTURES[name] if key.endswith("_experts") and "top_k" not in key}
    model, loads = make_mixture(name, **sizes), []
    oracle, real = copy.deepcopy(model), rows["attention_mask"].flatten().bool()
    for key, module in oracle.named_modules():
        if key.endswith(".experts"):
            module.register_forward_pre_hook(
                lambda _, inputs: loads.append(inputs[1][real].flatten().bincount(minlength=16))
            )
    padded_output(oracle, rows)
    load = torch.stack(loads).double()
    expected = [(load.amax(1) / load.mean(1)).mean().item(), (load == 0).double().mean().item()]

    for budget in (1, 100):
        metrics = SFT(model, max_tokens_per_microbatch=budget, **UNCLIPPED).training_step(rows)
        assert [metrics["experts/max_load"], metrics["experts/unused"]] == pytest.approx(expected)


def test_experts_without_the_interface_get_their_load_from_the_router(rows):
    model = make_mixture("llama4_text")
    logits = padded_output(model.model, rows, output_router_logits=True).router_logits
    real = rows["attention_mask"].flatten().bool()
    load = torch.stack([x[real].topk(2).indices.flatten().bincount() for x in logits]).double()

    metrics = SFT(model).training_step(rows)

    assert metrics["experts/max_load"] == pytest.approx((load.amax(1) / load.mean(1)).mean())


def test_a_dense_model_has_no_such_metrics(rows):
    metrics = SFT(tiny.make_model("llama", **ASKING)).training_step(rows)
    assert not [name for name in metrics if "aux" in name or "experts" in name]
