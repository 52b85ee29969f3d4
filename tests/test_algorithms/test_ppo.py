import pytest
import torch
from transformers import AutoModelForSequenceClassification

import thinkrl
from tests import tiny
from tests.test_algorithms.reference import TablePolicy
from thinkrl import InputError
from thinkrl.algorithms.advantages import gae, rewards_to_go
from thinkrl.data import Batch
from thinkrl.models import ScalarPolicy, ValueHead
from thinkrl.registry import ALGORITHM_REGISTRY

PPO = ALGORITHM_REGISTRY["ppo"]


def make_classifier(architecture="llama"):
    return tiny.make_model(
        architecture, auto_class=AutoModelForSequenceClassification, num_labels=1
    )


def test_a_tools_output_neither_cuts_credit_off_nor_discounts_it():
    mask = torch.tensor([[1, 0, 0, 1, 1], [1, 1, 1, 0, 0]]).bool()
    rewards = torch.tensor([[0, 0, 0, 0, 1.0], [0, 0, 1, 0, 0]])
    returns = rewards_to_go(rewards, mask, 0.5)
    assert returns.tolist() == [[0.25, 0, 0, 0.5, 1], [0.25, 0.5, 1, 0, 0]]
    assert torch.equal(gae(rewards, 1000.0 * ~mask, mask, 0.5, 1.0), returns)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom"])
def test_values_and_rewards_are_what_transformers_gives_for_each_prefix(architecture):
    model, batch = make_classifier(architecture).eval(), Batch.from_mapping(tiny.grouped_rows())
    scores = ScalarPolicy(model).score(batch, ("values", "rewards"))
    for row, t in batch["loss_mask"].nonzero()[::5].tolist():
        before, after = (model(batch["input_ids"][None, row, :n]).logits[0, 0] for n in (t, t + 1))
        torch.testing.assert_close(scores.values[row, t], before, atol=1e-4, rtol=0)
        torch.testing.assert_close(scores.rewards[row, t], after, atol=1e-4, rtol=0)


@pytest.mark.parametrize("share_trunk", [False, True])
def test_in_the_warm_up_only_the_critic_learns(share_trunk):
    model, rows = tiny.make_model(), tiny.grouped_rows()
    before = tiny.flat_weights(model)
    settings = {"critic_warmup_steps": 20, "critic_learning_rate": 3e-3, "gae_lambda": 1}
    algorithm = PPO(model, learning_rate=1e-2, share_trunk=share_trunk, **settings)

    losses = [algorithm.training_step(rows)["value_loss"] for _ in range(20)]

    assert losses[-1] < 0.7 * losses[0]
    assert torch.equal(tiny.flat_weights(model), before)
    algorithm.training_step(rows)
    assert not torch.equal(tiny.flat_weights(model), before)


def test_the_entropy_bonus_raises_the_entropy():
    rows = {**tiny.grouped_rows(), "rewards": torch.zeros(12)}
    algorithm = PPO(tiny.make_model(), learning_rate=1e-3, kl_coef=0, entropy_coef=0.1)
    entropies = [algorithm.training_step(rows)["entropy"] for _ in range(4)]
    assert entropies == sorted(set(entropies))


@pytest.mark.parametrize("share_trunk", [False, True])
def test_a_runs_critic_is_saved_and_can_start_another(config, tmp_path, share_trunk):
    config["algorithm"] = {"name": "ppo", "share_trunk": share_trunk, "critic_learning_rate": 1e-2}
    folder = thinkrl.train(config).output_dir / "critic"
    saved = (ValueHead if share_trunk else AutoModelForSequenceClassification).from_pretrained(
        folder
    )

    algorithm = PPO(tiny.make_model(), critic_model=str(folder))

    assert torch.equal(tiny.flat_weights(algorithm.critic), tiny.flat_weights(saved))
    assert algorithm.compute_loss(tiny.grouped_rows())["value"] != 0
    overrides = {"algorithm.critic_model": folder, "train.output_dir": tmp_path / "next"}
    assert thinkrl.train(config, overrides).metrics[1]["value"] != 0
    with pytest.raises(InputError, match="contradicts share_trunk"):
        PPO(tiny.make_model(), critic_model=str(folder), share_trunk=not share_trunk)


def test_a_critic_can_be_given_as_a_model():
    critic = make_classifier()
    before = tiny.flat_weights(critic)
    PPO(tiny.make_model(), critic=critic).training_step(tiny.grouped_rows())
    assert not torch.equal(tiny.flat_weights(critic), before)


def test_impossible_critics_are_refused(tmp_path):
    ValueHead(7).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="another size"):
        PPO(tiny.make_model(), critic_model=str(tmp_path))
    with pytest.raises(InputError, match="num_labels=1"):
        PPO(tiny.make_model(), critic=tiny.make_model())
    with pytest.raises(InputError, match="needs a causal language model"):
        PPO(TablePolicy(torch.ones(1, 1)))


@pytest.mark.usefixtures("no_model_loading")
def test_a_critic_with_another_tokenizer_is_refused_before_any_model_loads(config, tmp_path):
    folder = tiny.save_model(tmp_path / "critic", tokenizer=tiny.make_tokenizer(reverse=True))
    with pytest.raises(InputError, match="another tokenizer"):
        thinkrl.train(config, {"algorithm": {"name": "ppo", "critic_model": str(folder)}})


@pytest.mark.usefixtures("no_model_loading")
def test_a_classifier_is_refused_as_the_policy_and_as_a_critic_with_several_classes(
    config, tmp_path
):
    folder = str(tiny.save_model(tmp_path / "judge", auto_class=AutoModelForSequenceClassification))
    with pytest.raises(InputError, match="cannot generate"):
        thinkrl.train(config, {"model.name": folder})
    with pytest.raises(InputError, match="several classes"):
        thinkrl.train(config, {"algorithm": {"name": "ppo", "critic_model": folder}})


def test_vapos_warm_up_always_leaves_steps_for_the_policy():
    def warmup(*overrides):
        config = thinkrl.load_config({"model": "a/b", "algorithm": "vapo"}, overrides)
        return config.algorithm.critic_warmup_steps

    assert (warmup("train.steps=16"), warmup("train.steps=1000")) == (4, 50)
    with pytest.raises(InputError, match="never be updated in 16 steps"):
        warmup("train.steps=16", "algorithm.critic_warmup_steps=16")
