"""The `environment` reward."""

from collections.abc import Sequence

from thinkrl.data.records import Episode
from thinkrl.rewards.base import Reward, Score


class EnvironmentReward(Reward):
    """The sum of the rewards that the environment's steps gave, or 0 if none gave any."""

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        """See `Reward.score`."""
        return [episode.environment_reward or 0.0 for episode in episodes]
