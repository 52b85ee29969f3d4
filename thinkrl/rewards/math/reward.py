"""The `math` reward: is the final answer equal to the gold one?"""

from typing import Any

from pydantic import PositiveFloat, validate_call

from thinkrl.data.records import Episode
from thinkrl.rewards.base import Failure
from thinkrl.rewards.golds import GoldReward, gold_text
from thinkrl.rewards.math.checker import CheckError, MathChecker
from thinkrl.rewards.math.reading import (
    bracketed_number,
    final_answers,
    is_no_single_number,
    plain_number,
    read_gold,
    tidied,
)
from thinkrl.utils.reasoning import reply_of

# A longer answer is compared as text, so that a flood is wrong instead of timing out unscored.
_MAX_PARSED_CHARACTERS = 400


class MathReward(GoldReward):
    r"""1 if the final answer equals the gold one, by math-verify, and otherwise 0.

    Reasoning is not read. The final answer is in `\boxed{...}`, or else in
    `<answer>...</answer>`, or else after `####`, or else it is the last number or formula.
    Several different answers are one list, unless a correction withdraws the earlier ones. The same
    marks are read in the gold, so GSM8K's and MATH's solutions work as they are.

    Args:
        column: The column of the gold answer. By default, the first of `answer`, `ground_truth`,
            `final_answer`, `solution` and `target` that the row has.
        require_finished: Take a text that the token limit cut off for one without an answer.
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
        super().__init__(column)
        self._require_finished = require_finished
        self._checker = MathChecker(timeout)

    def final_answer(self, text: str) -> str | None:
        """Return the answer that a text commits to, or None. Several are joined into a list."""
        answers = final_answers(reply_of(text))
        if not answers:
            return None
        listed = ", ".join(answers)
        is_short = len(listed) <= _MAX_PARSED_CHARACTERS
        if is_short and all(self.equivalent(answers[-1], other) for other in answers[:-1]):
            return answers[-1]
        return listed

    def equivalent(self, first: str, second: str) -> bool:
        """Return whether two final answers are equal. A comparison that times out gives False."""
        return self._compare(first, second) is True

    def close(self) -> None:
        """Stop the checker's process."""
        self._checker.close()

    def _read_gold(self, gold: Any) -> list[str]:
        answer = read_gold(gold_text(gold))
        return [] if answer is None else [answer]

    def _why_unreadable(self, gold: Any) -> str:
        number = bracketed_number(gold_text(gold))
        return f", as brackets may mean a minus: write -{number} or {number}" if number else ""

    def _text_of(self, episode: Episode) -> str:
        return "" if self._require_finished and episode.truncated else episode.reply

    def _is_correct(self, answer: str, accepted: list[str]) -> bool | Failure:
        return self._compare(accepted[0], answer)

    def _compare(self, gold: str, answer: str) -> bool | Failure:
        if gold == answer:
            return True
        if max(len(gold), len(answer)) > _MAX_PARSED_CHARACTERS:
            return False
        gold, answer = tidied(gold), tidied(answer)
        expected, given = plain_number(gold), plain_number(answer)
        # Most answers are settled here, without starting the checker.
        if expected is not None and given is not None:
            return expected == given
        if expected is not None or given is not None:
            if is_no_single_number(gold if expected is None else answer):
                return False
            gold = gold if expected is None else format(expected, "f")
        try:
            return self._checker.is_equal(gold, answer)
        except CheckError as error:
            return Failure(str(error))
