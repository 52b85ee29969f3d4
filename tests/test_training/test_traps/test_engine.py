"""Faults between a trainer and its rollout engine."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file

import thinkrl
from tests import tiny
from tests.test_integration import stand_in
from tests.test_integration.servers import settings
from thinkrl.peft.merging import merged_tensors


@pytest.fixture
def server(config, model_dir):
    with stand_in.StandIn(model_dir) as server:
        config["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 2}
        config["rollout"] |= {"sampler": "vllm", "vllm": settings(server).model_dump()}
        config["rewards"] = [lambda completion: sum(map(ord, completion))]
        config["data"]["eval"] = None
        yield server


@pytest.mark.parametrize(("chat", "text"), [(True, "u:1+1=<end>\na:"), (False, "1+1=")])
def test_the_engine_gets_ids_with_one_bos(config, server, tmp_path, monkeypatch, chat, text):
    config["data"]["train"] = str(tiny.write_jsonl(tmp_path / "one.jsonl", [{"prompt": "1+1="}]))
    complete, prompts = stand_in.Engine.complete, []

    def record(engine, prompt, options):
        prompts.append(prompt)
        return complete(engine, prompt, options)

    monkeypatch.setattr(stand_in.Engine, "complete", record)

    thinkrl.train(config, {"data.chat": chat, "train.steps": 1}, progress=False)

    expected = [tiny.BOS, *tiny.make_tokenizer(adds_bos=False).encode(text)]
    # The longer prompts are those of the probe that follows a sync.
    assert [prompt for prompt in prompts if len(prompt) < 50] == [expected] * 4


def test_the_first_rollout_of_a_run_or_a_resume_is_never_the_servers_own(config, server, tmp_path):
    config["model"]["name"] = str(tiny.save_model(tmp_path / "other", seed=1))
    thinkrl.train(config, {"train.steps": 1}, progress=False)
    server.restart()
    result = thinkrl.train(config, {"train.steps": 2}, resume=True, progress=False)
    assert [line["mismatch_gap"] < 1e-4 for line in result.metrics] == [True, True]


def test_an_engine_that_wakes_with_the_weights_on_disk_stops_the_run(config, server, monkeypatch):
    resume = stand_in.Engine.post_resume

    def wake_from_disk(engine):
        engine.model = engine.build(engine.tensors | on_disk)
        resume(engine)

    on_disk = load_file(server.folder / "model.safetensors")
    monkeypatch.setattr(stand_in.Engine, "post_resume", wake_from_disk)
    with pytest.raises(thinkrl.ThinkRLError, match="log-probs differ from the trainer's"):
        thinkrl.train(config, {"algorithm.learning_rate": 1e-2}, progress=False)


def test_a_bfloat16_base_is_bit_identical_after_many_syncs():
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.make_model(num_hidden_layers=1).bfloat16(), lora)
    before, first = copy.deepcopy(model.state_dict()), dict(merged_tensors(model))

    for _ in range(10):
        sent = dict(merged_tensors(model))

    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(sent, first, atol=0, rtol=0)
    name = "model.layers.0.self_attn.q_proj"
    base = before[f"base_model.model.{name}.base_layer.weight"]
    assert not torch.equal(sent[f"{name}.weight"].bfloat16(), base)


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_engine_with_a_head_of_its_own_follows_a_change_of_the_embeddings(is_tied):
    model = tiny.make_model(tie_word_embeddings=is_tied).eval()
    engine = tiny.make_model(seed=1, tie_word_embeddings=False).eval()
    engine.load_state_dict(dict(merged_tensors(model)), strict=True)
    model.get_input_embeddings().weight.data *= 2

    engine.load_state_dict(dict(merged_tensors(model)), strict=True)

    tokens = torch.arange(9)[None]
    torch.testing.assert_close(engine(tokens).logits, model(tokens).logits)
