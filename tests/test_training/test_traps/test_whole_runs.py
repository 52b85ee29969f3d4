"""Faults that lie between the parts, and so show only from the sampler to the metrics."""

import itertools
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import thinkrl
from tests import tiny
from thinkrl.algorithms.base import Algorithm


@pytest.mark.parametrize("fast_path", [True, False])
def test_an_eos_that_is_also_the_padding_is_trained_on_and_attended_to(
    config, tmp_path, monkeypatch, fast_path
):
    tokenizer = tiny.make_tokenizer(chat_template=tiny.CHAT_TEMPLATE.replace("<end>", "<eos>"))
    tokenizer.pad_token = tokenizer.eos_token
    folder = tiny.save_model(tmp_path / "model", tokenizer=tokenizer, pad_token_id=tiny.EOS)
    model = AutoModelForCausalLM.from_pretrained(folder)
    # As the padding's, its embedding starts at 0, where attending to it would hardly show.
    model.get_input_embeddings().weight.data[tiny.EOS].normal_(std=0.2)
    model.save_pretrained(folder)
    config["model"] |= {"name": str(folder), "fast_path": fast_path}
    config["rollout"] |= {"samples_per_prompt": 8, "max_new_tokens": 16, "temperature": 3}
    seen = []

    def learn(algorithm, batch, original=Algorithm.learn):
        seen.append((batch, algorithm.logprobs(batch)))
        return original(algorithm, batch)

    monkeypatch.setattr(Algorithm, "learn", learn)

    thinkrl.train(config, {"train.steps": 1, "data.eval": None}, progress=False)

    ((batch, logprobs),) = seen
    finished = batch.select((~batch["truncated"]).nonzero()[:, 0])
    assert finished.num_rows > 0
    prompt = len(tokenizer.encode("u:1+1=<eos>\na:"))
    for tokens, mask in zip(finished.sequences(), finished["loss_mask"], strict=True):
        assert (tokens[:prompt].count(tiny.EOS), tokens[-1]) == (1, tiny.EOS)
        assert mask.nonzero()[:, 0].tolist() == list(range(prompt, len(tokens)))
    expected = tiny.score_one_by_one(model, batch, temperature=3)[0]
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("reward", [1, -1])
def test_an_unscored_answer_is_counted_and_moves_nothing(config, reward):
    scores = itertools.cycle([reward, reward, None, reward])
    config["rewards"] = [{"name": lambda completion: next(scores), "rehearse": False}]
    overrides = {"train.steps": 1, "data.eval": None, "algorithm.kl_coef": 0}
    (line,) = thinkrl.train(config, overrides, progress=False).metrics
    assert (line["reward/unscored"], line["reward/mean"]) == (0.25, reward)
    assert (line["loss"], line["grad_norm"], line["skipped_updates"]) == (0, 0, 0)


def test_a_batch_in_which_every_row_is_masked_logs_finite_figures(config):
    config["rollout"] |= {"max_new_tokens": 1, "temperature": 0.01}
    overrides = {"train.steps": 1, "data.eval": None, "algorithm.mask_truncated": True}
    (line,) = thinkrl.train(config, overrides, progress=False).metrics
    assert line["rollout/truncated"] == 1
    assert (line["loss"], line["grad_norm"], line["skipped_updates"]) == (0, 0, 0)
    assert math.isfinite(line.get("kl", 0))


def test_rows_that_cannot_be_graded_are_reported_first_and_left_out_of_accuracy(
    config, tmp_path, caplog
):
    golds = ["600", "1,200", "", "It cannot be determined."]
    rows = [{"prompt": f"{n}=", "answer": gold} for n, gold in enumerate(golds)]
    config["data"]["eval"] = str(tiny.write_jsonl(tmp_path / "eval.jsonl", rows))
    config["rewards"], config["rollout"]["max_new_tokens"] = ["math"], 1
    caplog.set_level("INFO", "thinkrl")

    result = thinkrl.train(config, {"train.steps": 1}, progress=False)

    assert (result.metrics[0]["eval/reward"], result.metrics[0]["eval/unscored"]) == (0, 0.5)
    samples = tiny.read_jsonl(result.output_dir / "eval_samples.jsonl")[:4]
    assert [sample["reward"] for sample in samples] == [0, 0, None, None]
    assert caplog.text.index("line 4: the reference answer") < caplog.text.index("Loading")


def test_a_reward_that_keeps_raising_stops_the_run_with_its_line(config):
    config["rewards"] = [{"name": lambda completion: 1 / 0, "rehearse": False}]
    with pytest.raises(thinkrl.InputError, match=r"12 of 12 .*ZeroDivision.*whole_runs\.py, line"):
        thinkrl.train(config, {"data.eval": None}, progress=False)
