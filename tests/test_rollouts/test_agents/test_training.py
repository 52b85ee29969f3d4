"""Whole runs with an agent, and the commands around them."""

import signal
import threading
from collections import Counter
from pathlib import Path

import openai
import pytest
import torch

import thinkrl
from tests import tiny
from tests.test_engine import jobs
from tests.test_integration.stand_in import StandIn
from tests.test_rollouts.test_agents import agents
from thinkrl.rollouts.agents import serving
from thinkrl.rollouts.agents.endpoint import Endpoint


@pytest.fixture
def train(config, tmp_path):
    def run(name, resume=False, **overrides):
        own = {"rewards": ["environment"], "data.eval": None, "algorithm.adam_eps": 1e-3}
        own |= {"train.steps": 2, "train.output_dir": tmp_path / name}
        thinkrl.train(config, own | overrides, progress=False, resume=resume)
        return tiny.read_jsonl(tmp_path / name / "metrics.jsonl")

    return run


def test_a_loop_gives_the_same_gradient_as_an_agent_and_as_an_environment(train, tmp_path):
    shared = {"rollout.stop": list("0123456789"), "rollout.max_new_tokens": 24}
    as_agent = train("agent", **shared, **{"rollout.agent": agents.two_turns})
    as_world = train("world", **shared, **{"rollout.environment": agents.TwoTurns})

    for name in ("grad_norm", "rollout/length", "rollout/turns", "reward/mean"):
        assert [line[name] for line in as_agent] == pytest.approx([w[name] for w in as_world], 1e-4)
    assert as_agent[0]["grad_norm"] > 0
    assert as_agent[0]["rollout/turns"] > 1.5
    weights = [jobs.saved_weights(tmp_path / name) for name in ("agent", "world")]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)


@pytest.mark.parametrize("sampler", ["local", "vllm"])
def test_forked_and_parallel_calls_are_scored_as_they_were_sampled(train, config, sampler):
    own = {"rollout.agent": agents.edits_and_asks_in_parallel, "rollout.max_new_tokens": 24}
    own |= {"rollout.temperature": 0.7, "train.steps": 1}
    if sampler == "local":
        (line,) = train("run", **own)
    else:
        with StandIn(config["model"]["name"]) as server:
            vllm = {"url": server.url, "bridge_port": 0}
            (line,) = train("run", **own, **{"rollout.sampler": "vllm", "rollout.vllm": vllm})

    assert line["grad_norm"] > 0
    assert line["mismatch_gap"] < 1e-5
    assert (line["rollout/turns"], line["reward/unscored"]) >= (5, 0)


@pytest.mark.parametrize("prompts", [7, pytest.param(64, marks=pytest.mark.exhaustive)])
def test_no_finished_episode_is_lost_to_agents_that_fail(train, tmp_path, prompts):
    rows = [{"prompt": f"{i % 8}+{i // 8}=", "answer": "0"} for i in range(prompts)]
    agent = {"name": f"{agents.__name__}:unreliable", "deadline": 2 + prompts // 16}
    own = {"rollout.prompts_per_step": prompts, "rollout.samples_per_prompt": 4}
    own |= {"train.steps": 1, "data.train": tiny.write_jsonl(tmp_path / "some.jsonl", rows)}
    train("run", **own, **{"rollout.agent": agent})

    samples = tiny.read_jsonl(tmp_path / "run/samples.jsonl")
    reasons = Counter(line.get("failures", {}).get("agent", "")[:24] for line in samples)
    failed = ("RuntimeError: no luck wi", "SystemExit: 3 (at /", "it did not return in")
    assert [sum(n for r, n in reasons.items() if r.startswith(f)) for f in failed] == [4, 4, 4]
    assert sum(line["reward"] is not None for line in samples) == 4 * prompts - 12
    assert all(line["completion"] or line["status"] != "truncated" for line in samples)
    assert "sk-" not in (tmp_path / "run/samples.jsonl").read_text()
    assert samples[0]["columns"].keys() == {"answer"}
    own |= {"rollout.prompts_per_step": 1, "train.steps": 2, "rollout.agent": agents.two_turns}
    assert [line["step"] for line in train("run", resume=True, **own)] == [1, 2]


def test_check_eval_and_generate_run_the_agent(config, tmp_path):
    config["rollout"] |= {"agent": agents.edits_and_asks_in_parallel, "max_new_tokens": 24}
    config["rollout"] |= {"prompts_per_step": 1, "samples_per_prompt": 2}
    config["data"]["eval_rows"], config["rewards"] = 2, ["environment"]

    (forks,) = (item for item in thinkrl.check(config).items if item.name == "forks")
    (episode,) = thinkrl.generate(config, prompts=["1+1="])
    result = thinkrl.evaluate(config, out=tmp_path / "eval")

    assert "because the agent sent other messages" in forks.text
    assert len(episode.traces) >= 4
    assert result["rewards"].keys() == {"environment"}


def test_serve_answers_as_the_run_was_prompted(config, cli, monkeypatch):
    own = {"data.system_prompt": "so", "rollout.stop": list("0123456789"), "train.steps": 1}
    thinkrl.train(config, own, progress=False)
    run, replies = config["train"]["output_dir"], []
    greedy = {"rollout.temperature": 0, "rollout.max_new_tokens": 30}
    prompts = ["1+1=", "a", "2-"]
    expected = [episode.completion for episode in thinkrl.generate(run, greedy, prompts=prompts)]

    class Stopping(Endpoint):
        def __init__(self, model, host, port, **options):
            super().__init__(model, host, 0, **options)
            threading.Thread(target=self.ask, daemon=True).start()

        def ask(self):
            try:
                with agents.client_for(self.url, "any") as client:
                    for prompt in prompts:
                        asked = {
                            "messages": [agents.user(prompt)],
                            "temperature": 1e-40,
                            "max_tokens": 30,
                        }
                        (choice,) = client.chat.completions.create(model="m", **asked).choices
                        replies.append(choice.message.content)
                    page = client.with_options(default_headers={"Origin": "http://127.0.0.1"})
                    try:
                        page.models.list()
                    except openai.AuthenticationError as error:
                        replies.append(error.status_code)
            finally:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(serving, "Endpoint", Stopping)
    # A shell's background job starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    _, _, errors = cli("serve", run)
    signal.signal(signal.SIGINT, before)

    assert replies == [*expected, 401], errors
    assert Path(run).name in errors


def test_serve_needs_a_key_beyond_loopback(config, cli, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(serving, "Endpoint", lambda *_, **__: pytest.fail("it has listened"))
    status, _, errors = cli("serve", config["model"]["name"], "--sampler", "local", "--host", "::")
    assert status == 2
    assert "VLLM_API_KEY" in errors
