"""The `math` reward: is the final answer equal to the gold one?"""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Literal

from pydantic import PositiveFloat, validate_call

from thinkrl.data.records import Episode, Task
from thinkrl.rewards.base import Failure, Verdict
from thinkrl.rewards.math.checker import CheckError, MathChecker
from thinkrl.rewards.math.comparing import MAX_PARSED_CHARACTERS, Comparer
from thinkrl.rewards.math.quantities import is_list_or_decimal
from thinkrl.rewards.math.reading import Conclusion, bracketed_number, conclusion_of, read_gold
from thinkrl.rewards.reference_answers import GoldReward, Outcome, gold_items, gold_text, verdict_of
from thinkrl.utils.logging import logger
from thinkrl.utils.reasoning import reply_of

_GROUP_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SET_MARK = "Set the reward's decimal_mark to ',' or '.'"
_SET_LIST = "Set the reward's gold_list to 'any' or 'all'"


class MathReward(GoldReward):
    r"""1 if the final answer equals the gold one, and otherwise 0.

    Reasoning is not read. The final answer is in `\boxed{...}`, or else in
    `<answer>...</answer>`, or else after `####`, or else it is the last number or formula.
    Several different answers are one list, unless a correction withdraws the earlier ones. The same
    marks are read in the gold, so GSM8K's and MATH's solutions work as they are. Numbers are
    compared exactly, in any usual spelling, and formulas by math-verify. An answer that is right in
    one reading and wrong in another gets no score.

    Args:
        column: The column of the gold answer. By default, the first of `answer`, `ground_truth`,
            `final_answer`, `solution` and `target` that the row has.
        decimal_mark: The decimal mark of the golds. By default a point, where `1.234` or `1,234`
            could be read both ways, and the other reading gets no score.
        gold_list: Whether a list of different golds asks for `any` of them or for `all`. By
            default, an answer with only one of them gets no score.
        require_finished: Take a text that the token limit cut off for one without an answer.
        timeout: Seconds for one symbolic comparison, after which it counts as a failure.
    """

    @validate_call
    def __init__(
        self,
        *,
        column: str | None = None,
        decimal_mark: Literal[".", ","] | None = None,
        gold_list: Literal["any", "all"] | None = None,
        require_finished: bool = False,
        timeout: PositiveFloat = 10.0,
    ) -> None:
        super().__init__(column)
        self._require_finished = require_finished
        self._decimal_mark = decimal_mark
        self._gold_list = gold_list
        self._checker = MathChecker(timeout)
        self._advised: set[str] = set()

    def check(self, task: Task) -> None:
        """Stop if the row has no gold column, and warn if its gold is unreadable or ambiguous."""
        super().check(task)
        gold = task.row.columns[self._column_of(task)]
        advice = self._advice(self._read_gold(gold))
        if advice:
            self._warn_once(
                advice,
                f"{task.row.place}: the gold answer {gold!r:.60} can be read in two ways, so an "
                f"answer that fits only one may get no score. {advice}.",
            )

    def final_answer(self, text: str) -> str | None:
        """Return the answer that a text commits to, or None. Several are joined into a list."""
        return self._joined(conclusion_of(reply_of(text)).answers) or None

    def equivalent(self, first: str, second: str) -> bool:
        """Return whether two final answers are equal. Doubt or a timeout gives False."""
        try:
            return self._comparer.is_equal(first, second, is_gold=False) is True
        except CheckError:
            return False

    def close(self) -> None:
        """Stop the checker's process."""
        self._checker.close()

    @property
    def _comparer(self) -> Comparer:
        return Comparer(self._checker, self._decimal_mark)

    def _joined(self, answers: Sequence[str]) -> str:
        listed = ", ".join(answers)
        is_short = 0 < len(listed) <= MAX_PARSED_CHARACTERS
        if is_short and all(self.equivalent(other, answers[-1]) for other in answers[:-1]):
            return answers[-1]
        return listed

    def _read_gold(self, gold: Any) -> list[str]:
        texts = gold_items(gold)
        if isinstance(gold, float | Decimal) and _GROUP_OR_DECIMALS.fullmatch(texts[0]):
            texts[0] += "0"  # A stored number has no locale, and 1.2340 has only one reading.
        answers = [read_gold(text) for text in texts]
        return [answer for answer in answers if answer] if all(answers) else []

    def _why_unreadable(self, gold: Any) -> str:
        number = bracketed_number(gold_text(gold))
        return f", as brackets may mean a minus: write -{number} or {number}" if number else ""

    def _advice(self, golds: list[str]) -> str:
        """Return how to settle what the golds mean, if that is open."""
        if self._decimal_mark is None and any(is_list_or_decimal(gold[:99]) for gold in golds):
            return _SET_MARK
        if self._gold_list is None and not all(self.equivalent(golds[0], g) for g in golds[1:]):
            return _SET_LIST
        return ""

    def _text_of(self, episode: Episode) -> str:
        return "" if self._require_finished and episode.truncated else episode.reply

    def _judge(self, completion: str, accepted: list[str]) -> Verdict | Failure:
        conclusion = conclusion_of(reply_of(completion))
        if not conclusion.answers:
            return Verdict(0.0, Outcome.NO_ANSWER)
        answer = self._joined(conclusion.answers)
        try:
            is_correct = self._fits(accepted, answer)
            if is_correct is not None:
                return self._weigh(conclusion, accepted, is_correct=is_correct)
        except CheckError as error:
            return Failure(str(error))
        gold = accepted[0] if len(accepted) == 1 else accepted
        reason = f"{answer!r:.60} equals the gold {gold!r:.60} in one reading and not in another"
        is_open = self._decimal_mark is None and any(map(_GROUP_OR_DECIMALS.search, accepted))
        advice = _SET_MARK if is_open else self._advice(accepted)
        reason = f"{reason}. {advice}" if advice else reason
        self._warn_once(advice, f"An answer gets no score, as {reason}.")
        return Failure(reason, is_known=True)

    def _warn_once(self, advice: str, message: str) -> None:
        if advice not in self._advised:
            self._advised.add(advice)
            logger.warning(message)

    def _weigh(
        self, conclusion: Conclusion, accepted: list[str], *, is_correct: bool
    ) -> Verdict | Failure:
        """Give the final answer's verdict, unless the rest of the reply speaks against it."""
        if not is_correct and len(conclusion.parts) > len(conclusion.answers):
            is_correct = self._fits(accepted, ", ".join(conclusion.parts)) is True
        if conclusion.is_withdrawn or not is_correct:
            rivals = (self._fits(accepted, rival) for rival in conclusion.rivals)
            if any(fits is not is_correct for fits in rivals):
                return Failure("it is unclear which of two answers is the final one", is_known=True)
        return verdict_of(is_correct)

    def _fits(self, golds: list[str], answer: str) -> bool | None:
        """Return whether an answer is the gold, or None if that depends on how they are read."""
        is_equal = self._comparer.is_equal
        each = {is_equal(gold, answer) for gold in golds}
        if each == {True} or (True in each and self._gold_list == "any"):
            return True
        if len(golds) > 1 and self._gold_list != "any":
            whole = is_equal(", ".join(golds), answer) or is_equal(f"[{', '.join(golds)}]", answer)
            if whole or self._gold_list == "all":
                return whole
        return False if each == {False} else None
