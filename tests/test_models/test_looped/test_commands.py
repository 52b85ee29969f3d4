import json
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoTokenizer

import thinkrl
from tests import tiny
from tests.devices import on_each_device
from tests.test_models.test_looped import ouro
from thinkrl import InputError
from thinkrl.config.files import shipped_configs
from thinkrl.data.config import DataConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row
from thinkrl.data.tasks.sorting import sorting
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.scratch import character_tokenizer
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import load_for_inference

IDS = torch.arange(5, 17)
SWITCH = "{% if add_generation_prompt and enable_thinking %}{{ '<think>\\n' }}{% endif %}"


@pytest.fixture(scope="session")
def looped_dir(tmp_path_factory):
    return ouro.save_model(tmp_path_factory.mktemp("looped"), initializer_range=0.1)


@pytest.fixture
def looped(config, looped_dir):
    config["model"]["name"] = str(looped_dir)
    config["data"]["eval_rows"] = 3
    config["train"] |= {"steps": 2, "save_every": None}
    return config


def open_model(folder, **settings):
    return ModelSource.open(ModelConfig(name=folder, device="cpu", **settings))


def save_as_published(folder, ending=""):
    """One token is BOS, EOS and pad, and by default the template has no switch for thinking."""
    tokenizer = character_tokenizer()
    tokenizer.bos_token = tokenizer.eos_token = tokenizer.pad_token = "<|endoftext|>"
    tokenizer.chat_template += ending
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return ouro.save_model(folder, tokenizer, vocab_size=len(tokenizer), **ids)


def test_the_published_token_ids_are_corrected_in_what_is_saved(tmp_path):
    source = open_model(save_as_published(tmp_path / "published"))
    source.load(trainable=True).save_pretrained(tmp_path / "saved")
    source.tokenizer.save_pretrained(tmp_path / "saved")

    model = ouro.load(tmp_path / "saved")
    for holder in (model.config, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        assert (holder.bos_token_id, holder.eos_token_id, holder.pad_token_id) == (1, 2, 0)
    assert model.generation_config.bos_token_id == 1
    assert 2 in model.generation_config.eos_token_id


@pytest.mark.parametrize("ending", ["", "{{ '' }}\n", SWITCH])
def test_thinking_is_switched_on_whether_or_not_the_template_has_the_switch(tmp_path, ending):
    tokenizer = open_model(save_as_published(tmp_path, ending)).tokenizer
    start = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    for options, expected in (
        ({}, start),
        ({"enable_thinking": False}, start),
        ({"enable_thinking": True}, f"{start}<think>\n"),
    ):
        render = PromptRenderer(tokenizer, DataConfig(chat_template_options=options), None, 1)
        assert tokenizer.decode(render(Row({"prompt": "Hi"}, "here")).prompt_ids) == expected


def test_the_gate_stays_in_float32_in_a_bfloat16_model(looped_dir):
    model = open_model(looped_dir, dtype="bfloat16").load(trainable=False)
    assert model.dtype == torch.bfloat16
    saved = ouro.load(looped_dir).model.early_exit_gate
    assert torch.equal(model.model.early_exit_gate.weight, saved.weight)


@torch.no_grad()
def test_the_settings_replace_the_checkpoints_depth_and_exit_rule(tmp_path):
    ouro.save_model(tmp_path, early_exit_step=1)
    logits, exits = ouro.slow_loops(ouro.make_model(), IDS)
    for settings, expected in (
        (None, logits[:, 1]),
        ({"depth": 1}, logits[:, 0]),
        ({"depth": 3, "exit": "weighted"}, (logits * exits[..., None]).sum(1)),
        ({"exit": 0.6}, torch.where(exits[:, :1] >= 0.6, logits[:, 0], logits[:, 1])),
    ):
        model = open_model(tmp_path, looped=settings).load(trainable=False)
        torch.testing.assert_close(model(IDS[None]).logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.looped.exit": "weighted"},
        {"algorithm.name": "cispo", "algorithm.minibatches": 2},
        {"algorithm.name": "ppo", "algorithm.critic_warmup_steps": 0},
        {"algorithm.name": "rltt", "peft.method": "prefix_tuning"},
        {"algorithm.name": "rltt", "peft.method": "qlora"},
    ],
    ids=lambda overrides: "-".join(map(str, overrides.values())),
)
def test_other_algorithms_and_adapters_score_what_was_sampled(looped, overrides):
    if "qlora" in overrides.values():
        pytest.importorskip("bitsandbytes")
    last = thinkrl.train(looped, {**overrides, "data.eval": None}).metrics[-1]
    assert last["grad_norm"] > 0
    assert last["mismatch_gap"] < 1e-4


