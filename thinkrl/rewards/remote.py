"""The `http` reward: the score of a reward model behind an address."""

from collections.abc import Sequence
from typing import Any

from thinkrl.data.records import Episode
from thinkrl.integration.http.client import HttpError
from thinkrl.integration.http.scorer import HttpScorer, ScorerConfig
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.judging.base import simplify


class HttpReward(Reward):
    """The score that a server gives when it is posted prompts and completions.

    Args:
        **options: The keys of `ScorerConfig`.
    """

    def __init__(self, **options: Any) -> None:
        self._scorer = HttpScorer(ScorerConfig.parse(options))

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        prompts = [simplify(episode.messages[:-1]) for episode in episodes]
        try:
            scores = self._scorer.score(prompts, [episode.completion for episode in episodes])
        except HttpError as error:
            return [Failure(str(error))] * len(episodes)
        return [Failure(str(score)) if isinstance(score, HttpError) else score for score in scores]

    def close(self) -> None:
        """Close the connection."""
        self._scorer.close()
