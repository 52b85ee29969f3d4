"""Rewards and step scorers that hang or exit."""

import asyncio
import os
import signal
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from tests.test_rewards.episodes import make_episode
from thinkrl import InputError
from thinkrl.rewards import Reward, Solution, StepScorer
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.utils.errors import StoppedError
from thinkrl.utils.stopping import catching_signals, stoppable

DEADLINE = 0.1


def score(reward, texts, deadline=DEADLINE, max_failure_rate=1):
    rewards = WeightedRewards([RewardConfig(name=reward, deadline=deadline)], max_failure_rate)
    return rewards.score([[make_episode(text) for text in texts]])[0]


def hang():
    threading.Event().wait(60)


def waits(completion):
    return hang() if completion == "x" else 1


def spins(completion):
    # Under coverage a thread cannot be interrupted, and an endless loop would slow later tests.
    end = time.monotonic() + 3
    while completion == "x" and time.monotonic() < end:
        pass
    return 1


def retries(completion):
    for _ in range(2 * (completion == "x")):
        with suppress(BaseException):
            hang()
    return 1


async def awaits(completion):
    await asyncio.sleep(60 * (completion == "x"))
    return 1


def exits(completion):
    return sys.exit() if completion == "x" else 1


async def exits_in_a_task(completion):
    async def inner():
        return exits(completion)

    return await asyncio.create_task(inner())


@pytest.mark.parametrize("reward", [waits, spins, retries, awaits, exits, exits_in_a_task])
def test_only_the_call_that_hangs_or_exits_fails(reward):
    episodes = score(reward, "axb", 0.3)
    assert [episode.reward for episode in episodes] == [1, None, 1]
    (reason,) = episodes[1].failures.values()
    assert ("SystemExit" if "exits" in reward.__name__ else "did not return in 0.3 s") in reason


@pytest.mark.parametrize("reward", [spins, awaits, exits])
def test_so_it_is_off_the_main_thread(reward):
    with ThreadPoolExecutor(1) as thread:
        episodes = thread.submit(score, reward, "axb", 0.3).result()
    assert [episode.reward for episode in episodes] == [1, None, 1]


@pytest.mark.parametrize(("fault", "reason"), [(hang, "'deadline'"), (sys.exit, "SystemExit")])
def test_a_batch_that_hangs_or_exits_stops_the_run(fault, reason):
    class Whole(Reward):
        def score(self, episodes):
            fault()

    for reward in (Whole, lambda completions: fault()):
        with pytest.raises(InputError, match=f"failed on 2 of 2 .*{reason}"):
            score(reward, "ab", max_failure_rate=0.5)


def test_a_reward_that_always_hangs_is_not_waited_for_on_every_answer():
    reasons = [episode.failures["waits"] for episode in score(waits, "x" * 500, 0.01)]
    assert sum("not called" in reason for reason in reasons) == 490
    assert "test_deadlines.py, line" in reasons[0]


def test_a_reward_keeps_the_main_threads_alarms_and_connections():
    def looks_up(completion):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return database.execute("select 7").fetchone()[0]

    with closing(sqlite3.connect(":memory:")) as database:
        assert score(looks_up, "a", 60)[0].reward == 7


def test_a_signal_ends_a_reward_that_catches_everything():
    calls = []

    def stubborn(completion):
        calls.append(completion)
        with suppress(BaseException):
            os.kill(os.getpid(), signal.SIGTERM)
            hang()
        hang()
        calls.append("waited to the end")

    with catching_signals(), stoppable(), pytest.raises(StoppedError, match="SIGTERM"):
        score(stubborn, "ab", 600)
    assert calls == ["a"]


@pytest.mark.parametrize("fault", [hang, sys.exit, lambda: 1e39])
def test_a_step_scorer_fails_likewise(fault):
    class Whole(StepScorer):
        def score(self, solutions):
            return [[fault()]]

    for name in (Whole, lambda steps: fault()):
        scorer = StepScorerConfig(name=name, deadline=DEADLINE).build()
        (failure,) = scorer.score([Solution(make_episode("").task, ("a",))])
        assert any(word in failure.reason for word in ("deadline", "SystemExit", "float32"))


def test_a_file_that_exits_when_imported_is_refused(tmp_path):
    (path := tmp_path / "script.py").write_text("import sys\nsys.exit()\n")
    with pytest.raises(InputError, match=r"SystemExit.*line 2"):
        score(f"{path}:reward", "a")


def test_an_entry_without_a_deadline_is_stored_as_it_always_was():
    assert "deadline" not in RewardConfig(name="math").model_dump(mode="json")
    assert RewardConfig(name="math", deadline=5).model_dump(mode="json")["deadline"] == 5
