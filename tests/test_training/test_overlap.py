"""Generation that runs ahead of training, with a scripted sampler in place of a server."""

import threading
from types import SimpleNamespace

import pytest

from tests import tiny
from thinkrl.data.config import DataConfig
from thinkrl.data.loader import RowLoader
from thinkrl.data.records import Row, Task, Trace
from thinkrl.environments.rollout import SingleTurnRollout
from thinkrl.integration.vllm_client import WeightsLostError
from thinkrl.rewards.weighted import RewardConfig, WeightedRewards
from thinkrl.training.config import RolloutConfig, TrainConfig
from thinkrl.training.rollouts import Rollouts
from thinkrl.training.runners import ServerRunner
from thinkrl.training.sources import RolloutSource
from thinkrl.utils.ranks import ALONE


class ScriptedSampler:
    def __init__(self):
        self.version, self.synced = None, []
        self.asked = [threading.Event() for _ in range(9)]
        self.forgets = 0

    def sync_weights(self, version):
        self.version = version
        self.synced.append(version)
        return {"sync/gap": 0.0}

    def sample(self, requests):
        if self.forgets:
            self.forgets -= 1
            raise WeightsLostError("The server has restarted.")
        traces = [
            Trace((*r.prompt_ids, 5), (False, True), (0.0, -1.0), self.version, "length")
            for r in requests
        ]
        self.asked[requests[0].prompt_ids[0]].set()
        return traces


def make_source(max_staleness, steps=5):
    """Step N's one prompt is the token N."""
    rows = [Row({"prompt": number}, "row") for number in range(1, 9)]

    def render(row):
        return Task(row, (), (row.columns["prompt"],))

    tasks = SimpleNamespace(train=RowLoader(rows, render, DataConfig(shuffle=False), 0), eval=[])
    sampler = ScriptedSampler()
    runner, plain = ServerRunner(sampler, ALONE, 3), SingleTurnRollout(tiny.make_tokenizer())
    rewards = WeightedRewards([RewardConfig(name=tiny.share_of_digits)])
    rollout = RolloutConfig(prompts_per_step=1, sampler="vllm", max_staleness=max_staleness)
    source = RolloutSource(
        tasks,
        Rollouts(plain, plain),
        runner,
        rewards,
        SimpleNamespace(keeps=bool),
        rollout,
        TrainConfig(steps=steps),
    )
    return source, sampler


def prompt_of(batch):
    return int(batch["input_ids"][0, 0])


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_later_steps_are_sampled_during_an_update_but_never_beyond_the_limit(limit):
    source, sampler = make_source(limit)
    for step in range(1, 6):
        batch, seen = source.next_batch(step)

        furthest = min(step + limit, 5)
        assert all(event.wait(60) for event in sampler.asked[1 : furthest + 1])
        assert not sampler.asked[furthest + 1].is_set()
        assert prompt_of(batch) == step
        assert seen.metrics.get("rollout/staleness", 0) == min(limit, step - 1)
    assert sampler.synced == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("limit_after", [0, 2])
def test_a_resume_loses_no_prompt_that_was_taken_ahead(limit_after):
    source, _ = make_source(2)
    source.next_batch(1)
    resumed, sampler = make_source(limit_after)

    resumed.load_state_dict(source.state_dict())

    assert [prompt_of(resumed.next_batch(step)[0]) for step in range(2, 6)] == [2, 3, 4, 5]
    assert sampler.synced[0] == 1


def test_a_restarted_server_gets_the_weights_again_but_not_for_ever():
    source, sampler = make_source(0)
    source.next_batch(1)
    sampler.forgets = 1
    assert prompt_of(source.next_batch(2)[0]) == 2
    assert sampler.synced == [0, 1, 1]
    sampler.forgets = 100
    with pytest.raises(WeightsLostError):
        source.next_batch(3)
