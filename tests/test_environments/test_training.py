"""A tiny model learns a task of two turns that it can solve only by calling a tool."""

import statistics

import pytest
import torch

import thinkrl
from tests import tiny
from tests.test_rollouts.scripted import make_tokenizer
from thinkrl.algorithms.base import Algorithm
from thinkrl.sampling.local_queue import LocalQueue

CALL = '{"name": "look", "arguments": {}}'


def look() -> str:
    """Look."""
    return "7"


@pytest.fixture(scope="module")
def beginner(tmp_path_factory):
    """It knows what a call looks like, but makes one only now and then. The call is one token."""
    folder = tmp_path_factory.mktemp("beginner")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "tools | tojson", "tools[0].function.name"
    )
    tokenizer.add_tokens([CALL])
    end, call, seven = tokenizer.convert_tokens_to_ids(["<|end|>", CALL, "7"])
    changes = {"vocab_size": len(tokenizer), "eos_token_id": end, "initializer_range": 0.05}
    model = tiny.make_model("phi", **changes)
    with torch.no_grad():
        model.lm_head.bias[[end, call, seven, seven + 1]] = torch.tensor([9.0, 8, 8, 8])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def looked_it_up(completion, turns, **row):
    has_looked = any(message["role"] == "tool" for message in turns)
    return has_looked / 2 + (has_looked and completion.startswith("7")) / 2


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_tool_task_is_learnt_from_exactly_the_sampled_tokens(
    algorithm, beginner, config, monkeypatch
):
    sampled, num_second_turns = [], []

    def submit(queue, request, original=LocalQueue.submit):
        future = original(queue, request)
        future.add_done_callback(lambda done: sampled.append(tuple(done.result().completion_ids)))
        return future

    def learn(algorithm, batch, original=Algorithm.learn):
        turns = []
        for ids, mask in zip(batch["input_ids"], batch["loss_mask"], strict=True):
            edges = torch.diff(mask.int(), append=torch.zeros(1)).nonzero()[:, 0] + 1
            turns += [tuple(ids[start:stop].tolist()) for start, stop in edges.view(-1, 2)]
        assert sorted(turns) == sorted(sampled)
        torch.testing.assert_close(
            algorithm.logprobs(batch), batch["sampler_logprobs"], atol=1e-4, rtol=0
        )
        num_second_turns.append(len(turns) - len(batch["episode_ids"].unique()))
        sampled.clear()
        return original(algorithm, batch)

    monkeypatch.setattr(LocalQueue, "submit", submit)
    monkeypatch.setattr(Algorithm, "learn", learn)
    config["model"]["name"], config["data"]["eval"] = str(beginner), None
    config["rewards"] = [looked_it_up]
    config["rollout"] |= {"environment": {"name": "tools", "tools": [look]}, "max_turns": 2}
    config["rollout"]["samples_per_prompt"] = 8
    overrides = {"algorithm.name": algorithm, "train.steps": 25, "train.save_every": None}

    result = thinkrl.train(config, overrides, progress=False)

    rewards = [line["reward/mean"] for line in result.metrics]
    assert statistics.mean(rewards[-5:]) > statistics.mean(rewards[:5]) + 0.3
    assert min(num_second_turns) > 0
    assert result.metrics[-1]["rollout/turns"] > 1.7
    last = [s for s in tiny.read_jsonl(result.output_dir / "samples.jsonl") if s["reward"] == 1][-1]
    assert [message["role"] for message in last["turns"]][:2] == ["assistant", "tool"]
