"""Rewards for the shape of a completion, whatever it says: `format` and `length`."""

from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, validate_call

from thinkrl.data.records import Episode
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.utils.errors import InputError
from thinkrl.utils.reasoning import with_think_tags


class FormatReward(Reward):
    """1 for reasoning in one `<think>...</think>` and then a reply, and otherwise 0.

    Neither may be blank. Other models' marks count as those tags, and so does one that the prompt
    has written.

    Args:
        answer_tags: The reply must be one `<answer>...</answer>`, with nothing around it.
        prefilled: The prompt ended with `<think>`. It is needed only where ThinkRL has not
            rendered the prompt, as for `thinkrl score`.
    """

    @validate_call
    def __init__(self, *, answer_tags: bool = False, prefilled: bool = False) -> None:
        self._answer_tags = answer_tags
        self._opening = "<think>" if prefilled else ""

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        return [float(self._fits(with_think_tags(self._text(episode)))) for episode in episodes]

    def _text(self, episode: Episode) -> str:
        if thought := episode.messages[-1].get("reasoning_content"):
            return f"<think>{thought}</think>{episode.completion}"
        return (episode.opening or self._opening) + episode.completion

    def _fits(self, text: str) -> bool:
        reply = _after_block(text, "think")
        if not reply:
            return False
        return not self._answer_tags or _after_block(reply, "answer") == ""


def _after_block(text: str, tag: str) -> str | None:
    """Return what follows the block, if the text starts with its only one and that is not blank."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    text = text.strip()
    if not text.startswith(opening) or text.count(opening) != 1 or text.count(closing) != 1:
        return None
    content, _, rest = text.removeprefix(opening).partition(closing)
    return rest.strip() if content.strip() else None


class LengthReward(Reward):
    """A penalty for length: 0 up to `free`, falling evenly to -1 at `limit` and beyond.

    Args:
        limit: The length that gets the whole penalty.
        free: The length that gets none.
        unit: What is counted. Reasoning counts too.
    """

    @validate_call
    def __init__(
        self,
        *,
        limit: PositiveInt,
        free: NonNegativeInt = 0,
        unit: Literal["tokens", "words", "characters"] = "tokens",
    ) -> None:
        if free >= limit:
            raise InputError(f"its option 'free' is {free}. Set it below 'limit', {limit}.")
        self._limit, self._free, self._unit = limit, free, unit

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        return [self._score(episode) for episode in episodes]

    def _score(self, episode: Episode) -> Score:
        text = episode.completion
        if self._unit != "tokens":
            length = len(text.split() if self._unit == "words" else text)
        elif (length := len(episode.completion_ids)) == 0 and text:
            return Failure("the completion has no tokens; set unit to words or characters")
        return max(-1.0, min(0.0, (self._free - length) / (self._limit - self._free)))
