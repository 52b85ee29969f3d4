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
from dataclasses import replace
from decimal import Decimal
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

    def is_equal(self, reference: str, answer: str) -> bool:
        """Compare two answers in LaTeX or plain text. What does not parse is compared as text.

        Raises:
            CheckError: The deadline passed, or the process died.
        """
        with self._lock:
            process = self._process or self._start()
            with suppress(OSError):  # A dead process shows up as a missing reply.
                print(json.dumps([reference, answer]), file=process.stdin, flush=True)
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


def _exact(expression: Any) -> Any:
    """Return an expression worked out, with each decimal as the fraction that it spells."""
    from sympy import Float, Rational

    return expression.xreplace({f: Rational(str(f)) for f in expression.atoms(Float)}).doit()


def _is_zero(number: Any) -> bool:
    """However small a number is, its digits stay when it is computed with more of them."""
    if number.is_Rational:
        return bool(number == 0)
    coarse, fine = number.evalf(30, maxn=300), number.evalf(60, maxn=600)
    return bool(fine == 0 or abs(coarse - fine) > abs(fine) / 1000)


def _is_rounded(decimal: Any, exact: Any) -> bool:
    """Return whether a decimal gives an endless one to six places and five digits, or more."""
    if not (decimal.is_Float and exact.is_real):
        return False
    if exact.is_Rational and pow(10, exact.q.bit_length(), exact.q) == 0:
        return False
    _, digits, exponent = Decimal(str(decimal)).normalize().as_tuple()
    value, scale = _exact(decimal), 10 ** max(6, -int(exponent))
    if len(digits) < 4 or abs(value) * scale < 10_000:
        return False
    error = abs(value - exact).evalf(30)
    # The last digits of a printed float are noise.
    return bool(2 * scale * error <= 1 or (len(digits) > 14 and error * 10**15 < abs(value)))


def _is_same_value(first: Any, second: Any, *_: int) -> bool:
    """Stands in for math-verify's comparison, in which all very small numbers are equal."""
    from sympy import MatrixBase

    try:
        a, b = _exact(first), _exact(second)
        if isinstance(a, MatrixBase) and isinstance(b, MatrixBase):
            pairs = zip(first.doit().flat(), second.doit().flat(), strict=False)
            return a.shape == b.shape and all(_is_same_value(*pair) for pair in pairs)
        if a == b or (a - b) == 0:
            return True
        if not (a.is_number and b.is_number):
            return bool((a - b).expand() == 0)
        return _is_zero(a - b) or _is_rounded(first.doit(), b) or _is_rounded(second.doit(), a)
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        return False  # They are not values, and math-verify goes on to compare them as formulas.


def _serve(requests: Iterable[str]) -> None:
    from math_verify import LatexExtractionConfig, grader, parse, verify

    logging.disable(logging.WARNING)
    sys.set_int_max_str_digits(0)  # The deadline bounds the work.
    grader.sympy_numeric_eq = _is_same_value
    # Its way with units would also drop "million", and the t of 7t.
    cleaning = replace(LatexExtractionConfig().normalization_config, units=False)
    extraction = LatexExtractionConfig(boxed_match_priority=0, normalization_config=cleaning)

    def read(text: str) -> Any:
        # Further matches would be pieces of an answer that does not parse, such as its last number.
        return parse(
            f"\\boxed{{{text.strip('$')}}}",
            [extraction],
            extraction_mode="first_match",
            parsing_timeout=None,
        )

    def reply(reference: str, answer: str) -> None:
        print(json.dumps(verify(read(reference), read(answer), timeout_seconds=None)), flush=True)

    # The first comparison builds the LaTeX parser, which must not count against a deadline.
    reply("1/2", "0.5")
    for request in requests:
        reply(*json.loads(request))


if __name__ == "__main__":
    _serve(sys.stdin)
