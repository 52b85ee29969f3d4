"""Whole runs with images, and the commands around them."""

import json
import math
import os
from itertools import product
from pathlib import Path

import datasets
import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

import thinkrl
from tests import tiny
from tests.devices import on_each_device
from tests.test_engine import jobs
from tests.test_models.test_vision.models import answer_logprobs, picture, png
from thinkrl.engine.ranks import ALONE
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.training.job import Job


@pytest.fixture
def run(saved, tmp_path):
    """Gives a config whose rows have the same text: only the picture tells the right digit."""
    folder = tmp_path / "data"
    folder.mkdir()
    rows = [{"prompt": "so?", "completion": "0", "chosen": "0", "rejected": "1", "label": True}]
    for digit in (1, 2):
        (folder / f"{digit}.png").write_bytes(png(digit))
        answers = {"completion": str(digit), "chosen": str(digit), "rejected": str(3 - digit)}
        rows.append({**rows[0], "image": f"{digit}.png", **answers})
    file = str(tiny.write_jsonl(folder / "rows.jsonl", rows))

    def make(algorithm, kind="llava", steps=2, **vision):
        config = {
            "model": {"name": str(saved(kind)), "device": "cpu", "vision": vision},
            "algorithm": {"name": algorithm, "learning_rate": 1e-2},
            "data": {"train": file, "eval": file, "shuffle": False},
            "train": {"steps": steps, "eval_every": steps, "output_dir": str(tmp_path / "run")},
        }
        if algorithm != "grpo":
            return config | {"train": {**config["train"], "batch_size": 3}}
        rollout = {"prompts_per_step": 3, "samples_per_prompt": 4, "max_new_tokens": 4}
        return config | {"rollout": rollout, "rewards": ["tests.tiny:share_of_digits"]}

    return make


def train(config, **overrides):
    thinkrl.train(config, overrides, progress=False)
    folder = overrides.get("train.output_dir", config["train"]["output_dir"])
    return tiny.read_jsonl(Path(folder, "metrics.jsonl"))


def test_sft_learns_to_answer_from_the_picture(run, cli, tmp_path):
    train(run("sft", steps=25))
    common = ("generate", "--model", "run/model", "rollout={temperature: 0, max_new_tokens: 4}")
    assert cli(*common, "--data", "data/rows.jsonl", "--out", "out.jsonl")[0] == 0
    assert [row["completion"] for row in tiny.read_jsonl(tmp_path / "out.jsonl")] == list("012")
    assert cli(*common, "--prompt", "so?", "--image", "data/2.png")[:2] == (0, "2\n")
    reward = ("--reward", "tests.tiny:share_of_digits")
    assert cli("score", "--data", "out.jsonl", *reward, "--out", "scored.jsonl")[0] == 0


