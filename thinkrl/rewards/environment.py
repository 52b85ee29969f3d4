"""The `environment` reward."""

from collections.abc import Sequence

from thinkrl.data.records import Episode
from thinkrl.rewards.base import Failure, Reward, Score


class EnvironmentReward(Reward):
    """The sum of the rewards that the environment's steps gave, or 0 if none gave any."""

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        """See `Reward.score`."""
        missing = Failure("the episode was not played with a rollout.environment")
        return [missing if e.environment_reward is None else e.environment_reward for e in episodes]