@on_each_device
def test_rltt_trains_every_loop_on_each_device(looped, device):
    looped["model"] |= {"device": device, "dtype": "bfloat16" if device != "cpu" else "float32"}
    overrides = {"algorithm.name": "rltt", "train.activation_checkpointing": True}

    last = thinkrl.train(looped, overrides).metrics[-1]

    weights = [last[f"loop_{loop}/weight"] for loop in (1, 2, 3)]
    assert min(weights) > 0
    assert sum(weights) == pytest.approx(1)
    assert last["grad_norm"] > 0
    assert last["mismatch_gap"] < (0.1 if device != "cpu" else 1e-4)


def test_an_adapter_and_its_export_keep_the_depth_of_their_training(looped, looped_dir, cli):
    overrides = {"algorithm.name": "rltt", "peft.method": "lora", "model.looped.depth": 2}
    run = thinkrl.train(looped, {**overrides, "train.activation_checkpointing": True}).output_dir

    status, _, errors = cli("export", run, "--out", "exported")

    assert status == 0, errors
    with torch.no_grad():
        expected = ouro.slow_loops(ouro.load("exported"), IDS, depth=2)[0][:, -1]
        for model in (ouro.load("exported"), load_for_inference(open_model(run / "model"))):
            torch.testing.assert_close(model(IDS[None]).logits[0], expected, atol=1e-4, rtol=0)
        before = ouro.slow_loops(ouro.load(looped_dir), IDS, depth=2)[0][:, -1]
    assert (expected - before).abs().max() > 0.01
    (run / "model/looped.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        open_model(run / "model")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.sampler=vllm"], "looped model: vLLM dropped Ouro"),
        (["rollout.sampler=vllm", "algorithm=rltt"], "vLLM dropped Ouro"),
        (["algorithm={name: rltt, loop_weights: [1, 2]}"], "2 numbers, but the model runs 3"),
        (["algorithm={name: rltt, loop_weights: [0, 0, 0]}"], "needs a weight above 0"),
        (["algorithm={name: rltt, loop_weights: last}"], "is one of exit, uniform"),
        (["algorithm={name: rltt, progressive_power: 2}"], "no effect unless"),
        (["algorithm={name: rltt, epochs: 2}"], "one update a step"),
        (
            ["algorithm={name: looped_sft, masking: {copies: 2}}", "rollout=null", "rewards=null"],
            "masking is for diffusion models",
        ),
        (["model.looped.exit=1"], "between 0 and 1"),
        (["model.looped.depth=0"], "greater than 0"),
    ],
)
def test_a_fault_is_found_before_the_model_loads(looped, no_model_loading, overrides, message):
    with pytest.raises(InputError, match=message):
        thinkrl.train(looped, overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm=rltt"], "has no loops. Use grpo"),
        (["algorithm=looped_sft", "rollout=null", "rewards=null"], "has no loops. Use sft"),
        (["model.looped.depth=2"], "model.looped has no effect"),
    ],
)
def test_another_model_is_refused_before_it_loads(config, no_model_loading, overrides, message):
    with pytest.raises(InputError, match=message):
        thinkrl.train(config, overrides)


