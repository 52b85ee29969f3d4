"""Reward models, PRMs and critics from any decoder, with or without a stock classifier."""

import pytest
import torch

import thinkrl
from tests import published, tiny
from tests.test_models.cases import few
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy, ModelConfig, ModelSource, ScalarPolicy
from thinkrl.peft import load_for_training

WITHOUT_A_CLASSIFIER = ["qwen3_5_moe_text", "gemma4_text", "granitemoehybrid", "lfm2"]
TOWERS = ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3", "llama4"]
ROW = Batch.from_mapping(
    {
        "input_ids": published.TOKENS,
        "attention_mask": torch.ones_like(published.TOKENS),
        "loss_mask": published.TOKENS > 4,
    }
)


def rewards(rows, model, out):
    scored = thinkrl.score(rows, {"name": "reward_model", "model": str(model)}, out=str(out))
    return [row["reward"] for row in scored]


@pytest.mark.parametrize(
    "kind", few([*WITHOUT_A_CLASSIFIER, *TOWERS], "granitemoehybrid", "qwen3_5", "gemma4", "llama4")
)
@torch.no_grad()
def test_a_score_reads_the_states_that_the_language_models_head_reads(checkpoint, kind):
    model, states = published.load_as_published(checkpoint(kind)), []
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
        published.logits_of(model)
    source = ModelSource.open(ModelConfig(name=str(checkpoint(kind)), device="cpu"))
    loaded = ScalarPolicy(load_for_training(source, "scalar"))
    for policy in (loaded, ScalarPolicy.from_trunk_of(CausalPolicy(model))):
        # Llama 4 attends in chunks.
        assert (policy.obstacle is None) == (kind != "llama4")
        policy.transformer.score.weight.copy_(direction := torch.linspace(-1, 1, 32))
        scores = policy.score(ROW, ("rewards",)).rewards
        torch.testing.assert_close(scores[0, 1:], states[0][0, 1:] @ direction, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        pytest.param("gemma4", None, marks=pytest.mark.exhaustive),
        ("gemma4", {}),
        pytest.param("qwen3_5", {}, marks=pytest.mark.exhaustive),
        ("lfm2", None),
    ],
)
def test_a_reward_model_scores_exports_and_starts_a_critic(
    checkpoint, train, rows, tmp_path, kind, adapter
):
    run = train(checkpoint(kind), "reward_model", peft=adapter)
    thinkrl.export(run, tmp_path / "merged")
    trained = rewards(rows, run / "model", tmp_path / "a.jsonl")
    assert len(set(trained)) == 4
    exported = rewards(rows, tmp_path / "merged", tmp_path / "b.jsonl")
    assert exported == pytest.approx(trained, abs=1e-4)
    critic = {"algorithm.critic_model": str(tmp_path / "merged")}
    metrics = tiny.read_jsonl(train(checkpoint(kind), "ppo", critic) / "metrics.jsonl")
    assert metrics[-1]["critic/grad_norm"] > 0


def test_a_prm_trains_from_a_checkpoint_with_a_tower(checkpoint, train, tmp_path):
    row = {"prompt": "1+1+1=", "completions": ["2", "4"], "labels": [True, False]}
    data = {"train": str(tiny.write_jsonl(tmp_path / "steps.jsonl", [row] * 2)), "eval": None}
    run = train(checkpoint("gemma4"), "prm", data=data)
    assert published.tensors_of(run / "model")["score.weight"].any()
