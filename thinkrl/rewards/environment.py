"""The `environment` reward."""

from collections.abc import Sequence
from dataclasses import replace

from thinkrl.data.records import Episode
from thinkrl.rewards.base import Failure, Reward, Score


class EnvironmentReward(Reward):
    """The sum of the rewards that the environment's steps gave, or an agent's number."""

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        missing = Failure(
            "the episode had neither a rollout.environment nor an agent that gave a number"
        )
        return [missing if e.environment_reward is None else e.environment_reward for e in episodes]


def cap_cut_off(groups: Sequence[Sequence[Episode]]) -> list[list[Episode]]:
    """Lower each cut-off episode's environment reward to the lowest negative one of its group.

    It has escaped the penalties of the turns that it did not take, so without this, rambling would
    pay better than trying. If its group has no penalty and it earned nothing, all groups count.
    """
    overall = _worst_penalty([episode for group in groups for episode in group])
    return [[_capped(e, _worst_penalty(group), overall) for e in group] for group in groups]


def _capped(episode: Episode, in_group: float, overall: float) -> Episode:
    ceiling = in_group or (0.0 if episode.environment_reward else overall)
    is_capped = ceiling and _is_unjudged(episode)
    return replace(episode, environment_reward=ceiling) if is_capped else episode


def _worst_penalty(episodes: Sequence[Episode]) -> float:
    return min([0.0, *(e.environment_reward or 0.0 for e in episodes if not e.failures)])


def _is_unjudged(episode: Episode) -> bool:
    """In a world that rewards its turns, lasting for all of them may be the very aim."""
    if episode.environment_reward is None or episode.failures:
        return False
    return episode.out_of_tokens or (episode.out_of_turns and not episode.was_rewarded)
