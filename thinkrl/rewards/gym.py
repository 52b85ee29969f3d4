"""The `reasoning_gym` reward: each task's own scorer, in the sandbox."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from thinkrl.data.records import Episode, Task
from thinkrl.integration.sandbox.runner import Sandbox, SandboxConfig
from thinkrl.rewards.base import Failure, Reward, Score, Verdict
from thinkrl.rewards.final_answer import answer_tags, boxes
from thinkrl.rewards.reference_answers import Outcome
from thinkrl.utils.errors import InputError
from thinkrl.utils.imports import require_extra

_LIMITS = {"timeout": 120, "memory_mb": 4096}
# Importing the package takes seconds, so one program scores a batch, each answer in a fork.
_SCORER = """
import contextlib, json, os, signal, sys
with contextlib.redirect_stdout(sys.stderr):
    import reasoning_gym
for problem, answer in json.load(sys.stdin):
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.dup2(2, 1)
        try:
            problems = reasoning_gym.create_dataset(**problem["arguments"])
            entry = problems[problem["index"]]
            signal.alarm(10)
            os.write(writing, repr(float(problems.score_answer(answer, entry))).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.wait()
    print(json.dumps(os.read(reading, 64).decode(errors="replace")), flush=True)
    os.close(reading)
"""


class ReasoningGymReward(Reward):
    r"""Scores the rows of `builtin:reasoning_gym` with their task's own scorer, from 0 to 1.

    The final answer is the last `<answer>...</answer>` after any reasoning, or else the last
    `\boxed`. Some scorers evaluate it as Python, so they all run in the sandbox.

    Args:
        sandbox: The limits for one batch, as for the `code` reward.
    """

    def __init__(self, *, sandbox: Mapping[str, Any] | None = None) -> None:
        require_extra("reasoning_gym", extra="reasoning-gym")
        self._sandbox = Sandbox(SandboxConfig.parse({**_LIMITS, **(sandbox or {})}, "sandbox"))

    def check(self, task: Task) -> None:
        if not isinstance(task.row.columns.get("gym_problem"), str):
            raise InputError("it needs the column 'gym_problem' of builtin:reasoning_gym.")

    def score(self, episodes: Sequence[Episode]) -> list[Score]:
        replies = (episode.reply for episode in episodes)
        marked = [answer_tags(reply) or boxes(reply) for reply in replies]
        work = [
            (json.loads(episode.task.row.columns["gym_problem"]), answers[-1].text)
            for episode, answers in zip(episodes, marked, strict=True)
            if answers
        ]
        scores = iter(self._run(work) if work else ())
        return [next(scores) if answers else Verdict(0.0, Outcome.NO_ANSWER) for answers in marked]

    def _run(self, work: Sequence[tuple[Any, str]]) -> list[Score]:
        execution = self._sandbox.run(_SCORER, json.dumps(work))
        lines = execution.stdout.splitlines()
        if not execution.ok or len(lines) != len(work):
            cause = execution.stderr.strip().rpartition("\n")[2] or "it passed a limit"
            return [Failure(f"reasoning-gym's scorer stopped: {cause}")] * len(work)
        failure = Failure("reasoning-gym's scorer raised, or did not finish in 10 s")
        return [_verdict(float(text)) if (text := json.loads(line)) else failure for line in lines]


def _verdict(score: float) -> Verdict:
    return Verdict(score, Outcome.CORRECT if score == 1 else Outcome.WRONG)
