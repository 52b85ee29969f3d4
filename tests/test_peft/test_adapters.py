import json
import math
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import thinkrl
from tests import tiny
from tests.test_models.cases import few
from thinkrl import InputError, ThinkRLError
from thinkrl.data import Batch
from thinkrl.models import CausalPolicy
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import load_for_inference, load_for_training
from thinkrl.peft.config import PeftConfig
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.sampling import LocalSampler, Request, SamplingParams
from thinkrl.training.trainer import Trainer

MERGEABLE = ["lora", "qlora", "dora", "adalora", "ia3"]
METHODS = [*MERGEABLE, "prefix_tuning", "p_tuning"]
ROWS = Batch.from_mapping(tiny.grouped_rows())
GREEDY = {"rollout.temperature": 0, "rollout.max_new_tokens": 2}


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    """bitsandbytes quantises in blocks of 64."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}
    return tiny.save_model(tmp_path_factory.mktemp("base"), **sizes)


def open_source(folder):
    return ModelSource.open(ModelConfig(name=str(folder), device="cpu"))


def make_adapted(model_dir, method):
    """An adapter that has moved, as in the middle of a run."""
    torch.manual_seed(0)
    model = load_for_training(
        open_source(model_dir), "language", PeftConfig(method=method), num_updates=10
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return model


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=ROWS["input_ids"]).logits


@pytest.mark.parametrize("method", METHODS)
def test_scores_gradients_and_samples_are_those_of_pefts_own_forward_pass(model_dir, method):
    model = make_adapted(model_dir, method)
    policy = CausalPolicy(model, activation_checkpointing=method != "prefix_tuning")
    params = SamplingParams(max_new_tokens=6, temperature=0.7)
    requests = [Request(p, params, seed) for seed, p in enumerate([(5, 6), (5, 7), (5, 6, 8, 9)])]
    traces = LocalSampler(policy, tiny.make_tokenizer()).sample(requests)
    batch = Batch.from_traces(traces, temperature=torch.full((3,), 0.7))

    logprobs = policy.score(batch).logprobs

    assert (policy.obstacle is None) == (method in MERGEABLE)
    expected = tiny.score_one_by_one(model, batch, 0.7)[0]
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(batch["sampler_logprobs"], expected, atol=1e-4, rtol=0)
    tiny.assert_same_direction(*(tiny.gradient_of(x.sum(), model) for x in (logprobs, expected)))


@pytest.mark.parametrize("method", few(METHODS, "lora", "qlora", "prefix_tuning"))
def test_the_reference_is_the_starting_policy_and_shares_the_base(model_dir, method):
    model = make_adapted(model_dir, method)
    algorithm = ALGORITHM_REGISTRY["dpo"](model, learning_rate=1e-2)
    start = algorithm.logprobs(ROWS)

    assert algorithm.training_step(ROWS)["loss"] == pytest.approx(math.log(2), abs=1e-5)

    assert torch.equal(algorithm.reference_logprobs(ROWS), start)
    assert not torch.allclose(algorithm.logprobs(ROWS), start)
    own = {weight.data_ptr() for weight in model.parameters()}
    copied = [w for w in algorithm.policy.frozen_copy().parameters() if w.data_ptr() not in own]
    assert len(copied) == sum(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("method", few(METHODS, "qlora", "adalora", "prefix_tuning"))
def test_each_method_trains_resumes_reloads_and_exports(config, tmp_path, monkeypatch, method):
    config |= {"peft": {"method": method}}
    config["train"]["steps"], config["algorithm"]["learning_rate"] = 6, 1e-2
    policies, step = [], Trainer._train_step

    def watched_step(self, number):
        policies.append(self._algorithm.policy)
        if len(policies) == 10:
            raise KeyboardInterrupt
        return step(self, number)

    monkeypatch.setattr(Trainer, "_train_step", watched_step)
    whole = thinkrl.train(config, {"train.output_dir": tmp_path / "whole"})
    with pytest.raises(KeyboardInterrupt):
        thinkrl.train(config)
    resumed = thinkrl.train(config, resume=True)

    assert whole.metrics[1]["kl"] == 0 < whole.metrics[-1]["kl"]
    assert tiny.without_times(resumed.metrics) == tiny.without_times(whole.metrics)
    trained = logits_of(policies[0].model)
    reloaded = load_for_inference(open_source(resumed.model_dir))
    torch.testing.assert_close(logits_of(reloaded), trained, atol=1e-4, rtol=0)
    if method not in MERGEABLE:
        with pytest.raises(InputError, match="cannot be merged"):
            thinkrl.export(resumed.output_dir, tmp_path / "merged")
        return
    assert thinkrl.export(resumed.output_dir, tmp_path / "merged").from_base > 1e-2
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits_of(merged), trained, atol=1e-3, rtol=0)


def test_adalora_ends_at_its_budget_after_a_warm_up_and_in_a_run_made_longer(config):
    config["peft"] = {"method": "adalora", "r": 2}
    config["algorithm"] |= {"name": "vapo", "critic_warmup_steps": 3}
    thinkrl.train(config, {"train.steps": 6})
    result = thinkrl.train(config, {"train.steps": 10}, resume=True)
    kept = json.loads((result.model_dir / "adapter_config.json").read_text())["rank_pattern"]
    assert {len(directions) for directions in kept.values()} == {3}
    assert sum(map(sum, kept.values())) == 2 * len(kept)


def test_training_goes_on_from_a_saved_adapter(config, model_dir, tmp_path):
    make_adapted(model_dir, "lora").save_pretrained(tmp_path / "sft")
    config["model"]["name"] = str(tmp_path / "sft")
    with pytest.raises(InputError, match=r"peft\.r is 4.*thinkrl export"):
        thinkrl.train(config, {"peft.r": 4})

    result = thinkrl.train(config, {"peft.method": "lora", "algorithm.learning_rate": 1e-5})

    assert result.metrics[1]["kl"] == 0
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    trained = logits_of(peft.PeftModel.from_pretrained(base, result.model_dir))
    assert 0 < (trained - logits_of(make_adapted(model_dir, "lora"))).abs().max() < 0.2


def test_an_adapter_remembers_the_revision_of_its_base(config):
    result = thinkrl.train(config, {"peft": {}, "model.revision": "v2"})
    assert open_source(result.model_dir).settings.revision == "v2"


def test_under_an_adapter_ppos_critic_is_a_head_unless_a_model_is_named(config, model_dir):
    config |= {"peft": {}, "algorithm": {"name": "ppo"}}
    with pytest.raises(InputError, match="separate critic needs"):
        thinkrl.train(config, {"algorithm.share_trunk": False})
    assert (thinkrl.train(config).output_dir / "critic/value_head.safetensors").is_file()
    algorithm = ALGORITHM_REGISTRY["ppo"](
        make_adapted(model_dir, "lora"), critic_model=str(model_dir)
    )
    assert algorithm.training_step(ROWS)["critic/grad_norm"] > 0


def test_a_reward_model_trains_under_an_adapter_and_exports(config, tmp_path):
    del config["rollout"], config["rewards"]
    config |= {
        "peft": {},
        "data": {"train": {"path": "builtin:arithmetic_pairs", "limit": 20}, "eval": None},
    }
    result = thinkrl.train(config, {"algorithm.name": "reward_model"})
    thinkrl.export(result.output_dir, tmp_path / "merged")
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert merged.score.weight.abs().sum() > 0


def test_an_export_that_differs_from_the_policy_is_not_written(config, tmp_path, monkeypatch):
    run = thinkrl.train(config, {"peft": {}}).output_dir
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *_: torch.zeros(()))
    with pytest.raises(ThinkRLError, match="nothing was written"):
        thinkrl.export(run, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
    with pytest.raises(InputError, match="not an empty folder"):
        thinkrl.export(run, run)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"peft.method": "ia3", "model.special_tokens": ["<x>"]}, "would never be trained"),
        ({"peft.method": "prefix_tuning", "train.activation_checkpointing": True}, "does not work"),
        ({"peft": {"method": "p_tuning", "num_virtual_tokens": 120}}, "too long"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_what_cannot_work_is_refused_before_the_model_loads(config, overrides, message):
    with pytest.raises(InputError, match=message):
        thinkrl.train(config, overrides)
    assert not Path(config["train"]["output_dir"]).exists()


def test_quantising_the_base_leaves_the_estimate_of_activations_as_it_is(model_dir):
    pytest.importorskip("bitsandbytes")
    source = ModelSource.open(ModelConfig(name=str(model_dir), device="cpu"))
    lora, qlora = (
        CausalPolicy(load_for_training(source, config=PeftConfig(method=method))).activation_bytes
        for method in ("lora", "qlora")
    )
    assert lora == qlora


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("whole", [None, ["embed_tokens", "lm_head"]])
def test_new_tokens_are_learnt_under_lora_and_exported(whole, is_tied, config, tmp_path):
    del config["rollout"], config["rewards"]
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=is_tied)
    config |= {
        "model": {"name": base, "special_tokens": ["<x>"]},
        "algorithm": {"name": "sft", "learning_rate": 3e-2},
        "peft": {"r": 2, "target_modules": "q_proj", "modules_to_save": whole},
        "data": {"train": [{"prompt": "1+1=", "completion": "<x>"}] * 8, "eval": None},
    }
    run = thinkrl.train(config, {"train.steps": 25, "train.save_every": None}).output_dir
    thinkrl.export(run, tmp_path / "merged")

    for model in (run, tmp_path / "merged"):
        (episode,) = thinkrl.generate(None, GREEDY, model=model, prompts=["1+1="])
        assert episode.completion.startswith("<x>")
    old, new = (
        AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings().weight
        for folder in (base, tmp_path / "merged")
    )
    assert torch.equal(old, new[: len(old)]) == (whole is None)


def test_a_reward_model_and_a_critic_start_from_a_language_adapter(config, model_dir, tmp_path):
    adapted = make_adapted(model_dir, "lora")
    adapted.save_pretrained(sft := tmp_path / "sft")
    critic = {"algorithm": {"name": "ppo", "critic_model": str(sft)}, "train.steps": 1}
    assert thinkrl.train(config, critic).metrics[-1]["critic/grad_norm"] > 0

    del config["rollout"], config["rewards"]
    config |= {"model": str(sft), "algorithm": {"name": "reward_model", "learning_rate": 1e-6}}
    config["data"] = {"train": {"path": "builtin:arithmetic_pairs", "limit": 20}, "eval": None}
    run = thinkrl.train(config, {"train.output_dir": tmp_path / "rm"}).output_dir
    thinkrl.export(run, tmp_path / "merged")
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert merged.score.weight.abs().sum() > 0
    trunks = (merged.model, adapted.eval().get_base_model().model)
    states = (trunk(input_ids=torch.tensor([[4, 9, 5]])).last_hidden_state for trunk in trunks)
    torch.testing.assert_close(*states, atol=1e-2, rtol=0)


@pytest.mark.parametrize("change", [{"use_rslora": True}, {"options": {"lora_bias": True}}])
def test_a_resume_refuses_a_key_that_the_run_did_not_store(change, config):
    thinkrl.train(config, {"peft": {}, "train.steps": 1})
    with pytest.raises(InputError, match=f"Cannot resume.*peft.{next(iter(change))} was None"):
        thinkrl.train(config, {"peft": change}, resume=True)
