"""Runs programs against their tests, several at a time."""

import json
import math
import os
import re
import socket
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from thinkrl.data.records import Episode, Task
from thinkrl.integration.sandbox.runner import MEGABYTE, Execution, Sandbox, SandboxConfig
from thinkrl.rewards.base import Failure, Verdict
from thinkrl.rewards.code.program import Program, extract_program
from thinkrl.rewards.code.tests import FunctionTests, StdioTests, Tests, read_tests
from thinkrl.utils.errors import InputError, ThinkRLError

_HARNESS = Path(__file__).with_name("harness.py").read_text(encoding="utf-8")
_LONG_DECIMAL = re.compile(r"-?\d+\.\d{6,}")
_FLOAT = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_MAX_FLOAT_CHARACTERS = 24
_Job = TypeVar("_Job", bound=Hashable)
_In = TypeVar("_In")
_Out = TypeVar("_Out")


class CodeOutcome(StrEnum):
    """How a program fared: correct, or else the way in which it first failed."""

    SYNTAX_ERROR = "syntax_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    WRONG = "wrong"
    CORRECT = "correct"


@dataclass(frozen=True)
class Grade:
    """A program's outcome, the share of cases that it passed, and the CPU time that it took."""

    outcome: CodeOutcome
    share: float = 0.0
    cpu_seconds: float = 0.0


class CodeRunner:
    """What the `code` and `speedup` rewards share. It takes their options."""

    def __init__(
        self, column: str | None, max_concurrent: int | None, sandbox: Mapping[str, Any]
    ) -> None:
        self._column = column
        self._sandbox = Sandbox(SandboxConfig.parse(sandbox, "sandbox"))
        self._max_concurrent = max_concurrent or len(os.sched_getaffinity(0))

    def tests(self, task: Task) -> Tests:
        """Return the task's tests, or raise an `InputError`."""
        tests = read_tests(task.row.columns, self._column)
        if isinstance(tests, StdioTests):
            longest = max(len(out.encode(errors="replace")) for _, out in tests.cases) / MEGABYTE
            if longest > self._sandbox.config.output_mb:
                raise InputError(f"a case expects {longest:.3g} MB. Raise sandbox.output_mb.")
        return tests

    def score(
        self,
        episodes: Sequence[Episode],
        prepare: Callable[[Episode], _Job],
        run: Callable[[_Job], Verdict],
    ) -> list[Verdict | Failure]:
        """Prepare a job for each episode in this thread, and run each distinct one in the pool."""
        # Python 3.11's parser is not safe across threads.
        jobs = [_or_failure(prepare, episode) for episode in episodes]
        pool = ThreadPoolExecutor(self._max_concurrent)
        try:
            futures = {
                job: pool.submit(_or_failure, run, job)
                for job in dict.fromkeys(jobs)
                if not isinstance(job, Failure)
            }
            return [job if isinstance(job, Failure) else futures[job].result() for job in jobs]
        finally:
            pool.shutdown(cancel_futures=True)

    def grade(self, program: Program | None, tests: Tests, *, keep_going: bool = False) -> Grade:
        """Run a program until a case fails or, with `keep_going`, until one times out.

        Raises:
            ThinkRLError: The sandbox or the tests failed, and not the program.
        """
        if program is None:
            return Grade(CodeOutcome.SYNTAX_ERROR)
        if isinstance(tests, FunctionTests):
            return self._grade_functions(program, tests, keep_going)
        outcomes, seconds = [], 0.0
        for stdin, expected in tests.cases:
            run = self._sandbox.run(program.source, stdin)
            seconds += run.cpu_seconds
            outcomes.append(outcome := _stdio_outcome(run, expected))
            if outcome is CodeOutcome.TIMEOUT or not (keep_going or outcome is CodeOutcome.CORRECT):
                break
        return _summarise(outcomes, len(tests.cases), seconds)

    def _grade_functions(self, program: Program, tests: FunctionTests, keep_going: bool) -> Grade:
        near, far = socket.socketpair()
        with ThreadPoolExecutor(1) as pool:
            serving = pool.submit(self._run_end, "serve", [program.starter, program.source], far)
            job = [tests.starter, tests.script, tests.names, keep_going]
            judged, served = self._run_end("judge", job, near), serving.result()
        events = judged.stdout.splitlines()
        if events and events[-1].startswith("unusable "):
            raise InputError(f"the tests cannot be used: {events[-1].removeprefix('unusable ')}")
        if "started" not in events:
            raise InputError("the tests passed a limit of the sandbox before calling the program")
        outcomes = [CodeOutcome(event) for event in events if event in tuple(CodeOutcome)]
        if served.timed_out or judged.timed_out:
            # The judge sees a program that was stopped only as one that has gone.
            outcomes = outcomes[:-1] if outcomes[-1:] == [CodeOutcome.RUNTIME_ERROR] else outcomes
            outcomes.append(CodeOutcome.TIMEOUT)
        elif set(outcomes) <= {CodeOutcome.CORRECT} and (
            served.truncated or events[-1] != "finished"
        ):
            outcomes.append(CodeOutcome.RUNTIME_ERROR)
        return _summarise(outcomes, tests.num_cases, served.cpu_seconds)

    def _run_end(self, role: str, job: object, channel: socket.socket) -> Execution:
        with channel:  # Closing it is what tells the other end that this one has gone.
            return self._sandbox.run(f"{_HARNESS}\n{role}()", json.dumps(job), channel=channel)


def program_for(tests: Tests, completion: str) -> Program | None:
    """Extract from a completion the program that these tests should run."""
    if isinstance(tests, FunctionTests):
        return extract_program(completion, tests.names, tests.starter)
    return extract_program(completion)


def _or_failure(function: Callable[[_In], _Out], argument: _In) -> _Out | Failure:
    try:
        return function(argument)
    except ThinkRLError as error:
        return Failure(str(error).rstrip("."))


def _stdio_outcome(run: Execution, expected: str) -> CodeOutcome:
    if not run.ok:
        return CodeOutcome.TIMEOUT if run.timed_out else CodeOutcome.RUNTIME_ERROR
    given, wanted = _lines(run.stdout), _lines(expected)
    is_same = len(given) == len(wanted) and all(map(_is_same_line, given, wanted))
    return CodeOutcome.CORRECT if is_same else CodeOutcome.WRONG


def _is_same_line(given: str, expected: str) -> bool:
    words, wanted = given.split(" "), expected.split(" ")
    return len(words) == len(wanted) and all(map(_is_same_word, words, wanted))


def _is_same_word(given: str, expected: str) -> bool:
    """The last digits of a long decimal depend on the order of the arithmetic."""
    if given == expected or not (_LONG_DECIMAL.fullmatch(expected) and _FLOAT.fullmatch(given)):
        return given == expected
    # Past a float's digits, the task is to compute them.
    if len(expected.lstrip("-0.")) > _MAX_FLOAT_CHARACTERS:
        return False
    rounding = 10.0 ** -len(expected.partition(".")[2]) / 2
    return math.isclose(float(given), float(expected), rel_tol=1e-9, abs_tol=rounding)


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.strip().split("\n")]


def _summarise(outcomes: list[CodeOutcome], num_cases: int, seconds: float) -> Grade:
    faults = [outcome for outcome in outcomes if outcome is not CodeOutcome.CORRECT]
    if not faults:
        return Grade(CodeOutcome.CORRECT, 1.0, seconds)
    return Grade(faults[0], (len(outcomes) - len(faults)) / max(num_cases, len(outcomes)), seconds)
