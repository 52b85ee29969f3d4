"""What a search needs to know of a kind of problem, and the kind that is mathematics."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

from pydantic import PositiveFloat, validate_call

from thinkrl.data.records import Task
from thinkrl.rewards.base import Verdict
from thinkrl.rewards.final_answer import answer_tags, boxes, hash_lines
from thinkrl.rewards.math.reward import MathReward
from thinkrl.rewards.reference_answers import reference_column

Steps = Sequence[str]


class Problem(ABC):
    """The rules of a kind of problem. It holds no state: a state is a task and its steps so far.

    Only `is_correct` and `gold` may read the reference answer, and no search calls them.
    """

    @abstractmethod
    def answer(self, task: Task, steps: Steps) -> str | None:
        """Return the final answer that a finished solution gives, if it gives one."""

    @abstractmethod
    def is_correct(self, task: Task, steps: Steps) -> bool | None:
        """Return whether a finished solution is right, or None if that cannot be told."""

    def gold(self, task: Task) -> str | None:
        """Return the reference answer, for display."""
        return None

    def equivalent(self, first: str, second: str) -> bool:
        """Return whether two final answers count as one in a vote."""
        return first == second

    def is_legal(self, task: Task, steps: Steps) -> bool:
        """Return whether the newest step keeps the rules."""
        return True

    def is_final(self, task: Task, steps: Steps) -> bool:
        """Return whether the newest step ends the solution, even if the model would go on."""
        return False

    def concludes(self, task: Task, steps: Steps) -> bool:
        """Return the same of a proposed thought, which the model cannot end with a stop token."""
        return self.is_final(task, steps)

    def state(self, task: Task, steps: Steps) -> Hashable:
        """Return what two partial solutions share if they leave the same to be done."""
        return tuple(steps)

    def describe(self, task: Task, steps: Steps) -> str:
        """Return the state as the prompts of Tree of Thoughts show it."""
        so_far = "\n".join(steps) or "(none yet)"
        return f"Problem: {task.messages[-1]['content']}\nSteps so far:\n{so_far}"

    def propose_prompt(self, task: Task, steps: Steps) -> str:
        """Return the question to which the model lists next steps."""
        request = "List different possible next steps, one per line, and nothing else."
        return f"{self.describe(task, steps)}\n\n{request}"

    def value_prompt(self, task: Task, steps: Steps) -> str:
        """Return the question to which the model rates a state."""
        request = (
            "Can this lead to the right answer? End with one word: sure, likely or impossible."
        )
        return f"{self.describe(task, steps)}\n\n{request}"

    def vote_prompt(self, task: Task, candidates: Sequence[Steps]) -> str:
        """Return the question to which the model names the best of several states."""
        listed = (f"Choice {n}:\n{self.describe(task, s)}" for n, s in enumerate(candidates, 1))
        return "\n\n".join([*listed, "Which choice is the most promising? End with its number."])

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise an `InputError` if the task is not of this kind. Runs before the model loads."""

    def close(self) -> None:  # noqa: B027
        """Release processes."""


class MathSteps(Problem):
    """Problems with one final answer, which is read and compared as by the `math` reward.

    Args:
        column: The reference answer's column. By default, a usual one; a row may lack it.
        timeout: Seconds for one symbolic comparison.
    """

    @validate_call
    def __init__(self, *, column: str | None = None, timeout: PositiveFloat = 10.0) -> None:
        self._column = column
        self._math = MathReward(column=column, timeout=timeout)

    def answer(self, task: Task, steps: Steps) -> str | None:
        return self._math.final_answer("\n".join(steps))

    def is_correct(self, task: Task, steps: Steps) -> bool | None:
        verdict = self._math.grade("\n".join(steps), self._reference(task))
        return bool(verdict.value) if isinstance(verdict, Verdict) else None

    def concludes(self, task: Task, steps: Steps) -> bool:
        """Return whether the thought marks an answer as final."""
        step = steps[-1]
        return bool(boxes(step) or answer_tags(step) or hash_lines(step) or "answer is" in step)

    def propose_prompt(self, task: Task, steps: Steps) -> str:
        return f"{super().propose_prompt(task, steps)} Put a final answer in \\boxed{{}}."

    def gold(self, task: Task) -> str | None:
        given = self._reference(task)
        return None if given is None else self._math.final_answer(str(given)) or str(given)

    def equivalent(self, first: str, second: str) -> bool:
        return self._math.equivalent(first, second)

    def check(self, task: Task) -> None:
        """Report a reference answer that cannot be read."""
        if self._column is not None or self._reference(task) is not None:
            self._math.check(task)

    def close(self) -> None:
        self._math.close()

    def _reference(self, task: Task) -> Any:
        name = reference_column(task.row.columns, self._column)
        return None if name is None else task.row.columns[name]
