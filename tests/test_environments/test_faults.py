"""Environments and tools that hang, exit, raise or are bound to a thread, and cut-off episodes."""

import asyncio
import itertools
import json
import math
import os
import signal
import sqlite3
import sys
import threading

import pytest

import thinkrl
from tests.test_rollouts.scripted import make_tokenizer, run_group
from thinkrl.diagnostics.checking.completions import check_tools
from thinkrl.environments import Environment, Step, ToolEnvironment
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.metrics import summarise_rollouts
from thinkrl.utils.errors import StoppedError

TOKENIZER = make_tokenizer()


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def scored(*groups):
    return WeightedRewards([RewardConfig(name="environment")], 1).score(groups)


@pytest.fixture
def hang():
    yield (release := threading.Event()).wait
    release.set()


class Notes(ToolEnvironment):
    closed = []  # noqa: RUF012

    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        super().__init__(tools=[self.read, self.read_later])

    async def reset(self, row, seed):
        await asyncio.sleep(0)
        self.database.execute("create table notes as select 7")
        self.loop = asyncio.get_running_loop()

    def read(self) -> int:
        """Read."""
        return self.database.execute("select * from notes").fetchone()[0]

    async def read_later(self) -> list[int]:
        """Read in two tasks."""

        async def read():
            await asyncio.sleep(0.001)
            return self.read()

        return await asyncio.wait_for(asyncio.gather(read(), read()), 60)

    def close(self):
        self.database.close()
        self.closed.append(getattr(self, "loop", None))


def test_an_environment_and_its_tools_stay_on_one_thread_and_share_one_loop():
    Notes.closed.clear()
    lines = [call("read"), call("read_later"), "7"]

    group, _ = run_group(TOKENIZER, lines, Notes, seeds=range(40))

    results = [[m["content"] for m in e.turns if m["role"] == "tool"] for e in group]
    assert results == [["7", "[7, 7]"]] * 40
    _, *loops = Notes.closed
    assert (len(loops), len(set(loops))) == (40, 1)


@pytest.mark.parametrize("method", ["reset", "step", "close"])
@pytest.mark.parametrize("reason", ["did not return in 0.3 s", "SystemExit"])
def test_a_method_that_hangs_or_exits_costs_at_most_its_own_episode(method, reason, hang):
    numbers = itertools.count()

    class World(Environment):
        def __init__(self):
            self.is_faulty = next(numbers) == 2

        def act(self, name):
            if self.is_faulty and name == method:
                sys.exit() if reason == "SystemExit" else hang()

        def reset(self, row, seed):
            self.act("reset")

        def step(self, message):
            self.act("step")
            return Step(reward=1)

        def close(self):
            self.act("close")

    group, _ = run_group(TOKENIZER, ["a"], {"name": World, "deadline": 0.3}, seeds=range(3))

    failures = [episode.failures["environment"] for episode in group if episode.failures]
    assert [reason in failure for failure in failures] == [True] * (method != "close")
    assert sum(episode.reward or 0 for episode in scored(group)[0]) == 3 - len(failures)


@pytest.mark.parametrize("reason", ["deadline", "SystemExit"])
def test_so_does_a_tool(reason):
    async def look() -> str:
        """Look."""
        return sys.exit() if reason == "SystemExit" else await asyncio.sleep(60)

    world = {"name": "tools", "tools": [look], "deadline": 0.3}
    (episode,), _ = run_group(TOKENIZER, [call("look")], world)
    assert reason in episode.failures["environment"]


@pytest.mark.parametrize("fault", ["signal", "exit"])
def test_a_run_whose_environment_hangs_or_exits_is_saved(fault, config, hang, tmp_path):
    calls = itertools.count()

    class World(Environment):
        def reset(self, row, seed):
            if (number := next(calls)) >= 12 and fault == "exit":
                sys.exit(0)
            if number == 12:
                os.kill(os.getpid(), signal.SIGTERM)
                hang()

        def step(self, message):
            return Step()

    overrides = {"data.eval": None, "rollout.environment": World}
    with pytest.raises(StoppedError if fault == "signal" else thinkrl.InputError):
        thinkrl.train(config, overrides, progress=False)
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("step-*")
    assert int(checkpoint.name.removeprefix("step-")) == 1


def test_a_tool_that_keeps_raising_is_counted_apart_from_the_models_mistakes():
    def search() -> str:
        """Search."""
        raise KeyError("URL")

    lines = [call("search"), call("search", page=2), call("calculator", expression="1"), "1"]
    group, _ = run_group(TOKENIZER, lines, {"name": "calculator", "tools": [search]}, seeds=(0, 1))

    metrics = summarise_rollouts(scored(group))
    assert {name: value for name, value in metrics.items() if name.startswith("tools/")} == {
        "tools/calculator/calls": 2,
        "tools/calculator/error_rate": 0,
        "tools/search/calls": 2,
        "tools/search/error_rate": 1,
    }
    (item,) = check_tools(group)
    assert item.status == "warning"
    assert "'search' raised in 2 of 2 calls, first with KeyError: 'URL'" in item.text


class Quiz(Environment):
    def step(self, message):
        steps = {"right": Step(None, 1), "wrong": Step(None, -1), "near": Step("No.", -0.25)}
        steps |= {"stall": Step("Go on."), "last": Step("Go on.", 0), "nan": Step(None, math.nan)}
        steps["gain"] = Step("Good.", 0.5)
        return steps[message["content"]]


def quiz(*lines):
    (episode,), _ = run_group(TOKENIZER, lines, Quiz, max_turns=2, max_new_tokens=20)
    return episode


RAMBLE = "x" * 30


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([[[RAMBLE], ["near", "near"], ["right"]]], [-0.5, -0.5, 1]),
        ([[[RAMBLE], ["near", RAMBLE]]], [-0.25, -0.25]),
        ([[["stall", "stall"], ["last", "last"], ["wrong"]]], [-1, 0, -1]),
        ([[[RAMBLE]], [["wrong"]], [[RAMBLE], ["near", "near"]]], [-1, -1, -0.5, -0.5]),
        ([[["gain", RAMBLE], ["right"]], [["wrong"]]], [0.5, 1, -1]),
        ([[[RAMBLE], ["right"], ["nan"]]], [0, 1, None]),
    ],
)
def test_being_cut_off_never_pays_better_than_a_penalty(groups, expected):
    results = scored(*([quiz(*lines) for lines in group] for group in groups))
    assert [episode.reward for group in results for episode in group] == expected


def test_out_of_turns_is_counted_apart_from_out_of_tokens():
    group = [quiz(RAMBLE), quiz("near", RAMBLE), quiz("near", "near"), quiz("near", "right")]
    metrics = summarise_rollouts(scored(group))
    assert (metrics["rollout/truncated"], metrics["rollout/out_of_turns"]) == (0.5, 0.25)
