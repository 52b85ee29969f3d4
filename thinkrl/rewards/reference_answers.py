"""Reading the reference answer of a row, and the base of the rewards that compare with it."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import StrEnum
from typing import Any

from thinkrl.data.records import Episode, Task
from thinkrl.rewards.base import Failure, Reward, Score, Verdict
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

_USUAL_COLUMNS = ("answer", "ground_truth", "final_answer", "solution", "target")
_WARN_AT = (1, 2, 3, 10, 100, 1000, 10_000, 100_000)
_HOPELESS_AFTER = 20
# Such as #DIV/0!, #N/A and #WERT!, and the row of signs in a column that is too narrow.
_ERROR_CELL = re.compile(r"#[\u00a1\u00bf]?[^\W\d]+(?:/0)?[!?]|#N/?[ADV]|#{3,}|Err:\d{3}")
_QUOTED = re.compile(r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' """, re.VERBOSE)
_LIST_AS_TEXT = re.compile(
    rf"\[ \s*+ (?: (?:(?:{_QUOTED.pattern}) [,\s]*+)++ | -?[\d.]++\s*+ ) \]", re.VERBOSE
)
_ESCAPE = re.compile(r"""\\(?:([\\"'])|u([0-9a-f]{4}))""")


class Outcome(StrEnum):
    """How a final answer compares with the reference answer."""

    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"


class ReferenceReward(Reward):
    """Gives 1 if a text's final answer matches a reference answer in the row, and otherwise 0.

    Args:
        column: The reference answer's column. By default, the first of the usual ones in the row.
    """

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._unreadable: set[str] = set()
        self._has_read_one = False

    @abstractmethod
    def final_answer(self, text: str) -> str | None:
        """Return the final answer of a text, or None. Several are joined into a list."""

    def equivalent(self, first: str, second: str) -> bool:
        """Return whether two final answers are the same."""
        return first == second

    def check(self, task: Task) -> None:
        """Stop if the row has no reference answer, and warn if it cannot be read."""
        name = self._column_of(task)
        value = task.row.columns[name]
        if self._accepted(value):
            self._has_read_one = True
        elif task.row.place not in self._unreadable:
            self._unreadable.add(task.row.place)
            count = len(self._unreadable)
            if count >= _HOPELESS_AFTER and not self._has_read_one:
                raise InputError(
                    f"none of the first {count} values of '{name}' can be read as a reference "
                    f"answer, such as {value!r:.60}{self._why_unreadable(value)}. If it is the "
                    "wrong column, name the right one with the reward's option 'column'."
                )
            if count in _WARN_AT:
                logger.warning(
                    f"{task.row.place}: {self._complaint(value)} ({count} so far). Completions of "
                    "such rows get no score. Repair or remove them."
                )

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        return [self._score(episode) for episode in episodes]

    def grade(self, completion: str, gold: Any) -> Verdict | Failure:
        """Score one completion against `gold`, a reference answer as a row would hold it.

        Returns:
            A verdict of 1 or 0, whose outcome is "correct", "wrong" or "no_answer", or a failure
            if the reference answer cannot be read or compared.
        """
        if accepted := self._accepted(gold):
            return self._judge(completion, accepted)
        return Failure(self._complaint(gold), is_known=self._has_read_one)

    @abstractmethod
    def _accepted(self, value: Any) -> list[str]:
        """Return the final answers that a column's value accepts: none if it cannot be read."""

    def _score(self, episode: Episode) -> Score:
        try:
            value = episode.task.row.columns[self._column_of(episode.task)]
        except InputError as error:
            return Failure(str(error).rstrip("."))
        return self.grade(self._text_of(episode) if episode.has_replied else "", value)

    def _judge(self, completion: str, accepted: list[str]) -> Verdict | Failure:
        answer = self.final_answer(completion)
        if answer is None:
            return Verdict(0.0, Outcome.NO_ANSWER)
        return verdict_of(any(self.equivalent(reference, answer) for reference in accepted))

    def _text_of(self, episode: Episode) -> str:
        return episode.reply

    def _why_unreadable(self, value: Any) -> str:
        """Return a clause for a reference answer that looks readable and is not."""
        return ""

    def _complaint(self, value: Any) -> str:
        return f"the reference answer {value!r:.60} cannot be read{self._why_unreadable(value)}"

    def _column_of(self, task: Task) -> str:
        columns = task.row.columns
        name = reference_column(columns, self._column)
        if name is None:
            wanted = self._column or _USUAL_COLUMNS[0]
            raise InputError(
                f"it needs a column '{wanted}', but the row has only: "
                f"{', '.join(columns)}. Name yours with data.columns.{wanted}=NAME."
            )
        return name


def reference_column(columns: Mapping[str, Any], chosen: str | None) -> str | None:
    """Return the column of a row's reference answer, the `chosen` or a usual one, if it has one."""
    present = [
        name for name in (_USUAL_COLUMNS if chosen is None else (chosen,)) if name in columns
    ]
    # In a table that was merged from several, the other tables' columns are null.
    return min(present, key=lambda name: columns[name] is None, default=None)


def verdict_of(is_correct: bool) -> Verdict:
    """Return the verdict on a final answer that was given."""
    return Verdict(1.0, Outcome.CORRECT) if is_correct else Verdict(0.0, Outcome.WRONG)


def as_text(value: Any) -> str:
    """Return a column's text or number as text, and an error cell or anything else as ""."""
    if isinstance(value, float | Decimal):
        number = Decimal(str(value))
        return format(number, "f") if number.is_finite() else ""
    text = str(value).strip() if isinstance(value, str | int) else ""
    return "" if _ERROR_CELL.fullmatch(text) else text


def as_texts(value: Any) -> list[str]:
    """Return a column's value, or each in its list, as text. A table holds a list as text."""
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value.strip()):
        # LaTeX is written with doubled backslashes or without, and `\frac` is no form feed.
        quoted = _QUOTED.findall(value)
        value = [_unescaped(text[1:-1]) for text in quoted] or [value.strip()[1:-1]]
    return [as_text(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[1] or chr(int(escape[2], 16)), text)
