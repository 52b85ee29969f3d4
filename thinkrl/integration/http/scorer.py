"""A reward model or a step scorer behind an address."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import PositiveInt

from thinkrl.data.records import Message
from thinkrl.integration.http.client import HttpClient, HttpError, map_in_threads
from thinkrl.integration.http.config import HttpConfig

Prompt = str | Sequence[Message]


class ScorerConfig(HttpConfig):
    """A server that scores answers. `url` is the whole address to post to."""

    batch_size: PositiveInt = 32
    """The most answers in one request."""


class HttpScorer:
    """Posts `prompts` with `completions` or `steps`, and reads one of `scores` for each.

    An answer that gets no score has an `HttpError` in its place. One that `is_general`, such as a
    wrong key, is raised.

    Args:
        config: The server and the limits.
    """

    def __init__(self, config: ScorerConfig) -> None:
        self._config = config
        self._http = HttpClient(config)

    def score(
        self, prompts: Sequence[Prompt], completions: Sequence[str]
    ) -> list[float | HttpError]:
        """Return one score for each completion."""
        return [
            float(score) if _is_number(score) else self._fault(score, "a finite number")
            for score in self._post(prompts, "completions", completions)
        ]

    def score_steps(
        self, prompts: Sequence[Prompt], steps: Sequence[Sequence[str]]
    ) -> list[list[float] | HttpError]:
        """Return, for each solution, one score for each of its steps."""
        return [
            [float(score) for score in scores]
            if isinstance(scores, list) and len(scores) == len(own) and all(map(_is_number, scores))
            else self._fault(scores, f"a list of {len(own)} finite numbers")
            for scores, own in zip(self._post(prompts, "steps", steps), steps, strict=True)
        ]

    def close(self) -> None:
        """Send nothing more, and wait for the requests in flight."""
        self._http.close()

    def _post(self, prompts: Sequence[Prompt], field: str, answers: Sequence[Any]) -> list[Any]:
        url, size = self._config.url, self._config.batch_size

        def post_batch(start: int) -> list[Any]:
            part = slice(start, start + size)
            count = len(answers[part])
            try:
                reply = self._http.post(url, {"prompts": prompts[part], field: answers[part]})
            except HttpError as error:
                if error.is_general:
                    raise
                return [error] * count
            scores = reply.get("scores")
            if isinstance(scores, list) and len(scores) == count:
                return scores
            return [self._fault(reply, f"'scores' with {count} entries")] * count

        batches = map_in_threads(
            post_batch, range(0, len(answers), size), self._config.max_concurrent
        )
        return [score for batch in batches for score in batch]

    def _fault(self, found: Any, wanted: str) -> HttpError:
        if isinstance(found, HttpError):
            return found
        return HttpError(f"{self._config.url} gave {found!r:.60}, not {wanted}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
