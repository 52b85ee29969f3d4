"""What a chat model answered, and what it cost."""

import json
import re
import threading
from dataclasses import dataclass
from typing import Any

from thinkrl.utils.reasoning import OPENING, end_of_reasoning

_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL)


@dataclass(frozen=True)
class Reply:
    """One reply of a chat model.

    Attributes:
        text: What it wrote.
        finish_reason: The server's, such as "stop" or "length".
        prompt_tokens: The server's count, or 0 if it gave none.
        completion_tokens: The same for the completion.
    """

    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class Usage:
    """Running totals, which any thread may add to. Replies from the cache cost no tokens."""

    def __init__(self) -> None:
        self.calls = self.cached = self.prompt_tokens = self.completion_tokens = 0
        self._lock = threading.Lock()

    def add_call(self, prompt_tokens: int, completion_tokens: int) -> None:
        """Count a call that the model answered, whether or not the reply was of use."""
        with self._lock:
            self.calls += 1
            self.prompt_tokens += prompt_tokens
            self.completion_tokens += completion_tokens

    def add_cached(self) -> None:
        """Count a reply from the cache."""
        with self._lock:
            self.cached += 1

    def __str__(self) -> str:
        return (
            f"{self.calls:,} calls, {self.prompt_tokens:,} prompt tokens, "
            f"{self.completion_tokens:,} completion tokens, {self.cached:,} replies from the cache"
        )


def read_json(text: str) -> Any:
    """Return the JSON that a reply consists of, after any think block or in its only code fence.

    Braces amid prose are not searched for: they may be a quotation from the text under judgement.

    Raises:
        ValueError: There is none.
    """
    rest = text[end_of_reasoning(text) :]
    fences = _FENCED.findall(rest)
    is_finished = OPENING.search(rest) is None
    for candidate in (text, rest, *(fences if len(fences) == 1 and is_finished else ())):
        try:
            return json.loads(candidate)
        except (ValueError, RecursionError):
            continue
    raise ValueError(f"it is not JSON: {text.strip()!r:.80}")
