"""The `judge` reward: a language model's rating of the answer."""

from collections.abc import Sequence
from typing import Any

from thinkrl.data.records import Episode, Task
from thinkrl.integration.chat.client import ChatError
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.judging.base import Case, Judge, dismiss, read_column
from thinkrl.rewards.judging.config import JudgeConfig
from thinkrl.rewards.judging.items import rating_reward
from thinkrl.rewards.judging.prompts import DEFAULT_CRITERIA, RATING_FORM, ask_for_rating


class JudgeRewardConfig(JudgeConfig):
    """The options of the `judge` reward."""

    criteria: str = DEFAULT_CRITERIA
    """What to judge an answer by."""
    reference_column: str | None = None
    """The column of a reference answer, for the judge's eyes."""


class JudgeReward(Reward):
    """A language model's rating of the answer from 1 to 10, scaled to run from 0 to 1.

    These are the Direct-Likert and Reference-Likert rewards of Gunjal et al. (arXiv 2507.17746).

    Args:
        **options: The keys of `JudgeRewardConfig`.
    """

    def __init__(self, **options: Any) -> None:
        self._config = JudgeRewardConfig.parse(options)
        self._judge = self._config.open()

    def check(self, task: Task) -> None:
        """Check that the row has its reference."""
        read_column(task.row.columns, self._config.reference_column)

    def score(self, episodes: Sequence[Episode]) -> Sequence[Score]:
        cases = [Case.from_episode(e, self._config.reference_column) for e in episodes]
        return rate(self._judge, [ask_for_rating(case, self._config.criteria) for case in cases])

    def close(self) -> None:
        """Close the judge, and log what it used."""
        dismiss(self._judge, "judge")


def rate(judge: Judge, questions: Sequence[str]) -> Sequence[float | Failure]:
    """Return the judge's ratings from 0 to 1. If it cannot be asked at all, each is a failure."""
    try:
        ratings = judge.ask(questions, RATING_FORM)
    except ChatError as error:
        return [Failure(str(error))] * len(questions)
    return [r if isinstance(r, Failure) else rating_reward(r) for r in ratings]
