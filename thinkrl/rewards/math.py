"""The `math` reward: is the final answer equal to the gold one?"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from pydantic import PositiveFloat, validate_call

from thinkrl.data.records import Episode, Task
from thinkrl.rewards.base import Failure, Reward, Score
from thinkrl.rewards.math_checker import CheckError, MathChecker
from thinkrl.utils.errors import InputError

GOLD_COLUMNS = ("answer", "ground_truth", "final_answer", "solution", "target")

_UNSIGNED = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_PLAIN_NUMBER = re.compile(rf"-?{_UNSIGNED}")
# A hyphen straight after a word or a number is a dash or a subtraction, not a sign.
_NUMBER_IN_TEXT = re.compile(
    rf"(?:(?<![\w)])-\$?)?(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|{_UNSIGNED}(?:/\d+)?)"
)
_UNFINISHED_SUM = re.compile(rf"-?{_UNSIGNED}(?:\s*(?:[-+*\u00d7]|\\times|\\cdot)\s*{_UNSIGNED})+")


class MathReward(Reward):
    r"""1 if the final answer equals the gold one, by math-verify, and otherwise 0.

    The final answer is the last `\boxed{...}`, or else the last `<answer>...</answer>`, or else
    the line after the last `####`. Without any of these it is the last number if the gold is a
    number, and otherwise what math-verify finds. The same marks are read in the gold, so GSM8K's
    and MATH's solutions work as they are. Repeating the sum that was asked is not an answer.

    Args:
        column: The column of the gold answer. By default, the first of `answer`, `ground_truth`,
            `final_answer`, `solution` and `target` that the row has.
        require_finished: Give 0 to an answer that the token limit cut off.
        timeout: Seconds for one symbolic comparison, after which it counts as a failure.
    """

    @validate_call
    def __init__(
        self,
        *,
        column: str | None = None,
        require_finished: bool = False,
        timeout: PositiveFloat = 10.0,
    ) -> None:
        self._columns = GOLD_COLUMNS if column is None else (column,)
        self._require_finished = require_finished
        self._checker = MathChecker(timeout)

    def check(self, task: Task) -> None:
        """Check that the row has a gold answer."""
        self._gold(task.row.columns)

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        """See `Reward.score`."""
        return [self._score(episode) for episode in episodes]

    def close(self) -> None:
        """Stop the checker's process."""
        self._checker.close()

    def grade(self, completion: str, gold: str) -> float | Failure:
        """Score one answer against one gold answer or solution."""
        gold = (marked_answer(gold, is_gold=True) or gold).strip()
        answer = marked_answer(completion)
        if not _PLAIN_NUMBER.fullmatch(gold):
            return self._compare(gold, answer or completion, is_marked=answer is not None)
        if answer is None:
            numbers = _NUMBER_IN_TEXT.findall(completion.replace("\u2212", "-"))
            answer = numbers[-1].replace("$", "") if numbers else ""
        if not answer or _UNFINISHED_SUM.fullmatch(answer):
            return 0.0
        if _PLAIN_NUMBER.fullmatch(answer):
            # Most answers are settled here, without starting the checker.
            return float(_value(answer) == _value(gold))
        return self._compare(gold.replace(",", ""), answer, is_marked=True)

    def _compare(self, gold: str, answer: str, *, is_marked: bool) -> float | Failure:
        try:
            return float(self._checker.is_equal(gold, answer, is_marked=is_marked))
        except CheckError as error:
            return Failure(str(error))

    def _score(self, episode: Episode) -> Score:
        try:
            gold = self._gold(episode.task.row.columns)
        except InputError as error:
            return Failure(str(error).rstrip("."))
        if self._require_finished and episode.truncated:
            return 0.0
        return self.grade(episode.completion, gold)

    def _gold(self, columns: Mapping[str, Any]) -> str:
        name = next((name for name in self._columns if name in columns), None)
        if name is None:
            raise InputError(
                f"it needs a column '{self._columns[0]}', but the row has only: "
                f"{', '.join(columns)}. Name yours with data.columns.{self._columns[0]}=NAME."
            )
        gold = columns[name]
        if isinstance(gold, float):
            return format(Decimal(repr(gold)), "f")
        if not isinstance(gold, str | int) or not str(gold).strip():
            raise InputError(f"'{name}' is {gold!r:.60}, not an answer. Repair or remove the row.")
        return str(gold)


def marked_answer(text: str, *, is_gold: bool = False) -> str | None:
    r"""Return what the text marks as its answer, with `\boxed`, `<answer>` or `####`."""
    if (start := text.rfind("\\boxed{")) >= 0:
        start, depth = start + len("\\boxed{"), 1
        for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return text[start : start + brace.start()].strip() or None
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip() or None
    _, mark, after = text.rpartition("####")
    line = after.strip().partition("\n")[0]
    # Chat models also write headings, such as "#### 1. Add them".
    is_heading = not is_gold and re.search(r"(?<![\\{a-z])[a-z]{2}", line, re.IGNORECASE)
    return line if mark and line and not is_heading else None


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
