"""Rewards that compare text: `exact_match`, `regex` and `multiple_choice`."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

import regex  # type: ignore[import-untyped]
from pydantic import PositiveFloat, validate_call

from thinkrl.data.records import Episode, Task
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.final_answer import Mention, answer_tags, boxes, matches, standing
from thinkrl.rewards.reference_answers import ReferenceReward, as_text, as_texts
from thinkrl.utils.errors import InputError
from thinkrl.utils.reasoning import reply_of

# "A" and "I" before a lower-case word are English, unless that word explains or lists a choice.
_LETTER = r"(?![AI] (?!or\b|and\b|because\b|since\b|is\b)[a-z])[A-Z](?![\w'])"
_LETTERS = rf"({_LETTER}(?:(?:[ ,;/()*]|or\b|and\b|maybe\b)++{_LETTER})*+)"
_LEADING_CHOICE = re.compile(rf"\A(?:[\s(*$]|\\text\w{{0,2}}\{{)*+{_LETTERS}")
_STATED_CHOICE = re.compile(rf"(?i:\banswer(?: is\b|:)(?:[\s:(*$]|option|choice)*+){_LETTERS}")
_CHOICE_LINE = re.compile(rf"^[ (*]*+{_LETTERS}(?=[.):*]| *+$)", re.MULTILINE)


class ExactMatchReward(ReferenceReward):
    r"""1 if the final answer is the reference answer, or one of a list of them, and otherwise 0.

    The final answer is in `\boxed{...}` or `<answer>...</answer>`, or else it is the whole reply.
    Runs of white space count as one space.

    Args:
        column: The column of the reference answer. By default, as for `math`.
        ignore_case: Take upper and lower case for the same.
    """

    @validate_call
    def __init__(self, *, column: str | None = None, ignore_case: bool = False) -> None:
        super().__init__(column)
        self._ignore_case = ignore_case

    def final_answer(self, text: str) -> str | None:
        reply = reply_of(text)
        return self._commit(boxes(reply) or answer_tags(reply) or [Mention(reply, 0, 0)], reply)

    def _commit(self, mentions: list[Mention], reply: str) -> str | None:
        answers = dict.fromkeys(map(self._normalised, standing(mentions, reply)))
        return ", ".join(answers) or None

    def _accepted(self, value: Any) -> list[str]:
        # Text that looks like a list may also be the very text to write.
        texts = dict.fromkeys([as_text(value), *as_texts(value)])
        return [self._normalised(text) for text in texts if text]

    def _normalised(self, text: str) -> str:
        return " ".join((text.casefold() if self._ignore_case else text).split())


class RegexReward(Reward):
    """1 if a pattern is found in the text or, given a column, captures the reference answer.

    Args:
        pattern: A Python regular expression. Flags go inside it, as in `(?s)`.
        column: Compare the pattern's first group, in the reply, with this column.
        timeout: Seconds for one text, after which it counts as a failure.
    """

    @validate_call
    def __init__(
        self, *, pattern: str, column: str | None = None, timeout: PositiveFloat = 1.0
    ) -> None:
        try:
            # Unlike `re`, this package can give up on a pattern that backtracks without end.
            self._pattern = regex.compile(pattern)
        except regex.error as error:
            raise InputError(f"its pattern {pattern!r} is not valid: {error}.") from error
        if column is not None and not self._pattern.groups:
            raise InputError("with a column, its pattern needs a (group) around the final answer.")
        self._timeout = timeout
        self._captured = None if column is None else _Captured(self._pattern, column, timeout)

    def check(self, task: Task) -> None:
        if self._captured is not None:
            self._captured.check(task)

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        return [self._score(episode) for episode in episodes]

    def _score(self, episode: Episode) -> Score:
        try:
            if self._captured is not None:
                return self._captured.score([episode])[0]
            return float(bool(self._pattern.search(episode.completion, timeout=self._timeout)))
        except TimeoutError:
            return Failure(f"the pattern did not finish in {self._timeout:g} s")


class _Captured(ExactMatchReward):
    def __init__(self, pattern: Any, column: str, timeout: float) -> None:
        super().__init__(column=column)
        self._pattern, self._timeout = pattern, timeout

    def final_answer(self, text: str) -> str | None:
        reply = reply_of(text)
        found = self._pattern.finditer(reply, timeout=self._timeout)
        return self._commit([Mention(m[1], *m.span()) for m in found if m[1]], reply)


class MultipleChoiceReward(ReferenceReward):
    r"""1 if the reply chooses the correct letter and no other, and otherwise 0.

    The choice is a capital letter in `\boxed{...}` or `<answer>...</answer>`, or else after "answer
    is" or "Answer:", or else at the start of a line, as in "B) Paris".

    Args:
        column: The column of the reference answer: a letter, or an integer that counts from 0 for
            A. By default, as for `math`.
    """

    @validate_call
    def __init__(self, *, column: str | None = None) -> None:
        super().__init__(column)

    def final_answer(self, text: str) -> str | None:
        reply = reply_of(text)
        marked = [
            mark._replace(text=choice[1])
            for mark in boxes(reply) or answer_tags(reply)
            if (choice := _LEADING_CHOICE.match(mark.text))
        ]
        mentions = marked or matches(_STATED_CHOICE, reply) or matches(_CHOICE_LINE, reply)
        letters = set(re.findall("[A-Z]", " ".join(standing(mentions, reply))))
        return ", ".join(sorted(letters)) or None

    def _accepted(self, value: Any) -> list[str]:
        items = as_texts(value)
        text = items[0] if len(items) == 1 else ""
        # A table holds an index as text, and a column with gaps holds it as a float.
        if index := re.fullmatch(r"(\d\d?)(?:\.0+)?", text):
            return list(ascii_uppercase[int(index[1]) :][:1])
        letter = text.strip("(). ").upper()
        return [letter] if re.fullmatch("[A-Z]", letter) else []
