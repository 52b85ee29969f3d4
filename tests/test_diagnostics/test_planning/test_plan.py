"""`thinkrl plan`, from folders that hold no weights."""

import json
import subprocess
import sys
from itertools import accumulate

import pytest
import torch
import yaml
from transformers import AutoConfig

import thinkrl
from tests import tiny
from tests.test_models.test_diffusion import helpers as diffusion
from tests.test_models.test_looped import ouro
from tests.test_models.test_vision import models as vision

pytestmark = [pytest.mark.slow, pytest.mark.integration]

GIB = 2**30
WIDTH, INNER, LAYERS, VOCAB = 4096, 16384, 2, 32000
WEIGHTS = 2 * VOCAB * WIDTH + LAYERS * (4 * WIDTH**2 + 3 * WIDTH * INNER)
TOKEN_BYTES = LAYERS * 2 * WIDTH * 2


def save_config(folder):
    AutoConfig.for_model(
        "llama",
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        vocab_size=VOCAB,
        max_position_embeddings=2**17,
    ).save_pretrained(folder)
    return folder


def make_config(model, algorithm="grpo", /, **sections):
    config = {"model": {"name": str(model)}, "algorithm": {"name": algorithm}}
    config["data"] = {"train": "absent.jsonl"}
    if algorithm in ("grpo", "ppo", "rltt"):
        config["rewards"] = ["math"]
        config["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 8}
    return config | {name: config.get(name, {}) | keys for name, keys in sections.items()}


def plan_all(folder, cases):
    (path := folder / "plans.json").write_text(json.dumps(cases))
    command = [sys.executable, "-m", "tests.test_diagnostics.test_planning.worker", path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    sys.stderr.write(done.stderr)
    return json.loads(path.read_text())


@pytest.mark.exhaustive
def test_sizes_follow_the_arithmetic_of_a_large_model(tmp_path):
    model, card = save_config(tmp_path), {"gpu_memory": 80, "prompt_length": 8}
    classifier = tmp_path / "classifier"
    AutoConfig.from_pretrained(
        model, architectures=["LlamaForSequenceClassification"], num_labels=1
    ).save_pretrained(classifier)
    tiny.make_tokenizer().save_pretrained(classifier)
    lora, many = {"method": "lora"}, {"prompts_per_step": 16, "samples_per_prompt": 16}
    long = many | {"max_new_tokens": 30_000}
    colocated = {"sampler": "vllm", "vllm": {"colocate": True}}
    scored = {"rewards": [{"name": "reward_model", "model": str(classifier)}]}
    cases = {
        "full": (make_config(model, "sft", train={"max_length": 16}), card),
        "sharded": (
            make_config(model, "sft", train={"max_length": 16, "distributed": "fsdp"}),
            card | {"gpus": 8},
        ),
        "divided": (
            make_config(model, "sft", train={"max_length": 16, "tensor_parallel": 2}),
            card | {"gpus": 8},
        ),
        "lora": (make_config(model, peft=lora), card),
        "scored": (make_config(model, peft=lora) | scored, card),
        "long": (make_config(model, peft=lora, rollout=long | {"max_cache_gb": 10}), card),
        "colocated": (make_config(model, peft=lora, rollout=colocated), card),
        "served": (make_config(model, peft=lora, rollout={"sampler": "vllm"}), card),
    }

    plans = plan_all(tmp_path, cases)

    usage = {name: plan["usage"] for name, plan in plans.items()}
    assert all(own["fits"] for own in usage.values())
    # Float32 weights, their gradients and two moments; and at most a half-precision copy.
    assert 16 * WEIGHTS < usage["full"]["updating"] < 19 * WEIGHTS
    assert usage["full"]["sampling"] == usage["served"]["sampling"] == 0
    assert usage["full"]["disk"] > 12 * WEIGHTS
    assert 2 * WEIGHTS < usage["sharded"]["updating"] < 10 * WEIGHTS
    # Each rank gathers half as much.
    gathered = {name: usage[name]["updating"] - 2 * WEIGHTS for name in ("sharded", "divided")}
    assert gathered["divided"] == pytest.approx(gathered["sharded"] / 2, rel=0.2)
    # The host holds only its share of a checkpoint.
    assert usage["sharded"]["host"] == pytest.approx(12 * WEIGHTS, rel=0.01)
    assert 2 * WEIGHTS < usage["lora"]["sampling"] < 2.2 * WEIGHTS
    grown = {name: own["sampling"] - usage["lora"]["sampling"] for name, own in usage.items()}
    assert grown["scored"] == pytest.approx(2 * (WEIGHTS - VOCAB * WIDTH), rel=0.01)
    assert grown["colocated"] == pytest.approx(2 * WEIGHTS + GIB, rel=0.05)
    assert usage["colocated"]["updating"] - usage["served"]["updating"] == GIB
    assert 9 * GIB < grown["long"] < 13 * GIB
    assert usage["long"]["notes"][-1].endswith(f": {10 * GIB // (30_008 * TOKEN_BYTES)}.")


@pytest.mark.exhaustive
def test_each_kind_of_run_and_model_is_simulated(tmp_path):
    def saved(architecture):
        return tiny.save_model(tmp_path / architecture, architecture)

    diffusion.make_model().save_pretrained(tmp_path / "diffusion")
    tiny.make_tokenizer().save_pretrained(tmp_path / "diffusion")
    llama, short = saved("llama"), {"max_length": 16}
    configs = {
        "critic": make_config(llama, "ppo", peft={"method": "qlora"}),
        "pairs": make_config(llama, "dpo", train=short),
        "labelled": make_config(llama, "kto", train=short),
        "steps": make_config(llama, "prm", train=short),
        "plain path": make_config(llama, model={"fast_path": False}),
        "episodes": make_config(
            llama, rollout={"environment": "calculator", "max_turns": 2, "deterministic": False}
        ),
        "recurrent": make_config(saved("qwen3_5_text")),
        "experts": make_config(saved("gpt_oss")),
        "looped": make_config(ouro.save_model(tmp_path / "looped", total_ut_steps=2), "rltt"),
        "diffusion": make_config(tmp_path / "diffusion"),
        "vision": make_config(vision.save_model(tmp_path / "vision", "idefics3")),
    }
    for path in tmp_path.glob("*/*.safetensors"):
        path.unlink()
    card = {"gpu_memory": 8, "prompt_length": 8}

    plans = plan_all(tmp_path, {name: (config, card) for name, config in configs.items()})

    for name, plan in plans.items():
        assert not isinstance(plan, str), f"{name}: {plan}"
        assert plan["usage"]["fits"], name
        assert plan["usage"]["updating"] > 0
        assert bool(plan["usage"]["sampling"]) == ("rollout" in configs[name]), name


def test_a_wide_recurrent_layer_is_planned_on_the_fast_path(tmp_path, capsys):
    sizes = {"linear_num_value_heads": 32, "linear_value_head_dim": 128}
    config = make_config(
        tiny.save_model(tmp_path, "qwen3_5_text", **sizes), "sft", train={"max_length": 16}
    )

    plans = plan_all(tmp_path, {"wide": (config, {"gpu_memory": 8})})

    assert plans["wide"]["usage"]["fits"]
    assert "plain path" not in capsys.readouterr().err


def test_on_a_cpu_the_plan_is_the_peak_that_the_profiler_sees(tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 4}
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=512, **sizes)
    rows = [{"text": str(7 ** (400 + number))[:126]} for number in range(8)]
    config = make_config(
        model,
        "sft",
        data={"train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)), "eval": None},
        train={"max_length": 128, "batch_size": 4, "steps": 2, "save_every": None},
    )
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        thinkrl.train(config, {"model.device": "cpu", "train.output_dir": tmp_path / "run"})
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())

    plan = thinkrl.plan(config, gpus=0, prompt_length=1)

    assert plan.usage.peak == pytest.approx(max(accumulate(e.nbytes() for e in events)), rel=0.1)


def test_the_command_exits_with_2_and_names_settings_that_fit(cli, tmp_path):
    path = tmp_path / "run.yaml"
    config = make_config(save_config(tmp_path), "sft", train={"max_length": 64})
    path.write_text(yaml.safe_dump(config))
    arguments = "plan", "--config", path, "--gpus", 1, "--gpu-memory", 9

    status, output, _ = cli(*arguments)

    assert status == 2
    assert "needs at least" in output
    overrides = output.split("These would fit:\n")[1].splitlines()[0].split("GiB")[1].split()
    assert overrides[-2:] == ["optimizer.name=adamw_8bit", "optimizer.weights=bfloat16"]
    status, output, _ = cli(*arguments, *overrides)
    assert status == 0
    assert "It fits" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--gpu-memory 80"),
        ({"gpus": 0, "gpu_memory": 80}, "no size"),
        ({"gpus": -1, "gpu_memory": 80}, "gpus"),
        ({"gpu_memory": 0}, "gpu_memory"),
    ],
)
def test_hardware_that_makes_no_sense_is_refused(config, options, message):
    with pytest.raises(thinkrl.InputError, match=message):
        thinkrl.plan(config, **options)
