"""The `http` step scorer: a process reward model behind an address."""

from collections.abc import Sequence
from typing import Any

from thinkrl.integration.http.client import HttpError
from thinkrl.integration.http.scorer import HttpScorer, ScorerConfig
from thinkrl.rewards.base import Failure
from thinkrl.rewards.steps.base import Solution, StepScorer


class HttpStepScorer(StepScorer):
    """The scores that a server gives when it is posted `prompts` and `steps`.

    Args:
        **options: The keys of `ScorerConfig`.
    """

    def __init__(self, **options: Any) -> None:
        self._scorer = HttpScorer(ScorerConfig.parse(options))

    def score(self, solutions: Sequence[Solution]) -> list[list[float] | Failure]:
        """See `StepScorer.score`. Each distinct solution is posted once, whole."""
        keys = [(repr(s.task.row.columns["prompt"]), tuple(s.steps)) for s in solutions]
        posted = {key: s for key, s in zip(keys, solutions, strict=True) if s.steps[s.start :]}
        prompts = [solution.task.row.columns["prompt"] for solution in posted.values()]
        try:
            replies = self._scorer.score_steps(prompts, [s.steps for s in posted.values()])
        except HttpError as error:
            return [Failure(str(error))] * len(solutions)
        by_key = dict(zip(posted, replies, strict=True))
        return [
            Failure(str(reply)) if isinstance(reply, HttpError) else reply[solution.start :]
            for solution, reply in zip(solutions, (by_key.get(k, []) for k in keys), strict=True)
        ]

    def close(self) -> None:
        """Close the connection."""
        self._scorer.close()
