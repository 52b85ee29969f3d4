"""Faults in the loss that other RL trainers have had, where no test of a part covers them."""

import math

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import thinkrl
from tests import tiny
from thinkrl.algorithms.advantages import group_advantages
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.registry import ALGORITHM_REGISTRY


@pytest.mark.parametrize("scale", ["group_std", "batch_std"])
def test_one_reward_apart_from_equal_ones_gives_bounded_advantages(scale):
    """Leaving out the 0 leaves seven equal rewards, whose spread is rounding alone."""
    rewards = torch.tensor([0.35] * 7 + [0])
    advantages = group_advantages(rewards, torch.zeros(8), baseline="leave_one_out", scale=scale)
    spread = 0.35 / math.sqrt(8)
    assert advantages.tolist() == pytest.approx([0.05 / spread] * 7 + [-0.35 / spread], rel=1e-4)


@pytest.mark.parametrize(
    "name", ["grpo", "dr_grpo", "gspo", "cispo", "rloo", "reinforce_pp", "reinforce_pp_baseline"]
)
def test_equal_fractional_rewards_give_no_advantage_under_any_baseline(name):
    rows = {**tiny.grouped_rows(), "rewards": [0.35] * 11 + [None]}
    advantages = ALGORITHM_REGISTRY[name](tiny.make_model()).prepare(rows)["advantages"]
    assert not advantages.any()


def test_junk_in_the_padding_of_any_logprobs_reaches_no_metric():
    rows = tiny.grouped_rows()
    logprobs = tiny.score_one_by_one(tiny.make_model(), rows)[0].detach()
    junk = logprobs.masked_fill(rows["loss_mask"] == 0, -1e10)
    columns = {"old_logprobs": junk, "ref_logprobs": junk + 0.2, "sampler_logprobs": junk - 0.1}

    metrics = ALGORITHM_REGISTRY["grpo"](tiny.make_model()).training_step({**rows, **columns})

    assert all(map(math.isfinite, metrics.values()))
    assert metrics["kl"] == pytest.approx(math.exp(0.2) - 1 - 0.2, rel=1e-3)
    assert metrics["mismatch_gap"] == pytest.approx(0.1, rel=1e-3)


def test_an_adapters_dropout_is_off_while_scoring():
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    model, rows = peft.get_peft_model(tiny.make_model(), lora).train(), tiny.grouped_rows()
    assert not torch.equal(*(model(rows["input_ids"]).logits for _ in range(2)))
    algorithm = ALGORITHM_REGISTRY["grpo"](model)
    assert torch.equal(
        algorithm.logprobs(rows := algorithm.prepare(rows)), algorithm.logprobs(rows)
    )
    assert algorithm.compute_loss(rows)["kl"] == 0


def test_the_ratio_is_one_under_temperature_and_top_k_in_a_whole_run(config):
    overrides = {"rollout.temperature": 0.5, "rollout.top_k": 2, "train.steps": 2}
    config["rewards"] = [lambda completion: sum(map(ord, completion))]
    steps = thinkrl.train(config, overrides, progress=False).metrics[1:]
    assert max(line["mismatch_gap"] for line in steps) < 1e-5


def test_the_reference_is_the_sft_adapter_also_after_a_resume(config, model_dir, tmp_path):
    """At a learning rate of 0 the policy stays the SFT model, so any KL is the reference's."""
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), lora)
    adapted.save_pretrained(tmp_path / "sft")
    config["model"]["name"] = str(tmp_path / "sft")
    config["algorithm"] |= {"learning_rate": 0, "kl_coef": 0.1}

    thinkrl.train(config, {"train.steps": 1}, progress=False)
    result = thinkrl.train(config, {"train.steps": 2}, resume=True, progress=False)

    assert [line["kl"] for line in result.metrics[1:]] == [0, 0]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_an_update_never_holds_the_logits_of_the_batch():
    vocab_size, shape = 150_000, (8, 64)
    rows = {
        "input_ids": torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0)),
        "loss_mask": (torch.arange(64) >= 16).expand(shape),
        "rewards": torch.arange(8.0),
        "group_ids": torch.zeros(8),
    }
    algorithm = ALGORITHM_REGISTRY["dr_grpo"](tiny.make_model(vocab_size=vocab_size))
    with LargestTensor() as largest:
        metrics = algorithm.training_step(rows)
    assert metrics["grad_norm"] > 0
    # The embeddings' gradient shows that the backward pass was watched too.
    assert 32 * vocab_size <= largest.size < 8 * 48 * vocab_size / 4


def test_a_short_row_that_is_padded_on_the_left_scores_as_it_does_alone():
    """GPT-2 learns its positions, so a shifted row would show. A rotary model hides it."""
    model, short, long = tiny.make_model("gpt2").eval(), [5, 6, 7, 8, 9], list(range(4, 36))
    rows = {
        "input_ids": [[0] * 27 + short, long],
        "attention_mask": [[0] * 27 + [1] * 5, [1] * 32],
        "loss_mask": [[0] * 30 + [1] * 2] * 2,
    }
    alone = model(torch.tensor([short])).logits[0, 2:4].log_softmax(-1)[[0, 1], short[3:]]
    for fast_path in (True, False):
        logprobs = CausalPolicy(model, fast_path=fast_path).score(rows).logprobs
        torch.testing.assert_close(logprobs[0, 3:5], alone, atol=1e-4, rtol=0)
