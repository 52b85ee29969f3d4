import pytest
import torch
import yaml
from safetensors.torch import load_file

import thinkrl
from tests import tiny
from tests.devices import on_each_device
from tests.test_models.test_diffusion.helpers import KINDS, byte_tokenizer, make_model
from thinkrl.config.files import shipped_configs
from thinkrl.data.tasks.choices import either_number


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        make_model(kind, initializer_range=0.05).save_pretrained(folder)
        tiny.make_tokenizer().save_pretrained(folder)
    return folders


@pytest.fixture
def config(config, folders):
    return config | {"model": {"name": str(folders["Dream"]), "device": "cpu"}}


def saved(config, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return tmp_path / "config.yaml"


@pytest.mark.parametrize(
    ("kind", "estimator"),
    [("Dream", "trajectory"), ("Dream", "one_step"), ("llada", "coupled"), ("llada", "elbo")],
)
def test_every_estimator_raises_the_reward(kind, estimator, config, folders, tmp_path):
    config["model"] |= {"name": str(folders[kind]), "diffusion": {"estimator": estimator}}
    config["rollout"] |= {"samples_per_prompt": 8, "denoising": {"steps": 2}}
    thinkrl.train(config, ["train.steps=20", "train.save_every=null"], progress=False)
    rewards = [line["reward/mean"] for line in tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[1:]]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.25


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_is_trained_exported_and_sampled_from(kind, config, folders, cli, tmp_path):
    config["model"]["name"] = str(folders[kind])
    path = saved(config, tmp_path)
    options = ["peft.r=2", "algorithm.kl_coef=0.1", "train.activation_checkpointing=true"]
    assert cli("train", "--config", path, "train.steps=2", *options)[0] == 0
    assert cli("export", "run", "--out", "merged")[0] == 0
    base, merged = (
        load_file(f / "model.safetensors") for f in (folders[kind], tmp_path / "merged")
    )
    assert base.keys() == merged.keys()
    assert sum(not torch.equal(base[name], merged[name]) for name in base) == 2 * 7
    adapted, exported = (
        cli("generate", "--config", path, "--prompt", "1+2=", f"model.name={name}")[:2]
        for name in ("run/model", "merged")
    )
    assert adapted == exported
    assert adapted[0] == 0


@on_each_device
@pytest.mark.parametrize("kind", KINDS)
def test_sft_and_then_guided_rl_run_in_bfloat16(kind, device, config, folders, tmp_path):
    pytest.importorskip("tree_sitter")
    config["model"] = {"name": str(folders[kind]), "device": device, "dtype": "bfloat16"}
    algorithm = {"name": "sft", "learning_rate": 1e-2, "masking": {"rank_head": "joint"}}
    train = {"steps": 4, "output_dir": tmp_path / "sft"}
    offline = {"algorithm": algorithm, "train": train, "rewards": None, "rollout": None}
    thinkrl.train(config | offline, progress=False)
    first, *_, last = tiny.read_jsonl(tmp_path / "sft/metrics.jsonl")
    assert last["eval/nll"] < 0.9 * first["eval/nll"]
    config["model"]["name"] = str(tmp_path / "sft/model")
    config["rollout"]["denoising"] = {"steps": 3, "guide": "rank_head", "order": "entropy"}
    thinkrl.train(config, ["train.steps=1", "algorithm.kl_coef=0.1"], progress=False)
    metrics = tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
    assert metrics["kl"] < 1e-3 < metrics["grad_norm"]


def test_a_resumed_run_draws_the_same_masks(config, tmp_path):
    thinkrl.train(config, {"train.output_dir": tmp_path / "whole"}, progress=False)
    thinkrl.train(config, ["train.steps=2"], progress=False)
    thinkrl.train(config, resume=True, progress=False)
    whole, resumed = (
        load_file(tmp_path / run / "model/model.safetensors") for run in ("whole", "run")
    )
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_star_tries_again_with_a_hint(config, tmp_path):
    config["algorithm"] = {"name": "star", "hint": "so {answer}", "correct_above": 0.99}
    thinkrl.train(config, ["train.steps=1"], progress=False)
    assert tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[1]["rollout/second_tries"] == 1


OFFLINE = ["rewards=null", "rollout=null"]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["algorithm=ppo"], "no state before it for a critic"),
        (["algorithm=vapo"], "no state before it for a critic"),
        (["algorithm=reward_model", *OFFLINE], "read from a causal model's states"),
        (["rollout.sampler=vllm"], "the server decodes from left to right"),
        (["algorithm.mismatch_correction=token_mask"], "its log-probs are estimates"),
        (["rollout.environment=calculator"], "not several turns"),
        (["rollout.tree_width=2", "algorithm.advantage=siblings"], "no first step"),
        (["rollout.thinking_budget=2"], "cannot be cut short"),
        (["peft.method=prefix_tuning"], "relies on causal attention"),
        (["rollout.denoising.guide=rank_head"], "it has no rank head"),
        (
            ["algorithm=sft", "algorithm.masking.rank_head=joint", "peft.r=2", *OFFLINE],
            "no rank head",
        ),
        (["algorithm=dpo", "model.diffusion.estimator=trajectory", *OFFLINE], "that it sampled"),
        (["algorithm=sft", "model.diffusion.draws=2", *OFFLINE], "has no effect under sft"),
        (["model.diffusion.merged_steps=2"], "unless estimator is trajectory"),
        (["rollout.denoising.language=c"], "unless guide is parser"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_what_cannot_work_is_refused_before_the_model_loads(overrides, reason, config):
    with pytest.raises(thinkrl.InputError, match=reason):
        thinkrl.train(config, overrides, progress=False)


@pytest.mark.usefixtures("no_model_loading")
def test_a_search_is_refused(config, cli, tmp_path):
    status, _, error = cli("reason", "--config", saved(config, tmp_path), "--prompt", "1+2=")
    assert status == 2
    assert "no first step" in " ".join(error.split())


@pytest.mark.usefixtures("no_model_loading")
def test_masking_is_refused_for_a_causal_model(config, model_dir):
    overrides = [f"model.name={model_dir}", "algorithm=sft", "algorithm.masking.copies=2", *OFFLINE]
    with pytest.raises(thinkrl.InputError, match="is for diffusion models"):
        thinkrl.train(config, overrides, progress=False)


def test_no_held_out_number_is_trained_on():
    train, held_out = (either_number(split) for split in ("train", "eval"))
    assert not {w for row in train for w in row["answer"]} & {
        w for r in held_out for w in r["answer"]
    }
    assert {row["answer"].index(row["completion"]) for row in held_out} == {0, 1}


@pytest.mark.integration
def test_the_code_recipes_train_with_the_code_and_speedup_rewards(tmp_path):
    pytest.importorskip("tree_sitter")
    make_model(vocab_size=len(byte_tokenizer()), initializer_range=0.05).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    row = {"baseline": "print(1+1)", "tests": [{"input": "", "output": "2"}]}
    rows = [row | {"completion": f"print({digit})"} for digit in "23"]
    shared = {
        "data.train": tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        "data.prompt_template": "{baseline}:",
        "data.chat": False,
        "data.eval": None,
        "train.save_every": None,
    }
    recipe, model = shipped_configs()["recipes/diffusion_code_sft"], tmp_path
    for stage, steps in (("alone", 2), ("joint", 60)):
        overrides = {
            "model.name": model,
            "algorithm.learning_rate": 5e-3,
            "algorithm.masking.rank_head": stage,
            "algorithm.masking.answer_length": 10,
            "train.steps": steps,
            "train.batch_size": 2,
            "train.output_dir": tmp_path / stage,
        }
        thinkrl.train(recipe, shared | overrides, progress=False)
        model = tmp_path / stage / "model"
    overrides = {
        "model.name": model,
        "rewards.1.repeats": 1,
        "rollout.prompts_per_step": 1,
        "rollout.samples_per_prompt": 8,
        "rollout.max_new_tokens": 10,
        "rollout.temperature": 0.6,
        "train.steps": 1,
        "train.output_dir": tmp_path / "run",
    }
    thinkrl.train(shipped_configs()["recipes/diffusion_code"], shared | overrides, progress=False)
    rewards = {
        s["completion"]: s["reward"] for s in tiny.read_jsonl(tmp_path / "run/samples.jsonl")
    }
    assert rewards["print(3)"] == pytest.approx(0.1)
    assert rewards["print(2)"] > 0.3
    assert tiny.read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["grad_norm"] > 0
