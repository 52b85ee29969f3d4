"""The `code` reward: does the completion's program pass the row's tests?"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import PositiveInt, validate_call

from thinkrl.data.records import Episode, Task
from thinkrl.rewards.base import Failure, Reward, Verdict
from thinkrl.rewards.code.program import Program
from thinkrl.rewards.code.runner import CodeOutcome, CodeRunner, program_for
from thinkrl.rewards.code.tests import Tests


class CodeReward(Reward):
    """1 if the completion's Python program passes all the row's tests in a sandbox, and else 0.

    The tests are HumanEval's `test` and `entry_point`, a list of asserts, or cases of standard
    input and output. The program is the last fenced block after any reasoning, preferring one that
    defines the tested function, or else the text itself. It may continue the prompt's function.

    Args:
        column: The column of the tests. By default, the usual names are recognised.
        partial_credit: Give the share of cases passed.
        max_concurrent: Programs to run at once. By default, one on each core.
        sandbox: The limits, as keys of `SandboxConfig`.
    """

    @validate_call
    def __init__(
        self,
        *,
        column: str | None = None,
        partial_credit: bool = False,
        max_concurrent: PositiveInt | None = None,
        sandbox: Mapping[str, Any] | None = None,
    ) -> None:
        self._partial_credit = partial_credit
        self._runner = CodeRunner(column, max_concurrent, sandbox or {})

    def check(self, task: Task) -> None:
        self._runner.tests(task)

    def score(self, episodes: Sequence[Episode]) -> list[Verdict | Failure]:
        return self._runner.score(episodes, self._prepare, self._run)

    def _prepare(self, episode: Episode) -> tuple[Program | None, Tests]:
        tests = self._runner.tests(episode.task)
        return program_for(tests, episode.reply), tests

    def _run(self, job: tuple[Program | None, Tests]) -> Verdict:
        grade = self._runner.grade(*job, keep_going=self._partial_credit)
        is_correct = grade.outcome is CodeOutcome.CORRECT
        return Verdict(grade.share if self._partial_credit else float(is_correct), grade.outcome)
