"""A verifier that never answers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.test_rewards.episodes import make_episode
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.math import checker as math_checker
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.metrics import summarise_rollouts

STUB = """
import sys, time
print("true", flush=True)
for request in sys.stdin:
    time.sleep(600 * ("z" in request))
    print("true", flush=True)
"""


def test_more_hangs_than_workers_are_counted_and_the_other_rows_are_scored(tmp_path, monkeypatch):
    (stub := tmp_path / "verifier.py").write_text(STUB)
    monkeypatch.setattr(math_checker, "__file__", str(stub))
    group = [make_episode(f"\\boxed{{{letter}+1}}", answer="x+1") for letter in "zyzyy"]
    rewards = WeightedRewards([RewardConfig.model_validate({"name": "math", "timeout": 1})])

    with closing(rewards), ThreadPoolExecutor(1) as thread:
        (scored,) = thread.submit(rewards.score, [group]).result()

    assert [episode.reward for episode in scored] == [None, 1, None, 1, 1]
    assert summarise_rollouts([scored])["reward/math/failures"] == 2
