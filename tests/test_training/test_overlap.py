"""Generation that runs ahead of training, with a scripted sampler in place of a server."""

import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

import thinkrl
from tests import tiny
from tests.test_integration.stand_in import StandIn
from thinkrl.algorithms.grpo import GRPO
from thinkrl.config.train import TrainConfig
from thinkrl.data.config import DataConfig
from thinkrl.data.loader import RowLoader
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Episode, Row, Task, Trace
from thinkrl.engine.ranks import ALONE
from thinkrl.integration.vllm_client import WeightsLostError
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.base import SingleTurnRollout
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.rollouts.runner import ServerRunner
from thinkrl.rollouts.stored_episodes import restore_groups, store_groups
from thinkrl.training.saving.checkpoints import Checkpoints
from thinkrl.training.sources.online import Rollouts, RolloutSource


class ScriptedSampler:
    def __init__(self):
        self.version, self.synced = None, []
        self.asked = [threading.Event() for _ in range(9)]
        self.forgets, self.is_open = 0, threading.Event()
        self.is_open.set()

    def sync_weights(self, version):
        self.version = version
        self.synced.append(version)
        return {"sync/gap": 0.0}

    def sample(self, requests):
        assert requests[0].prompt_ids[0] == 1 or self.is_open.wait(60)
        if self.forgets:
            self.forgets -= 1
            raise WeightsLostError("The server has restarted.")
        traces = [
            Trace(
                (*r.prompt_ids, 5),
                (False, True),
                (0.0, -1.0),
                policy_version=self.version,
                finish_reason="length",
            )
            for r in requests
        ]
        self.asked[requests[0].prompt_ids[0]].set()
        return traces


def make_source(max_staleness, steps=5, **changes):
    """Step N's one prompt is the token N."""
    rows = [Row({"prompt": number}, "row") for number in range(1, 9)]

    def render(row):
        return Task(row, (), (row.columns["prompt"],))

    tasks = SimpleNamespace(train=RowLoader(rows, render, DataConfig(shuffle=False), 0), eval=[])
    sampler = ScriptedSampler()
    plain = SingleTurnRollout(PromptRenderer(tiny.make_tokenizer(), DataConfig(), None, 1))
    runner = ServerRunner(sampler, ALONE, 3)
    rewards = WeightedRewards([RewardConfig(name=tiny.share_of_digits)])
    rollout = RolloutConfig(
        prompts_per_step=1, sampler="vllm", max_staleness=max_staleness, **changes
    )
    source = RolloutSource(
        tasks,
        Rollouts(plain, plain),
        runner,
        rewards,
        rollout,
        TrainConfig(steps=steps),
        GRPO(tiny.make_model(), kl_coef=0),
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


def through_a_checkpoint(state, folder):
    Checkpoints(folder, keep=1).save(1, state, wait=True)
    return Checkpoints(folder, keep=1).load_latest()


def test_a_resume_trains_on_the_episodes_that_were_sampled_ahead(tmp_path):
    source, _ = make_source(2)
    source.next_batch(1)
    state = source.state_dict()
    source.settle()
    # Twice over, as when a resumed run is stopped again before it has used them.
    for _ in range(2):
        resumed, sampler = make_source(2)
        resumed.load_state_dict(through_a_checkpoint(state, tmp_path))
        state = resumed.state_dict()

    for step in (2, 3):
        seen = resumed.next_batch(step)[1]
        assert seen.groups == source.next_batch(step)[1].groups
        assert seen.metrics["rollout/staleness"] == step - 1
        assert not sampler.asked[step].is_set()
    assert [prompt_of(resumed.next_batch(step)[0]) for step in (4, 5)] == [4, 5]


@pytest.mark.parametrize(
    ("has_finished", "changes"),
    [(False, {}), (True, {"max_staleness": 0}), (True, {"temperature": 0.5})],
)
def test_episodes_that_are_unfinished_or_of_other_settings_are_sampled_again(
    tmp_path, has_finished, changes
):
    source, first_sampler = make_source(2)
    if not has_finished:
        first_sampler.is_open.clear()
    source.next_batch(1)
    if has_finished:
        source.settle()
    resumed, sampler = make_source(**{"max_staleness": 2, **changes})

    resumed.load_state_dict(through_a_checkpoint(source.state_dict(), tmp_path))

    first_sampler.is_open.set()
    assert [prompt_of(resumed.next_batch(step)[0]) for step in range(2, 6)] == [2, 3, 4, 5]
    assert all(event.is_set() for event in sampler.asked[2:6])
    assert sampler.synced[0] == 1


def test_episodes_that_an_earlier_release_stored_keep_their_fingerprint():
    """A new key of the rollout section must not be dumped while it is unset."""
    source, _ = make_source(1)
    source.next_batch(1)
    assert source.state_dict()["ahead"]["0"]["fingerprint"] == 3806810072421786110


@pytest.mark.integration
def test_a_whole_run_stores_what_a_server_sampled_ahead(config, model_dir, tmp_path):
    def fails_in_step_three(completions, **_):
        log = tmp_path / "run/metrics.jsonl"
        return [] if log.exists() and len(tiny.read_jsonl(log)) == 2 else [0.0] * len(completions)

    config["data"]["eval"], config["train"]["steps"] = None, 3
    config["rollout"] = {"prompts_per_step": 1, "samples_per_prompt": 2, "max_new_tokens": 2}
    with StandIn(model_dir) as server:
        vllm = {"url": server.url, "bridge_port": 0}
        config["rollout"] |= {"sampler": "vllm", "vllm": vllm, "max_staleness": 1}
        with pytest.raises(thinkrl.InputError, match="Step 2 is saved"):
            thinkrl.train({**config, "rewards": [fails_in_step_three]})
        resumed = thinkrl.train(config, resume=True)

    # Sampled again, the completions of step 3 would be those of the newest weights.
    assert [line["rollout/staleness"] for line in resumed.metrics] == [0, 1, 1]


def test_a_stored_episode_comes_back_whole_with_its_tasks_images():
    picture, hello = object(), {"role": "user", "content": "hello"}
    task = Task(
        Row({"prompt": "hello", "image": picture}, "row"), (hello,), (3,), images=(picture,)
    )
    opened = replace(task, messages=(hello, hello), prompt_ids=(3, 4))
    steps = {"step_ids": (0, 0, 1), "step_rewards": (0.0, 0.0, 0.1), "commit_steps": (0, 0, 2)}
    trace = Trace(
        (3, 4, 5),
        (False, False, True),
        (0.0, 0.0, -1 / 3),
        policy_version=7,
        finish_reason="length",
        **steps,
    )
    messages = (hello, hello, {"role": "assistant", "content": "5"})
    traces = (replace(trace, images=task.images), trace)
    episode = Episode(opened, messages, traces, notes={"turns": 1}, environment_reward=0.5)

    stored = json.loads(json.dumps(store_groups([[episode]], [task])))

    assert restore_groups(stored, [task]) == [[episode]]
    for unfit in ({"notes": {"seen": picture}}, {"failures": {"environment": "it died"}}):
        assert store_groups([[replace(episode, **unfit)]], [task]) is None


def test_a_restarted_server_gets_the_weights_again_but_not_for_ever():
    source, sampler = make_source(0)
    source.next_batch(1)
    sampler.forgets = 1
    assert prompt_of(source.next_batch(2)[0]) == 2
    assert sampler.synced == [0, 1, 1]
    sampler.forgets = 100
    with pytest.raises(WeightsLostError):
        source.next_batch(3)
