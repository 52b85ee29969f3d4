"""The `rubric` reward: Rubrics as Rewards (Gunjal et al., arXiv 2507.17746)."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import model_validator

from thinkrl.data.records import Episode, Task
from thinkrl.integration.chat.client import ChatError
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.judging.base import Case, dismiss, read_column
from thinkrl.rewards.judging.grader import Grader, GraderConfig


class RubricRewardConfig(GraderConfig):
    """The options of the `rubric` reward."""

    method: Literal["explicit", "implicit"] = "explicit"
    """One call for each item and a weighted mean, or one call that rates by the whole rubric."""

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method == "implicit":
            self.reject_unused("with method: implicit", "pitfalls")
        return self


class RubricReward(Reward):
    """How well a language model finds the answer to meet a rubric, from 0 to 1.

    From Rubrics as Rewards (Gunjal et al., arXiv 2507.17746). A generated rubric depends only on
    the prompt and its reference, so all answers to a prompt are held to the same one.

    Args:
        **options: The keys of `RubricRewardConfig`.
    """

    def __init__(self, **options: Any) -> None:
        self._config = RubricRewardConfig.parse(options)
        self._grader = Grader(self._config)

    def check(self, task: Task) -> None:
        """Check that the row has its reference and a readable rubric."""
        read_column(task.row.columns, self._config.reference_column)
        self._grader.given_rubric(task.row.columns)

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        cases = [Case.from_episode(e, self._config.reference_column) for e in episodes]
        given = [self._grader.given_rubric(e.task.row.columns) for e in episodes]
        try:
            rubrics = self._grader.fill_in(cases, given)
            if self._config.method == "implicit":
                return list(self._grader.implicit(cases, rubrics))
            results = self._grader.explicit(cases, rubrics)
        except ChatError as error:
            return [Failure(str(error))] * len(episodes)
        return [result if isinstance(result, Failure) else result[0] for result in results]

    def close(self) -> None:
        """Close the judge, and log what it used."""
        dismiss(self._grader.judge, "rubric judge")
