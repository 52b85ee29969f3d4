"""Reading the gold answer of a row, and the base of the rewards that compare with it."""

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

_GOLD_COLUMNS = ("answer", "ground_truth", "final_answer", "solution", "target")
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
    """How an answer compares with the gold one."""

    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"


class GoldReward(Reward):
    """Gives 1 if a text's final answer matches a gold one in the row, and otherwise 0.

    Args:
        column: The gold answer's column. By default, the first of the usual ones in the row.
    """

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._unreadable: set[str] = set()
        self._has_read_one = False

    @abstractmethod
    def final_answer(self, text: str) -> str | None:
        """Return the answer that a text commits to, or None. Several are joined into a list."""

    def equivalent(self, first: str, second: str) -> bool:
        """Return whether two final answers are the same answer."""
        return first == second

    def check(self, task: Task) -> None:
        """Stop if the row has no gold column, and warn if its gold cannot be read."""
        name = self._column_of(task)
        gold = task.row.columns[name]
        if self._read_gold(gold):
            self._has_read_one = True
        elif task.row.place not in self._unreadable:
            self._unreadable.add(task.row.place)
            count = len(self._unreadable)
            if count >= _HOPELESS_AFTER and not self._has_read_one:
                raise InputError(
                    f"none of the first {count} values of '{name}' can be read as an answer, such "
                    f"as {gold!r:.60}{self._why_unreadable(gold)}. If they are not the answers, "
                    "name the right column with the reward's option 'column'."
                )
            if count in _WARN_AT:
                logger.warning(
                    f"{task.row.place}: {self._complaint(gold)} ({count} so far). Answers to such "
                    "rows get no score. Repair or remove them."
                )

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        scores: list[Score] = []
        for episode in episodes:
            try:
                gold = episode.task.row.columns[self._column_of(episode.task)]
            except InputError as error:
                scores.append(Failure(str(error).rstrip(".")))
            else:
                scores.append(
                    self.grade(self._text_of(episode) if episode.has_replied else "", gold)
                )
        return scores

    def grade(self, completion: str, gold: Any) -> Verdict | Failure:
        """Score one text against one gold answer, as a row would hold it.

        Returns:
            A verdict of 1 or 0, whose outcome is "correct", "wrong" or "no_answer", or a failure
            if the gold cannot be read or compared.
        """
        accepted = self._read_gold(gold)
        if not accepted:
            return Failure(self._complaint(gold), is_known=self._has_read_one)
        return self._judge(completion, accepted)

    @abstractmethod
    def _read_gold(self, gold: Any) -> list[str]:
        """Return the answers that a column's value accepts: none if it cannot be read."""

    def _judge(self, completion: str, accepted: list[str]) -> Verdict | Failure:
        answer = self.final_answer(completion)
        if answer is None:
            return Verdict(0.0, Outcome.NO_ANSWER)
        return verdict_of(any(self.equivalent(gold, answer) for gold in accepted))

    def _text_of(self, episode: Episode) -> str:
        return episode.reply

    def _why_unreadable(self, gold: Any) -> str:
        """Return a clause for a gold that looks readable and is not."""
        return ""

    def _complaint(self, gold: Any) -> str:
        return f"the gold answer {gold!r:.60} cannot be read{self._why_unreadable(gold)}"

    def _column_of(self, task: Task) -> str:
        columns = task.row.columns
        name = gold_column(columns, self._column)
        if name is None:
            wanted = self._column or _GOLD_COLUMNS[0]
            raise InputError(
                f"it needs a column '{wanted}', but the row has only: "
                f"{', '.join(columns)}. Name yours with data.columns.{wanted}=NAME."
            )
        return name


def gold_column(columns: Mapping[str, Any], chosen: str | None) -> str | None:
    """Return the name of a row's gold column, the `chosen` or a usual one, if the row has it."""
    present = [name for name in (_GOLD_COLUMNS if chosen is None else (chosen,)) if name in columns]
    # In a table that was merged from several, the other tables' columns are null.
    return min(present, key=lambda name: columns[name] is None, default=None)


def verdict_of(is_correct: bool) -> Verdict:
    """Return the verdict on an answer that was given."""
    return Verdict(1.0, Outcome.CORRECT) if is_correct else Verdict(0.0, Outcome.WRONG)


def gold_text(gold: Any) -> str:
    """Return a column's text or number as text, and an error cell or anything else as ""."""
    if isinstance(gold, float | Decimal):
        number = Decimal(str(gold))
        return format(number, "f") if number.is_finite() else ""
    text = str(gold).strip() if isinstance(gold, str | int) else ""
    return "" if _ERROR_CELL.fullmatch(text) else text


def gold_items(gold: Any) -> list[str]:
    """Return a gold, or each of a list of golds, as text. A table holds such a list as text."""
    if isinstance(gold, str) and _LIST_AS_TEXT.fullmatch(gold.strip()):
        # LaTeX is written with doubled backslashes or without, and `\frac` is no form feed.
        quoted = _QUOTED.findall(gold)
        gold = [_unescaped(text[1:-1]) for text in quoted] or [gold.strip()[1:-1]]
    return [gold_text(item) for item in (gold if isinstance(gold, list | tuple) else [gold])]


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda escape: escape[1] or chr(int(escape[2], 16)), text)
