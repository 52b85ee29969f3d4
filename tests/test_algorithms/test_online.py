from pathlib import Path

import pytest
import torch

import thinkrl
from tests import tiny
from thinkrl import InputError
from thinkrl.registry import ALGORITHM_REGISTRY

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_reinforces_baseline_comes_from_earlier_batches_only():
    algorithm, rows = ALGORITHM_REGISTRY["reinforce"](tiny.make_model()), tiny.grouped_rows()
    advantages = []
    for reward in (2.0, 5.0, 0.0):
        batch = algorithm.prepare({**rows, "rewards": torch.full((12,), reward)})
        advantages.append(batch["advantages"][batch["loss_mask"]].unique().item())
        algorithm.training_step(batch)
    assert advantages == pytest.approx([2, 3, -(0.9 * 2 + 5) / 1.9])


def test_dr_grpo_divides_by_the_batchs_token_limit():
    rows = tiny.grouped_rows()
    gradients = [
        tiny.applied_gradient(
            ALGORITHM_REGISTRY["dr_grpo"](tiny.make_model(), max_grad_norm=None),
            {**rows, "max_new_tokens": torch.full((12,), limit)},
        )
        for limit in (10, 40)
    ]
    tiny.assert_same_direction(gradients[0], 4 * gradients[1])


def varies_on_a_quarter(completion, answer):
    return sum(map(ord, completion)) if int(answer) % 4 == 0 else 0


def test_dynamic_sampling_refills_the_batch_with_groups_that_vary(config, monkeypatch):
    batches, dapo = [], ALGORITHM_REGISTRY["dapo"]
    learn = dapo.learn
    monkeypatch.setattr(dapo, "learn", lambda self, b: batches.append(b) or learn(self, b))
    overrides = {
        "algorithm.name": "dapo",
        "algorithm.dynamic_sampling_reward": "varies_on_a_quarter",
    }
    config["rewards"].append(varies_on_a_quarter)

    result = thinkrl.train(config, overrides)

    assert max(line["rollout/groups"] for line in result.metrics[1:]) > 3
    for batch in batches:
        assert (batch["rewards"].view(3, 4).std(1) > 10).all()


def test_dynamic_sampling_gives_up_with_a_clear_message(config, caplog):
    config["algorithm"]["name"] = "dapo"
    # The length penalty would make these groups look varied.
    with pytest.raises(InputError, match=r"differ in 0 of 33 groups.*rollout\.max_refills"):
        thinkrl.train(config, {"rewards": [lambda completion: 0]})
    with pytest.raises(InputError, match="Did you mean 'share_of_digits'"):
        thinkrl.train(config, {"algorithm.dynamic_sampling_reward": "share_of_digit"})

    overrides = {"rollout.max_refills": 0, "rollout.prompts_per_step": 20}
    thinkrl.train(config, {"rewards": [varies_on_a_quarter], **overrides})
    assert caplog.text.count("train on the groups that they have") == 1


def test_parts_can_be_combined_from_a_config(config):
    config["algorithm"] |= {
        "advantage": "leave_one_out",
        "advantage_scale": "batch_std",
        "objective": "clipped_weight",
        "aggregation": "constant",
        "kl_estimator": "k2",
        "mismatch_correction": "sequence_truncate",
    }
    metrics = thinkrl.train(config, {"rollout.temperature": 0.7}).metrics[1:]
    assert [line["mismatch_weight"] for line in metrics] == pytest.approx([1] * 4, abs=1e-4)
    assert metrics[0]["kl"] == 0 < metrics[-1]["kl"]


def test_a_users_algorithm_of_under_40_lines_trains_from_yaml(cli, model_dir):
    source = EXAMPLES / "own_algorithm/best_of_group.py"
    assert len(source.read_text().splitlines()) < 40
    overrides = [f"algorithm.name={source}:BestOfGroup", f"model.name={model_dir}"]
    overrides += ["rewards=[tests.tiny:share_of_digits]", "algorithm.learning_rate=3e-3"]
    overrides += [
        "rollout.max_new_tokens=6",
        "train.steps=30",
        "data.eval=null",
        "data.train.limit=50",
    ]

    assert cli("train", "--config", source.with_suffix(".yaml"), *overrides)[0] == 0

    rewards = [
        line["reward/mean"] for line in tiny.read_jsonl(Path("runs/best_of_group/metrics.jsonl"))
    ]
    assert rewards[-1] > rewards[0] + 0.2


def test_an_algorithm_that_did_not_ask_for_a_reference_is_told_so():
    algorithm = ALGORITHM_REGISTRY["dapo"](tiny.make_model())
    with pytest.raises(InputError, match="needs_reference"):
        algorithm.reference_logprobs(algorithm.prepare(tiny.grouped_rows()))


def test_the_state_of_another_model_is_refused():
    state = ALGORITHM_REGISTRY["dapo"](tiny.make_model("gpt2")).state_dict()
    with pytest.raises(InputError, match="another model"):
        ALGORITHM_REGISTRY["dapo"](tiny.make_model()).load_state_dict(state)
