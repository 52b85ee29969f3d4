"""Checkpoints that hold a tower beside their language model, used for text."""

import json
import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf

import thinkrl
from tests import published, tiny
from tests.published import is_in_tower, load_as_published, logits_of, tensors_of
from tests.test_engine import jobs
from tests.test_integration.servers import KEY, settings
from tests.test_integration.stand_in import StandIn
from tests.test_models.cases import few
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.training.saving.checkpoint_files import load_checkpoint


def assert_only_the_language_model_moved(saved, base):
    load_as_published(saved)
    before, after = tensors_of(base), tensors_of(saved)
    assert before.keys() == after.keys()
    moved = [name for name in before if not torch.equal(before[name], after[name])]
    assert moved
    assert any(map(is_in_tower, before))
    assert not any(map(is_in_tower, moved))
    for name, content in published.PROCESSOR_FILES.items():
        assert json.loads((saved / name).read_text()) == content


@pytest.mark.parametrize("kind", few(published.WITH_TOWER, "qwen3_5", "gemma3", "llava"))
def test_ppo_trains_the_language_model_and_saves_the_whole_checkpoint(checkpoint, train, kind):
    run = train(checkpoint(kind), "ppo", {"train.save_every": 1})
    assert_only_the_language_model_moved(run / "model", checkpoint(kind))
    state = load_checkpoint(run / "checkpoints/step-000001")["algorithm"]["engine"]
    assert not any(map(is_in_tower, [*state["optimizer"], *tensors_of(run / "critic")]))


@pytest.mark.parametrize("kind", few(["qwen3_5", "gemma4", "mistral3"], "qwen3_5"))
def test_an_adapter_acts_on_the_checkpoints_own_class(checkpoint, train, tmp_path, kind):
    base, run = checkpoint(kind), train(checkpoint(kind), peft={"r": 2})
    adapted = peft.PeftModel.from_pretrained(
        load_as_published(base), run / "model", strict_adapter_check="error"
    )
    assert not any(is_in_tower(name) for name, _ in adapted.named_parameters() if "lora" in name)
    assert (logits_of(adapted) - logits_of(load_as_published(base))).abs().max() > 0.01
    assert (run / "model/processor_config.json").is_file()

    thinkrl.export(run, tmp_path / "merged")
    assert_only_the_language_model_moved(tmp_path / "merged", base)
    merged = load_as_published(tmp_path / "merged")
    torch.testing.assert_close(logits_of(merged), logits_of(adapted), atol=1e-4, rtol=0)
    assert "thinkrl_takes_images" not in merged.config.to_dict()


def test_qlora_does_not_round_the_tower(checkpoint, train, tmp_path):
    thinkrl.export(train(checkpoint("gemma3"), peft={"method": "qlora"}), tmp_path / "merged")
    assert_only_the_language_model_moved(tmp_path / "merged", checkpoint("gemma3"))


def test_a_programs_own_model_shares_its_tower_with_the_reference(checkpoint):
    model = load_as_published(checkpoint("gemma3"))
    policy = ALGORITHM_REGISTRY["dpo"](model).policy
    own = {weight.data_ptr() for weight in model.parameters()}
    for name, weight in policy.frozen_copy().named_parameters():
        assert (weight.data_ptr() in own) == is_in_tower(name)


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4"])
def test_p_tuning_samples_what_it_then_scores(checkpoint, train, kind):
    run = train(checkpoint(kind), "grpo", {"train.steps": 2}, peft={"method": "p_tuning"})
    gaps = [line["mismatch_gap"] for line in tiny.read_jsonl(run / "metrics.jsonl")[-2:]]
    assert max(gaps) < 1e-4


def test_virtual_tokens_are_refused_by_a_model_that_cannot_take_them(checkpoint, train):
    with pytest.raises(thinkrl.InputError, match=r"cannot take .* virtual tokens.*Use lora"):
        train(checkpoint("qwen3_5"), peft={"method": "prefix_tuning"})


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    folder = published.save_checkpoint(tmp_path, "mistral3")
    (folder / "chat_template.jinja").unlink()
    template = "{% for m in messages %}x{{ m.content }}y{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (episode,) = thinkrl.generate(
        {"model": str(folder), "rollout": {"max_new_tokens": 1}}, prompts=["1"]
    )
    assert tiny.make_tokenizer().decode(episode.task.prompt_ids, True) == "x1y"


def test_a_checkpoint_whose_tower_was_stripped_loads_as_the_class_it_names(
    checkpoint, train, tmp_path
):
    hf.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3_5")).save_pretrained(tmp_path / "lm")
    tiny.make_tokenizer().save_pretrained(tmp_path / "lm")
    whole = hf.AutoConfig.from_pretrained(checkpoint("qwen3_5"))
    whole.architectures = ["Qwen3_5ForCausalLM"]
    whole.save_pretrained(tmp_path / "lm")
    assert type(load_as_published(train(tmp_path / "lm") / "model")) is hf.Qwen3_5ForCausalLM


@pytest.mark.parametrize(("kind", "adapter"), [("qwen3_5", {}), ("gemma3", None)])
def test_a_server_is_sent_the_published_names(checkpoint, train, monkeypatch, kind, adapter):
    """The stand-in refuses a name that the checkpoint lacks, and breaks if one is left out."""
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with StandIn(checkpoint(kind), key=KEY) as server:
        rollout = {"rollout.sampler": "vllm", "rollout.vllm": settings(server).model_dump()}
        run = train(checkpoint(kind), "grpo", {**rollout, "train.steps": 2}, peft=adapter)
    first, second = tiny.read_jsonl(run / "metrics.jsonl")[-2:]
    assert first["grad_norm"] > 0
    assert second["sync/max_gap"] < 1e-3


@pytest.mark.slow
@pytest.mark.integration
def test_no_image_library_is_needed(checkpoint, describe):
    configs = [describe(checkpoint(kind), "grpo") for kind in ("mistral3", "gemma4")]
    program = (
        "import sys; sys.modules.update(PIL=None, torchvision=None); import thinkrl\n"
        f"for config in {configs}: thinkrl.train(config, progress=False)"
    )
    environment = {**os.environ, "PYTHONPATH": str(jobs.ROOT)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.integration
def test_every_strategy_trains_as_one_process_does(checkpoint, describe, tmp_path):
    runs, alone = {}, {}
    for kind, algorithm in (("mistral3", "ppo"), ("gemma4", "dpo"), ("qwen3_5", "reward_model")):
        config = describe(checkpoint(kind), algorithm)
        config["algorithm"]["adam_eps"] = 1e-3
        expected = thinkrl.train(config, progress=False).output_dir
        for name, strategy in jobs.STRATEGIES.items():
            folder = tmp_path / f"{kind}-{name}"
            overrides = {**strategy, "train.output_dir": folder}
            runs[folder.name] = {"config": config, "overrides": overrides, "resume": False}
            alone[folder] = expected
    for facts in jobs.run_plan(tmp_path, runs):
        assert {name: run["error"] for name, run in facts.items() if run.get("error")} == {}
    for folder, expected in alone.items():
        jobs.assert_same_run(folder, expected)