def write_config(values):
    Path("eval.yaml").write_text(yaml.safe_dump(values))
    return "eval.yaml"


def test_each_depth_is_evaluated_at_that_depth(looped, looped_dir, cli):
    """The gold answer of row d is what loop d writes, so each depth gets its own row right."""
    model, tokenizer, rows = ouro.load(looped_dir), tiny.make_tokenizer(), []
    for depth in (1, 2, 2, 3, 3, 3):
        prompts = (f"{number}=" for number in range(len(rows) * 100, 1000))
        for prompt in prompts:
            best = ouro.slow_loops(model, torch.tensor(tokenizer.encode(prompt)))[0][-1].argmax(1)
            answers = tokenizer.batch_decode(best[:, None])
            if answers[depth - 1].isalnum() and answers.count(answers[depth - 1]) == 1:
                rows.append({"prompt": prompt, "answer": answers[depth - 1]})
                break
    looped["data"] = {"eval": str(tiny.write_jsonl(Path("gold.jsonl"), rows)), "chat": False}
    looped |= {"rewards": ["exact_match"], "rollout": {"temperature": 0, "max_new_tokens": 1}}
    command = ("eval", "--config", write_config(looped), "--depths")

    status, output, errors = cli(*command, "all", "--out", "each")

    assert status == 0, errors
    lines = [line.split()[1:3] for line in output.splitlines() if line.startswith("  depth")]
    assert lines == [["1", "16.7%"], ["2", "33.3%"], ["3", "50.0%"]]
    summary = json.loads(Path("each/summary.json").read_text())
    assert summary["depths"]["3"]["figures"]["accuracy"]["mean"] == 0.5
    assert "-33.3%" in cli(*command, "1", "--out", "a", "--baseline", "each/depth-3")[1]
    assert "+0.0%" in cli(*command, "1", "--out", "b", "--baseline", "each")[1]
    assert "lacks depth 4" in cli(*command, "4", "--out", "c", "--baseline", "each")[2]
    assert "not empty" in cli(*command, "4", "--out", "each")[2]


def test_depths_that_cannot_be_evaluated_leave_nothing(looped, model_dir, cli, no_model_loading):
    command = ("eval", "--config", write_config(looped), "--out", "out", "--depths")
    for arguments, message in (
        (["0,1"], "numbers from 1 up"),
        (["all", "--model", model_dir], "needs a looped model"),
        (["all", "server.url=http://127.0.0.1:1/v1", "server.model=m"], "chat server"),
        (["all", "--data", "absent.jsonl"], "no file"),
    ):
        status, _, errors = cli(*command, *arguments)
        assert (status, message in errors, Path("out").exists()) == (2, True, False)


def test_a_search_is_refused_a_server_that_cannot_run_the_model(looped, cli, no_model_loading):
    command = ("reason", "--config", write_config(looped), "-p", "1+1=", "rollout.sampler=vllm")
    status, _, errors = cli(*command)
    assert (status, "vLLM dropped Ouro" in " ".join(errors.split())) == (2, True)


def test_the_recipes_run_by_commands_alone(cli):
    small = ("train.steps=1", "data.eval_rows=2", "data.train.limit=8")
    for name in ("looped_cpu_sft", "looped_cpu"):
        status, _, errors = cli("train", "--config", shipped_configs()[f"recipes/{name}"], *small)
        assert status == 0, errors

    status, output, errors = cli(
        "eval", "--config", "runs/looped_cpu_sft", "rollout.max_new_tokens=8"
    )

    assert status == 0, errors
    assert output.startswith("runs/looped_cpu_sft/model: 2 rows")


def test_no_held_out_problem_is_trained_on_in_any_order():
    train, held_out = ({row["answer"] for row in sorting(split)} for split in ("train", "eval"))
    assert len(held_out) > 200
    assert not train & held_out