def test_dpo_keeps_the_reference_scores_of_two_pictures_apart(run, tmp_path):
    """Each pair is the other's reverse, so no policy that is blind to the images wins both."""
    metrics = train(run("dpo", steps=12), **{"peft.method": "lora"})
    assert metrics[0]["eval/loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert metrics[-1]["eval/accuracy"] == 1


def test_a_saved_data_set_of_pictures_trains(run, tmp_path):
    rows = {"prompt": ["so?"] * 2, "completion": ["1", "2"], "images": [[png(1)], [png(2)]]}
    table = datasets.Dataset.from_dict(rows).cast_column("images", datasets.List(datasets.Image()))
    table.save_to_disk(tmp_path / "table")
    config = run("sft", steps=1)
    tiny.write_jsonl(tmp_path / "data/two.jsonl", tiny.read_jsonl(tmp_path / "data/rows.jsonl")[1:])
    losses = [
        train(config, **{"data.eval": str(tmp_path / name), "train.output_dir": f"{tmp_path}/{i}"})
        for i, name in enumerate(("table", "data/two.jsonl"))
    ]
    assert losses[0][0]["eval/loss"] == losses[1][0]["eval/loss"]


def test_kto_takes_images(run):
    assert train(run("kto", steps=1))[1]["loss"] == pytest.approx(0.5, abs=1e-4)


@on_each_device
def test_grpo_trains_an_adapter_that_exports_with_its_processor(run, saved, cli, tmp_path, device):
    options = {"image_options": {"do_image_splitting": False}, "tower": "trained"}
    config = run("grpo", "idefics3", **options) | {"peft": {"method": "lora", "r": 2}}
    config["model"] |= {"device": device, "dtype": "auto"}
    metrics = train(config, **{"algorithm.kl_coef": 0.1})
    assert metrics[1]["grad_norm"] > 0
    samples = (tmp_path / "run/samples.jsonl").read_text().splitlines()
    assert max(map(len, samples)) < 500

    assert cli("export", "run", "--out", "merged")[0] == 0
    processor = AutoProcessor.from_pretrained(tmp_path / "merged")
    assert processor.image_processor.do_image_splitting is False

    def logprobs(model):
        return answer_logprobs(model, processor, "so?", [picture(1)], [10, 11])

    base = AutoModelForImageTextToText.from_pretrained(saved("idefics3"))
    before = logprobs(base)
    trained = logprobs(PeftModel.from_pretrained(base, tmp_path / "run/model", torch_device="cpu"))
    merged = logprobs(AutoModelForImageTextToText.from_pretrained(tmp_path / "merged"))
    torch.testing.assert_close(merged, trained, atol=1e-4, rtol=0)
    assert (merged - before).abs().max() > 1e-3

    config["model"] = {"name": "merged", "device": device}
    (tmp_path / "eval.yaml").write_text(yaml.safe_dump(config))
    assert cli("eval", "--config", "eval.yaml", "--out", "eval")[0] == 0
    rows = tiny.read_jsonl(tmp_path / "eval/rows.jsonl")
    lengths = [row["samples"][0]["prompt_tokens"] for row in rows]
    # Four placeholders, and three tokens around them.
    assert lengths == [lengths[0], lengths[0] + 7, lengths[0] + 7]
    assert len(json.dumps(rows[1]["columns"])) < 400


def test_a_checkpoint_that_also_loads_for_text_takes_images_only_if_asked(run, saved, tmp_path):
    def family_of(folder):
        return ModelSource.open(ModelConfig(name=str(folder), device="cpu")).family.name

    assert family_of(saved("gemma3")) == "causal"
    config = run("grpo", "gemma3", steps=1)
    with pytest.raises(thinkrl.InputError, match=r"line 2: .*model\.vision"):
        train(config, **{"model.vision": None})
    assert train(config)[1]["grad_norm"] > 0
    train(config, **{"peft.method": "lora", "train.output_dir": str(tmp_path / "lora")})
    assert [family_of(tmp_path / name / "model") for name in ("run", "lora")] == ["vision"] * 2


def test_without_a_vision_section_images_are_taken_unless_the_run_rules_them_out(run, tmp_path):
    config = run("grpo", steps=1)
    del config["model"]["vision"]
    assert train(config)[1]["grad_norm"] > 0
    ppo = {"algorithm.name": "ppo", "train.output_dir": str(tmp_path / "ppo")}
    with pytest.raises(thinkrl.InputError, match=r"line 2: it has images.*model\.vision"):
        train(config, **ppo)
    assert train(config, **ppo, **{"data.columns": {"image": None}})[1]["critic/grad_norm"] > 0
    assert (
        AutoProcessor.from_pretrained(tmp_path / "ppo/model").image_processor.crop_size.width == 16
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"algorithm.name": "ppo"}, "critic would not see the images"),
        ({"rollout.sampler": "vllm"}, "images are not sent"),
        ({"rollout.environment": "calculator"}, "turns carry no images"),
        ({"rollout.tree_width": 2, "algorithm.advantage": "siblings"}, "branches carry no images"),
        ({"rollout.thinking_budget": 2}, "written without the images"),
        ({"step_scorer": "equations"}, "step scorer would not see the images"),
        ({"peft.method": "prefix_tuning"}, "Use lora"),
        ({"data.chat": False}, "need the chat template"),
        ({"model.chat_template": "{{ messages }}"}, "does not write <image>"),
        ({"model.vision.image_options.do_resise": False}, "Did you mean 'do_resize'"),
        ({"model.vision.image_options.do_resize": "no"}, "model.vision.image_options"),
        ({"model.vision.tower": "trained", "model.vision.cache_mb": 1}, "no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_loading(run, no_model_loading, overrides, message):
    with pytest.raises(thinkrl.InputError, match=message):
        train(run("grpo"), **overrides)


def test_a_text_model_has_no_vision_section(config, no_model_loading):
    with pytest.raises(thinkrl.InputError, match=r"model\.vision has no effect"):
        train(config, **{"model.vision.tower": "trained"})


def test_a_reward_model_is_refused_as_it_would_not_see_the_images(run, no_model_loading):
    with pytest.raises(thinkrl.InputError, match="reward model would not see the images"):
        train(run("reward_model"))


@pytest.mark.parametrize("asker", ["config", "launcher"])
def test_deepspeed_is_refused_as_a_rank_without_images_would_hang_it(
    run, no_model_loading, monkeypatch, asker
):
    monkeypatch.setattr(Job, "join", lambda config: Job(ALONE, "deepspeed"))
    with pytest.raises(thinkrl.InputError, match=r"=deepspeed .* skip passes of the vision tower"):
        train(run("grpo"), **{"train.distributed": "deepspeed" if asker == "config" else "auto"})


def test_one_process_finds_that_dividing_the_layers_would_be_refused(run, no_model_loading):
    (fault,) = thinkrl.check(run("grpo"), {"train.tensor_parallel": 2}).faults
    assert "can be sharded, but not divided" in fault.text


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.exhaustive
def test_a_rank_without_images_keeps_up(run, tmp_path, subtests):
    """Of each step's two prompts, the first rank gets the one without an image."""
    # Gemma 3 takes the plain path, which runs the layers once for each row with an image.
    cases = [("grpo", "llava", "trained", "fsdp"), ("grpo", "gemma3", "adapted", "fsdp")]
    if os.environ.get("THINKRL_TEST_ALL"):
        sizes = ("grpo", "dpo"), ("llava", "idefics3", "gemma3"), ("trained", "adapted", "frozen")
        cases = list(product(*sizes, ("ddp", "fsdp")))
    runs = {}
    for algorithm, kind, tower, strategy in cases:
        config = run(algorithm, kind, steps=1, tower=tower.replace("adapted", "trained"))
        config |= {"peft": {"method": "lora", "r": 2}} if tower == "adapted" else {}
        config["algorithm"]["adam_eps"] = 1e-3
        config.get("rollout", {})["prompts_per_step"] = 2
        name = f"{algorithm}-{kind}-{tower}-{strategy}"
        train(config, **{"train.output_dir": tmp_path / f"{name}-alone"})
        overrides = {"train.distributed": strategy, "train.output_dir": tmp_path / name}
        runs[name] = {"config": config, "overrides": overrides, "resume": False}

    ranks = jobs.run_plan(tmp_path, runs)

    for name in runs:
        with subtests.test(name):
            assert [facts[name].get("error") for facts in ranks] == [None, None]
            jobs.assert_same_run(tmp_path / name, tmp_path / f"{name}-alone")
