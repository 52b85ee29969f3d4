"""What asks a language model for scores: the `judge` and `rubric` rewards, and `judge` of steps."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal, Self

from pydantic import model_validator

from thinkrl.data.records import Episode, Task
from thinkrl.integration.chat.client import ChatError
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.judging.base import Case, read_column, simplify
from thinkrl.rewards.judging.config import JudgeConfig
from thinkrl.rewards.judging.grader import Grader, GraderConfig
from thinkrl.rewards.judging.items import rating_reward
from thinkrl.rewards.judging.prompts import DEFAULT_CRITERIA, RATING_FORM, ask_for_rating
from thinkrl.rewards.steps.base import PrefixScorer, Solution
from thinkrl.utils.logging import logger

_STEP_CRITERIA = "whether it is correct, and brings the solution closer"


class JudgeRewardConfig(JudgeConfig):
    """The options of the `judge` reward."""

    criteria: str = DEFAULT_CRITERIA
    """What to judge a completion by."""
    reference_column: str | None = None
    """The column of a reference answer, which only the judge sees."""


class RubricRewardConfig(GraderConfig):
    """The options of the `rubric` reward."""

    method: Literal["explicit", "implicit"] = "explicit"
    """One call for each item and a weighted mean, or one call that rates by the whole rubric."""

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method == "implicit":
            self.reject_unused("with method: implicit", "pitfalls")
        return self


class _Judged:
    """Owns a judge, which the log calls `name`."""

    def __init__(self, config: JudgeRewardConfig | RubricRewardConfig, name: str) -> None:
        self._judge, self._name = config.open(), name
        self._reference_column = config.reference_column

    def check(self, task: Task) -> None:
        self._reference(task)

    def close(self) -> None:
        self._judge.close()
        if self._judge.usage.calls:
            logger.info(f"The {self._name} used {self._judge.usage}.")

    def _reference(self, task: Task) -> Any:
        return read_column(task.row.columns, self._reference_column)

    def _case(self, episode: Episode) -> Case:
        """All that follows the task's messages is the completion, without its reasoning."""
        task = episode.task
        return Case(simplify(task.messages), simplify(episode.replies), self._reference(task))

    def _rate(self, questions: Sequence[str]) -> Sequence[float | Failure]:
        try:
            return [rating_reward(rating) for rating in self._judge.ask(questions, RATING_FORM)]
        except ChatError as error:
            return [Failure(str(error))] * len(questions)


class JudgeReward(_Judged, Reward):
    """A language model's rating of the completion from 1 to 10, scaled to run from 0 to 1.

    These are the Direct-Likert and Reference-Likert rewards of Gunjal et al. (arXiv 2507.17746).

    Args:
        **options: The keys of `JudgeRewardConfig`.
    """

    def __init__(self, **options: Any) -> None:
        self._config = JudgeRewardConfig.parse(options)
        super().__init__(self._config, "judge")

    def score(self, episodes: Sequence[Episode]) -> Sequence[Score]:
        return self._rate([ask_for_rating(self._case(e), self._config.criteria) for e in episodes])


class RubricReward(_Judged, Reward):
    """How well a language model finds the completion to meet a rubric, from 0 to 1.

    From Rubrics as Rewards (Gunjal et al., arXiv 2507.17746). A generated rubric depends only on
    the prompt and its reference answer, so all completions of a prompt are held to the same one.

    Args:
        **options: The keys of `RubricRewardConfig`.
    """

    def __init__(self, **options: Any) -> None:
        self._config = RubricRewardConfig.parse(options)
        super().__init__(self._config, "rubric judge")
        self._grader = Grader(self._config, self._judge)

    def check(self, task: Task) -> None:
        super().check(task)
        self._grader.given_rubric(task.row.columns)

    def score(self, episodes: Sequence[Episode]) -> Sequence[Score]:
        cases = [self._case(episode) for episode in episodes]
        given = [self._grader.given_rubric(episode.task.row.columns) for episode in episodes]
        try:
            rubrics = self._grader.fill_in(cases, given)
            if self._config.method == "implicit":
                return self._grader.implicit(cases, rubrics)
            results = self._grader.explicit(cases, rubrics)
        except ChatError as error:
            return [Failure(str(error))] * len(episodes)
        return [result if isinstance(result, Failure) else result[0] for result in results]


class JudgeStepScorer(_Judged, PrefixScorer):
    """A language model's rating of a step, given those before it: 1 to 10, scaled to 0 to 1.

    Args:
        **options: The keys of `JudgeRewardConfig`. Its `criteria` apply to the one step.
    """

    def __init__(self, **options: Any) -> None:
        self._config = JudgeRewardConfig.parse({"criteria": _STEP_CRITERIA, **options})
        super().__init__(self._config, "judge of steps")
        # A model in this process is switched to tree attention for the length of a pass.
        self._lock = threading.Lock() if self._config.url is None else nullcontext()

    def rate_newest(self, prefixes: Sequence[Solution]) -> Sequence[float | Failure]:
        questions = [self._question(task, steps) for task, steps, _ in prefixes]
        with self._lock:
            return self._rate(questions)

    def _question(self, task: Task, steps: Sequence[str]) -> str:
        numbered = "\n".join(f"[{n}] {step.strip()}" for n, step in enumerate(steps, 1))
        case = Case(simplify(task.row.columns["prompt"]), numbered, self._reference(task))
        standard = (
            f"its step [{len(steps)}] alone, given the steps before it. More steps may "
            f"follow. Of that step, consider {self._config.criteria}"
        )
        return ask_for_rating(case, standard)
