"""What must hold for each registered algorithm."""

import math
import random

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import thinkrl
from tests import tiny
from tests.test_models.test_looped import ouro
from thinkrl.registry import ALGORITHM_REGISTRY

NAMES = list(ALGORITHM_REGISTRY)
ONLINE = [name for name in NAMES if ALGORITHM_REGISTRY[name].data_kind == "prompts"]
OFFLINE = [name for name in NAMES if name not in ONLINE]
LOOPED = ("rltt", "looped_sft")
# One of each kind of loss. The others differ from one of these in settings or in a formula.
TYPICAL = ("grpo", "ppo", "rltt", "star", "sft", "dpo", "kto", "reward_model", "prm", "distill")


def case(name, *values):
    return pytest.param(name, *values, marks=() if name in TYPICAL else pytest.mark.exhaustive)


VARIANTS = [
    *(case(name, {}) for name in NAMES),
    ("ppo", {"share_trunk": True, "entropy_coef": 0.1}),
    case("vapo", {"critic_warmup_steps": 0}),
    ("vapo", {"critic_warmup_steps": 1, "share_trunk": True}),
]


def make_algorithm(name, architecture="llama", **settings):
    """The reference differs from the policy, and a critic's head is not zero."""
    classifier = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1}
    is_scalar = ALGORITHM_REGISTRY[name].policy_class.head_kind == "scalar"
    model = tiny.make_model(architecture, **(classifier if is_scalar else {}))
    reference = tiny.make_model(architecture, seed=1)
    if name in LOOPED:
        model, reference = (ouro.make_model(seed=seed, total_ut_steps=2) for seed in (0, 1))
    algorithm = ALGORITHM_REGISTRY[name](model, reference, teacher_model=reference, **settings)
    for weight in getattr(algorithm, "critic", torch.nn.Identity()).parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    return algorithm


def rows_for(name, fault=None):
    """For a PRM every trained token ends a step, whose label is the row's reward."""
    rows = spoil(tiny.grouped_rows(), fault)
    if ALGORITHM_REGISTRY[name].data_kind == "steps":
        rows["step_rewards"] = rows["rewards"][:, None].expand_as(rows["input_ids"])
    return rows


def trained_weights(algorithm):
    return torch.cat([w.flatten() for w in algorithm.state_dict()["engine"]["weights"].values()])


@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_the_gradient_depends_on_neither_the_budget_nor_the_path(name, settings):
    rows = rows_for(name)
    rows["rewards"][::3] = 0
    gradients = []
    for budget, obstacle in ((10_000, "the oracle"), (10_000, None), (30, None), (1, None)):
        algorithm = make_algorithm(
            name, max_tokens_per_microbatch=budget, max_grad_norm=None, **settings
        )
        for module in (algorithm.policy, getattr(algorithm, "critic", algorithm.policy)):
            module.obstacle = obstacle
        gradients.append(tiny.applied_gradient(algorithm, rows))
    for gradient in gradients[1:]:
        tiny.assert_same_direction(gradient, gradients[0])


def spoil(rows, fault):
    match fault:
        case "empty":
            return {name: column[:0] for name, column in rows.items()}
        case "one row":
            return {name: column[:1] for name, column in rows.items()}
        case "flat":
            rows["rewards"][:] = 0.35
        case "some unscored":
            rows["rewards"][::2] = math.nan
        case "none scored":
            rows["rewards"][:] = math.nan
        case "infinite reward":
            rows["rewards"][0] = math.inf
        case "huge reward":
            rows["rewards"][0] = 3e38
        case "some masked":
            rows["loss_mask"][:5] = 0
        case "all masked":
            rows["loss_mask"][:] = 0
        case "broken scores":
            broken = torch.full(rows["input_ids"].shape, math.nan)
            rows.update(old_logprobs=broken, ref_logprobs=broken)
    return rows


FAULTS = ["empty", "one row", "flat", "some unscored", "none scored", "infinite reward"]
FAULTS += ["some masked", "all masked", "broken scores", "huge reward"]


@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_no_batch_puts_a_nan_into_the_weights(name, settings):
    algorithm = make_algorithm(name, learning_rate=1e-3, **settings)
    for fault in FAULTS:
        metrics = algorithm.learn(rows_for(name, fault))
        assert trained_weights(algorithm).isfinite().all(), fault
        if fault not in ("broken scores", "huge reward"):
            assert metrics["skipped_updates"] == 0, fault
            assert algorithm.compute_loss(rows_for(name, fault))["loss"].isfinite()


