"""math-verify in a process of its own.

Symbolic comparison need not finish, and math-verify's own timeout works only in the main thread.
A process can be killed at a deadline from any thread. Run as a script, this file is that process.
"""

import json
import logging
import queue
import subprocess  # nosec B404
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_START_SECONDS = 120.0


class CheckError(Exception):
    """The comparison gave no verdict."""


class MathChecker:
    """Compares answers symbolically. The process starts on first use, and again after a timeout.

    Args:
        timeout: Seconds for one comparison.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()

    def is_equal(self, gold: str, answer: str) -> bool:
        """Compare two answers in LaTeX or plain text. What does not parse is compared as text.

        Raises:
            CheckError: The deadline passed, or the process died.
        """
        with self._lock:
            process = self._process or self._start()
            with suppress(OSError):  # A dead process shows up as a missing reply.
                print(json.dumps([gold, answer]), file=process.stdin, flush=True)
            return bool(self._receive(self._timeout))

    def close(self) -> None:
        """Stop the process."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            if process.stdin is not None:
                with suppress(OSError):
                    process.stdin.close()

    def _start(self) -> "subprocess.Popen[str]":
        # -P keeps this folder off the path, where its files could hide other modules.
        self._process = process = subprocess.Popen(  # nosec B603
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._replies = queue.SimpleQueue()
        threading.Thread(target=_relay, args=(process.stdout, self._replies), daemon=True).start()
        self._receive(_START_SECONDS)
        return process

    def _receive(self, seconds: float) -> Any:
        try:
            line = self._replies.get(timeout=seconds)
        except queue.Empty:
            self.close()
            raise CheckError(f"math-verify did not finish in {seconds:g} s") from None
        if not line:
            self.close()
            raise CheckError("math-verify's process died")
        return json.loads(line)


def _relay(lines: Any, replies: "queue.SimpleQueue[str]") -> None:
    with lines:
        for line in lines:
            replies.put(line)
    replies.put("")


def _serve(requests: Iterable[str]) -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    logging.disable(logging.WARNING)

    def read(text: str) -> Any:
        # Further matches would be pieces of an answer that does not parse, such as its last number.
        return parse(
            f"\\boxed{{{text.strip('$')}}}",
            [LatexExtractionConfig(boxed_match_priority=0)],
            extraction_mode="first_match",
            parsing_timeout=None,
        )

    def reply(gold: str, answer: str) -> None:
        print(json.dumps(verify(read(gold), read(answer), timeout_seconds=None)), flush=True)

    # The first comparison builds the LaTeX parser, which must not count against a deadline.
    reply("1/2", "0.5")
    for request in requests:
        reply(*json.loads(request))


if __name__ == "__main__":
    _serve(sys.stdin)
