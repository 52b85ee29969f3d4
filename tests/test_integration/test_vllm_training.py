"""Whole runs, against both the stand-in and vLLM."""

from itertools import count

import pytest

import thinkrl
from tests.test_integration.servers import settings


def alphabet_position(completion, **row):
    """Different for nearly any two answers, so that every step moves the weights."""
    return sum(map(ord, completion)) / 500


@pytest.fixture
def config(config, server):
    config["model"]["name"] = str(server.folder)
    config["algorithm"]["learning_rate"] = 1e-3
    config["rollout"] |= {"sampler": "vllm", "vllm": settings(server).model_dump()}
    config["rollout"] |= {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 4}
    return {**config, "rewards": [alphabet_position]}


def run(config):
    steps = [line for line in thinkrl.train(config).metrics if line["step"] > 0]
    assert [line["step"] for line in steps] == [1, 2, 3, 4]
    assert all(line["grad_norm"] > 0 and line["sync/max_gap"] < 1e-3 for line in steps)
    return steps


def restart_during_step_two(config, server):
    calls = count()

    def reward(completion, **row):
        if next(calls) == 6:
            server.restart()
        return alphabet_position(completion)

    config["rewards"] = [reward]


@pytest.mark.parametrize(
    "peft", [pytest.param(None, marks=pytest.mark.exhaustive), {"method": "lora", "r": 4}]
)
def test_grpo_samples_from_the_weights_of_every_step(config, peft):
    assert all(line["mismatch_gap"] < 1e-4 for line in run({**config, "peft": peft}))


def test_a_run_is_unchanged_by_a_restart_of_the_server(config, server, tmp_path):
    expected = [line["reward/mean"] for line in run(config)]
    config["train"]["output_dir"] = str(tmp_path / "restarted")
    restart_during_step_two(config, server)
    steps = run(config)
    assert [line["reward/mean"] for line in steps] == expected
    assert all(line["mismatch_gap"] < 1e-4 for line in steps)


@pytest.mark.parametrize("limit", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_overlapped_sampling_stays_within_the_staleness_limit(config, limit):
    config["rollout"]["max_staleness"] = limit
    staleness = [line["rollout/staleness"] for line in run(config)]
    assert staleness[0] == 0
    assert max(staleness) == limit


def test_overlapped_sampling_survives_a_restart(config, server):
    config["rollout"]["max_staleness"] = 2
    restart_during_step_two(config, server)
    assert max(line["rollout/staleness"] for line in run(config)) <= 2
