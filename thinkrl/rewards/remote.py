"""The `http` reward and step scorer: a reward model or a PRM behind an address."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import PositiveInt

from thinkrl.data.records import Episode
from thinkrl.integration.http.client import HttpClient, map_in_threads
from thinkrl.integration.http.config import HttpConfig
from thinkrl.integration.http.session import HttpError
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.judging.base import simplify
from thinkrl.rewards.steps.base import Solution, StepScorer


class ScorerConfig(HttpConfig):
    """A server that scores completions. `url` is the whole address to post to."""

    batch_size: PositiveInt = 32
    """The most completions in one request."""


class _Remote:
    def __init__(self, **options: Any) -> None:
        self._config = ScorerConfig.parse(options)
        self._http = HttpClient(self._config)

    def close(self) -> None:
        self._http.close()

    def _post(self, prompts: Sequence[Any], field: str, texts: Sequence[Any]) -> list[Any]:
        """Return the reply's entry of `scores` for each text, or a `Failure`."""
        url, size = self._config.url, self._config.batch_size

        def post_batch(start: int) -> list[Any]:
            part = slice(start, start + size)
            count = len(texts[part])
            try:
                reply = self._http.post(url, {"prompts": prompts[part], field: texts[part]})
            except HttpError as error:
                if error.is_general:
                    raise
                return [Failure(str(error))] * count
            scores = reply.get("scores")
            if isinstance(scores, list) and len(scores) == count:
                return scores
            return [self._failure(reply, f"'scores' with {count} entries")] * count

        starts = range(0, len(texts), size)
        try:
            batches = map_in_threads(post_batch, starts, self._config.max_concurrent)
        except HttpError as error:
            return [Failure(str(error))] * len(texts)
        return [score for batch in batches for score in batch]

    def _failure(self, found: Any, wanted: str) -> Failure:
        if isinstance(found, Failure):
            return found
        return Failure(f"{self._config.url} gave {found!r:.60}, not {wanted}")


class HttpReward(_Remote, Reward):
    """The score that a server gives when it is posted prompts and completions.

    Args:
        **options: The keys of `ScorerConfig`.
    """

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        prompts = [simplify(episode.messages[:-1]) for episode in episodes]
        scores = self._post(prompts, "completions", [episode.completion for episode in episodes])
        return [float(s) if _is_number(s) else self._failure(s, "a finite number") for s in scores]


class HttpStepScorer(_Remote, StepScorer):
    """The scores that a server gives when it is posted `prompts` and `steps`.

    Args:
        **options: The keys of `ScorerConfig`.
    """

    def score(self, solutions: Sequence[Solution]) -> list[list[float] | Failure]:
        """Each distinct solution is posted once, whole."""
        keys = [(repr(s.task.row.columns["prompt"]), tuple(s.steps)) for s in solutions]
        posted = {key: s for key, s in zip(keys, solutions, strict=True) if s.steps[s.start :]}
        prompts = [solution.task.row.columns["prompt"] for solution in posted.values()]
        scores = self._post(prompts, "steps", [solution.steps for solution in posted.values()])
        by_key = dict(zip(posted, scores, strict=True))
        return [
            self._new_scores(solution, by_key[key]) if key in by_key else []
            for solution, key in zip(solutions, keys, strict=True)
        ]

    def _new_scores(self, solution: Solution, scores: Any) -> list[float] | Failure:
        count = len(solution.steps)
        if isinstance(scores, list) and len(scores) == count and all(map(_is_number, scores)):
            return [float(score) for score in scores[solution.start :]]
        return self._failure(scores, f"a list of {count} finite numbers")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
