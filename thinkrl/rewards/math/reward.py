"""The `math` reward: is the final answer equal to the reference answer?"""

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
from thinkrl.rewards.math.reading import Conclusion, bracketed_number, conclusion_of, read_reference
from thinkrl.rewards.reference_answers import (
    Outcome,
    ReferenceReward,
    as_text,
    as_texts,
    verdict_of,
)
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.reasoning import reply_of

_GROUP_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SET_MARK = "Set the reward's decimal_mark to ',' or '.'"
_SET_LIST = "Set the reward's reference_list to 'any' or 'all'"


class MathReward(ReferenceReward):
    r"""1 if the final answer equals the reference answer, and otherwise 0.

    Reasoning is not read. The final answer is in `\boxed{...}`, or else in `<answer>...</answer>`,
    or else after `####`, or else it is the last number or formula. Several different ones are one
    list, unless a correction withdraws the earlier ones. The same marks are read in the reference
    answer, so GSM8K's and MATH's solutions work as they are. Numbers are compared exactly, in any
    usual spelling, and formulas by math-verify. A final answer that is right in one reading and
    wrong in another gets no score.

    Args:
        column: The column of the reference answer. By default, the first of `answer`,
            `ground_truth`, `final_answer`, `solution` and `target` that the row has.
        decimal_mark: The decimal mark of the reference answers. By default a point, where `1.234`
            or `1,234` could be read both ways, and the other reading gets no score.
        reference_list: Whether a list of different reference answers asks for `any` of them or for
            `all`. By default, a final answer with only one of them gets no score.
        require_finished: Take a truncated completion for one without a final answer.
        timeout: Seconds for one symbolic comparison, after which it counts as a failure.
    """

    @validate_call
    def __init__(
        self,
        *,
        column: str | None = None,
        decimal_mark: Literal[".", ","] | None = None,
        reference_list: Literal["any", "all"] | None = None,
        require_finished: bool = False,
        timeout: PositiveFloat = 10.0,
    ) -> None:
        super().__init__(column)
        self._require_finished = require_finished
        self._decimal_mark = decimal_mark
        self._reference_list = reference_list
        self._comparer = Comparer(MathChecker(timeout), decimal_mark)
        self._warn = WarnOnce()

    def check(self, task: Task) -> None:
        """Stop if the row has no reference answer, and warn if it is unreadable or ambiguous."""
        super().check(task)
        value = task.row.columns[self._column_of(task)]
        if advice := self._advice(self._accepted(value)):
            self._warn(
                advice,
                f"{task.row.place}: the reference answer {value!r:.60} can be read in two ways, so "
                f"a final answer that fits only one may get no score. {advice}.",
            )

    def final_answer(self, text: str) -> str | None:
        """Return the final answer of a text, or None. Several are joined into a list."""
        return self._joined(conclusion_of(reply_of(text)).answers) or None

    def equivalent(self, first: str, second: str) -> bool:
        """Return whether two final answers are equal. Doubt or a timeout gives False."""
        try:
            return self._comparer.is_equal(first, second, is_reference=False) is True
        except CheckError:
            return False

    def close(self) -> None:
        """Stop the checker's process."""
        self._comparer.checker.close()

    def _joined(self, answers: Sequence[str]) -> str:
        listed = ", ".join(answers)
        is_short = 0 < len(listed) <= MAX_PARSED_CHARACTERS
        if is_short and all(self.equivalent(other, answers[-1]) for other in answers[:-1]):
            return answers[-1]
        return listed

    def _accepted(self, value: Any) -> list[str]:
        texts = as_texts(value)
        if isinstance(value, float | Decimal) and _GROUP_OR_DECIMALS.fullmatch(texts[0]):
            texts[0] += "0"  # A stored number has no locale, and 1.2340 has only one reading.
        answers = [read_reference(text) for text in texts]
        return [answer for answer in answers if answer] if all(answers) else []

    def _why_unreadable(self, value: Any) -> str:
        number = bracketed_number(as_text(value))
        return f", as brackets may mean a minus: write -{number} or {number}" if number else ""

    def _advice(self, accepted: list[str]) -> str:
        """Return how to settle what the reference answers mean, if that is open."""
        if self._decimal_mark is None and any(is_list_or_decimal(text[:99]) for text in accepted):
            return _SET_MARK
        are_same = (self.equivalent(accepted[0], other) for other in accepted[1:])
        return "" if self._reference_list or all(are_same) else _SET_LIST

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
        shown = accepted[0] if len(accepted) == 1 else accepted
        reason = f"{answer!r:.60} equals the reference answer {shown!r:.60} in only one reading"
        is_open = self._decimal_mark is None and any(map(_GROUP_OR_DECIMALS.search, accepted))
        advice = _SET_MARK if is_open else self._advice(accepted)
        reason = f"{reason}. {advice}" if advice else reason
        self._warn(advice, f"A completion gets no score, as {reason}.")
        return Failure(reason, is_known=True)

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

    def _fits(self, accepted: list[str], answer: str) -> bool | None:
        """Return whether a final answer is correct, or None if that depends on how it is read."""
        is_equal = self._comparer.is_equal
        each = {is_equal(reference, answer) for reference in accepted}
        if each == {True} or (True in each and self._reference_list == "any"):
            return True
        if len(accepted) > 1 and self._reference_list != "any":
            listed = ", ".join(accepted)
            whole = is_equal(listed, answer) or is_equal(f"[{listed}]", answer)
            if whole or self._reference_list == "all":
                return whole
        return False if each == {False} else None