@pytest.mark.parametrize("name", [case(name) for name in NAMES])
def test_a_loss_that_is_not_finite_changes_no_weight(name):
    algorithm = make_algorithm(name, learning_rate=1e-3)
    before, loss = trained_weights(algorithm), algorithm.loss
    algorithm.loss = lambda part: {"loss": loss(part)["loss"] * math.inf}
    assert algorithm.training_step(rows_for(name))["skipped_updates"] == 1
    assert torch.equal(trained_weights(algorithm), before)


def give_loops_if_needed(name, config, folder):
    if name in LOOPED:
        sizes = {"initializer_range": 0.05, "num_hidden_layers": 1, "total_ut_steps": 2}
        config["model"]["name"] = tiny.save_model(folder / "looped", "ouro", **ouro.SIZES, **sizes)


@pytest.mark.parametrize("name", [case(name) for name in ONLINE if name != "distill"])
def test_reward_rises(name, config, tmp_path):
    give_loops_if_needed(name, config, tmp_path)
    config["algorithm"] = {"name": name, "learning_rate": 3e-3}
    if name in ("ppo", "vapo"):
        config["algorithm"] |= {"critic_learning_rate": 3e-3, "critic_warmup_steps": 2, "epochs": 2}
    if name in ("dapo", "cispo"):
        # This reward wants long answers, which their length penalty is there to prevent.
        config["algorithm"]["overlong_buffer"] = 0
    if name == "star":
        # It imitates only answers that end, so here a digit ends one and is all that it takes.
        config["rollout"] |= {"stop": list("0123456789"), "max_new_tokens": 2}
        config["rewards"] = [lambda completion: float(completion[-1:].isdigit())]
    overrides = {"train.steps": 25, "train.save_every": None, "data.eval": None}

    rewards = [line["reward/mean"] for line in thinkrl.train(config, overrides).metrics]

    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.2


def digits_over_letters(count):
    """Each row is a pair, and also a solution whose second step is wrong."""
    rng = random.Random(0)
    pairs = [
        {
            "prompt": f"{number}=",
            "chosen": "".join(rng.choices("0123456789", k=4)),
            "rejected": "".join(rng.choices("abcdefghij", k=4)),
        }
        for number in range(count)
    ]
    return [{**p, "steps": [p["chosen"], p["rejected"]], "first_error": 1} for p in pairs]


@pytest.fixture
def offline_config(config, tmp_path):
    del config["rewards"], config["rollout"]
    config["data"] = {"train": tiny.write_jsonl(tmp_path / "pairs.jsonl", digits_over_letters(400))}
    return config


@pytest.mark.parametrize("name", [case(name) for name in OFFLINE])
def test_held_out_preference_accuracy_rises(name, offline_config, tmp_path):
    give_loops_if_needed(name, offline_config, tmp_path)
    overrides = {"algorithm.name": name, "train.steps": 15, "train.save_every": None}

    result = thinkrl.train(offline_config, overrides)

    assert result.eval_after["eval/loss"] < 0.8 * result.eval_before["eval/loss"]
    if not name.endswith("sft"):
        assert result.eval_before["eval/accuracy"] < 0.75
        assert result.eval_after["eval/accuracy"] > 0.95


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "ppo", "kl_target": 0.01, "kl_horizon": 50, "critic_warmup_steps": 1},
        {"name": "vapo", "critic_warmup_steps": 1, "share_trunk": True, "minibatches": 2},
        {"name": "reinforce"},
        pytest.param({"name": "dapo"}, marks=pytest.mark.exhaustive),
        {"name": "dpo"},
        {"name": "online_dpo", "reference_sync_every": 1},
        pytest.param({"name": "kto"}, marks=pytest.mark.exhaustive),
        pytest.param({"name": "reward_model"}, marks=pytest.mark.exhaustive),
        pytest.param({"name": "prm"}, marks=pytest.mark.exhaustive),
    ],
    ids=lambda algorithm: algorithm["name"],
)
def test_a_resumed_run_equals_an_unbroken_one(algorithm, config, tmp_path):
    config["algorithm"] |= algorithm
    if algorithm["name"] in OFFLINE:
        del config["rewards"], config["rollout"]
        config["data"] = {"train": tiny.write_jsonl(tmp_path / "p.jsonl", digits_over_letters(12))}
    config["train"]["eval_every"] = 2
    whole = thinkrl.train(config, {"train.steps": 6, "train.output_dir": tmp_path / "whole"})

    thinkrl.train(config, {"train.steps": 2})
    resumed = thinkrl.train(tmp_path / "run/config.yaml", {"train.steps": 6}, resume=True)

    assert tiny.without_times(resumed.metrics) == tiny.without_times(whole.metrics)
    last = "checkpoints/step-000006/tensors-00001-of-00001.safetensors"
    assert (resumed.output_dir / last).read_bytes() == (whole.output_dir / last).read_bytes()
