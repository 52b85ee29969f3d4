"""What an export holds, as plain transformers sees it."""

import json

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinkrl
from tests import tiny
from thinkrl.models.loading import weight_files
from thinkrl.models.loading.weight_files import round_without_bias

TOKENS = torch.tensor([[4, 9, 5, 11, 7]])


def logits_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(input_ids=TOKENS).logits.detach()


@pytest.mark.parametrize("adapter", [None, {}])
def test_the_precision_is_the_bases_unless_another_is_asked_for(adapter, config, tmp_path):
    tiny.make_model().bfloat16().save_pretrained(base := tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(base)
    run = thinkrl.train(config, {"model.name": base, "peft": adapter}).output_dir

    rounded = thinkrl.export(run, tmp_path / "half")
    exact = thinkrl.export(run, tmp_path / "full", dtype="float32")

    for name, dtype in (("half", torch.bfloat16), ("full", torch.float32)):
        assert {t.dtype for t in load_file(tmp_path / name / "model.safetensors").values()} == {
            dtype
        }
        assert AutoModelForCausalLM.from_pretrained(tmp_path / name).dtype == dtype
    assert exact.rounding_kl < 1e-8 < rounded.rounding_kl < 1e-2
    gap = (logits_of(tmp_path / "half") - logits_of(tmp_path / "full")).abs().max()
    assert 0.1 < rounded.from_trained / gap < 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1 + 1e-4, -1 + 1e-4, 0.5])
def test_rounding_keeps_a_small_update_on_average(value, dtype):
    rounded = round_without_bias(torch.full((400, 1000), value), dtype)
    assert rounded.double().mean() == pytest.approx(value, abs=5e-6)
    assert (rounded.float() - value).abs().max() <= torch.finfo(dtype).eps


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_checkpoint_is_exported_a_shard_at_a_time(architecture, config, tmp_path, monkeypatch):
    config["model"]["name"] = tiny.save_model(tmp_path / "base", architecture)
    result = thinkrl.train(config, {"train.steps": 2})
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 10_000)

    thinkrl.export(result.output_dir / "checkpoints/step-000002", tmp_path / "out")

    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
    assert max(sizes) < sum(sizes) / 4
    assert torch.equal(logits_of(tmp_path / "out"), logits_of(result.model_dir))
    assert (
        0 < thinkrl.export(tmp_path / "out", tmp_path / "half", dtype="float16").rounding_kl < 1e-4
    )


@pytest.mark.parametrize("place", ["config", "rows", "examples"])
def test_a_client_that_sends_only_the_question_gets_the_runs_completion(place, config, tmp_path):
    system = 'add {{ 7 }} "it"\\n\n{% raw %}'
    if place == "rows":
        start = [{"role": "system", "content": system}]
        chats = ([*start, {"role": "user", "content": f"{n}+1="}] for n in range(40))
        config["data"] = {"train": [{"prompt": chat} for chat in chats]}
    else:
        config["data"]["system_prompt"] = system
        config["data"]["examples"] = [{"prompt": "1+1=", "completion": "2"}] * (place != "config")
    config["model"]["name"] = base = tiny.save_model(tmp_path / "base")
    sampling = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0}
    transformers.GenerationConfig(**sampling).save_pretrained(base)
    result = thinkrl.train(config, {"train.steps": 1})

    thinkrl.export(result.output_dir, out := tmp_path / "out")

    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    for sample in result.samples_after:
        question = sample["prompt"][-1]["content"] if place == "rows" else sample["prompt"]
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**ids)[0, ids["input_ids"].shape[1] :]
        assert tokenizer.decode(new).removesuffix("<end>") == sample["completion"]
    own = [{"role": "system", "content": "mine"}, *chat]
    assert "add" not in tokenizer.apply_chat_template(own, tokenize=False)
    again = thinkrl.evaluate(
        result.output_dir, ["rollout.temperature=0"], model=out, out=tmp_path / "eval"
    )
    assert again["figures"]["reward"]["mean"] == pytest.approx(result.eval_after["eval/reward"])


@pytest.mark.parametrize(
    ("data", "expected"), [({}, "s:rows"), ({"context": []}, "s:config"), (None, "s:config")]
)
def test_the_system_message_is_the_one_that_was_trained(data, expected, config, tmp_path):
    del config["rollout"], config["rewards"]
    systems = ["rows", "rows" if data is not None else ""]
    rows = [{"system": system, "prompt": "1", "completion": "2"} for system in systems]
    config["data"] = {"train": rows, "eval": None, "system_prompt": "config", **(data or {})}
    run = thinkrl.train(config, {"algorithm.name": "sft", "train.steps": 1}).output_dir
    (run / "model/notes.py").write_text("KEY = 1")

    thinkrl.export(run, out := tmp_path / "out")

    chat = [{"role": "user", "content": "1"}]
    assert expected in AutoTokenizer.from_pretrained(out).apply_chat_template(chat, tokenize=False)
    assert "max_new_tokens" not in (out / "generation_config.json").read_text()
    assert not list(out.glob("*.py"))


def test_the_card_tells_of_the_run_and_of_no_folder(config, tmp_path):
    config["data"] |= {"system_prompt": "<script>```", "prompt_template": "do {prompt}"}
    result = thinkrl.train(config)
    thinkrl.export(result.output_dir, tmp_path / "out")

    card = ModelCard.load(tmp_path / "out/README.md")
    before, after = (figures["eval/reward"] for figures in (result.eval_before, result.eval_after))
    assert card.data.tags == ["thinkrl", "grpo"]
    assert f"| `reward` | {before:.3f} ± " in card.text
    assert f" | {after:.3f} ± " in card.text
    for text in ("for 4 steps", "`rows.jsonl`", "````text\n<script>```\n````", "do {prompt}"):
        assert text in card.text
    assert str(tmp_path.parent) not in "".join(
        path.read_text() for path in (tmp_path / "out").iterdir() if path.suffix != ".safetensors"
    )
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["max_new_tokens"] == 6
