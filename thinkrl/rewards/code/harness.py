"""The two ends of a function test, which run in two sandboxes joined by a socket.

`serve` holds the program and `judge` holds the tests. Only plain values pass between them, so all
that a program can do, even by taking over its own end, is choose what its functions return.
This file is passed to each sandbox as text.
"""

import builtins
import json
import os
import sys
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from contextlib import contextmanager
from functools import partial
from types import ModuleType

_CHANNEL = 3
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
_LAZY = (range, Iterator, KeysView, ValuesView, ItemsView)  # These arrive as iterators.


class _Opaque:
    """A result that is not a plain value, such as a regex match. It equals nothing."""

    def __init__(self, truth: object) -> None:
        self._truth = bool(truth)

    def __bool__(self) -> bool:
        return self._truth


class _UnusableError(BaseException):
    """The tests cannot be run against any program."""


class _GoneError(BaseException):
    """The program ended, or sent nonsense. No `except Exception` in a test may hide it."""


def _encode(value: object, other: Callable[[object], object]) -> object:
    if isinstance(value, int) and value.bit_length() > 64:
        return {"int": hex(value)}  # Python refuses to write long integers in decimal.
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(item, other) for item in value]
    if isinstance(value, Mapping):
        return {"dict": [_encode([key, item], other) for key, item in value.items()]}
    if isinstance(value, (tuple, set, frozenset, deque, _LAZY)):
        tag = next((tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), "iter")
        return {tag: _encode(list(value), other)}
    if isinstance(value, bytes | bytearray):
        return {"bytes": value.hex()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if type(value).__module__ in ("decimal", "fractions"):
        return {type(value).__name__: str(value)}
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _encode(value.tolist(), other)
    return other(value)


def _decode(tagged: dict[str, object]) -> object:
    match next(iter(tagged.items())):
        case "int", str(digits):
            return int(digits, 16)
        case "dict", list(pairs):
            return dict(pairs)
        case "iter", list(items):
            return iter(items)
        case tag, list(items) if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](items)
        case "bytes", str(digits):
            return bytes.fromhex(digits)
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "Decimal", str(digits):
            from decimal import Decimal

            return Decimal(digits)
        case "Fraction", str(digits):
            from fractions import Fraction

            return Fraction(digits)
        case _, truth:
            return _Opaque(truth)
    raise ValueError("not a value")


def _send(line: str) -> None:
    with open(_CHANNEL, "w", closefd=False) as channel:
        channel.write(f"{line}\n")


def serve() -> None:
    """Load the program, then answer calls until the judge has finished."""
    parts = json.load(sys.stdin)
    # Not `__main__`, so that a demonstration under that guard does not run.
    sys.modules["program"] = program = ModuleType("program")
    for part in parts:
        exec(part, vars(program))  # nosec B102
    with open(_CHANNEL, closefd=False) as requests:
        for request in requests:
            name, arguments, keywords = json.loads(request, object_hook=_decode)
            try:
                result = vars(program)[name](*arguments, **keywords)
                reply = json.dumps([None, _encode(result, lambda value: {"other": bool(value)})])
            except Exception as error:
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                # A missing function must not pass a test that expects an exception.
                reply = json.dumps([kind.__name__, str(error)]) if name in vars(program) else ""
            _send(reply)
    os._exit(0)  # Threads that the program left would hold up an ordinary exit.


class _Judge:
    """Stands in for the program's functions, and prints one line for each event of the tests."""

    def __init__(self, keep_going: bool) -> None:
        self._keep_going = keep_going
        self._replies = open(_CHANNEL, "rb")  # noqa: SIM115
        self._raised: BaseException | None = None
        self._is_gone = False
        self._has_called = False

    def run(self, starter: str, script: str, names: list[str]) -> None:
        scope: dict[str, object] = {"__name__": "__main__", "__case__": self._case}
        try:
            exec(starter, scope)  # nosec B102
            scope.update({name: partial(self._call, name) for name in names})
            exec(script, scope)  # nosec B102
            if self._is_gone:
                raise _GoneError
            if not self._has_called:
                raise _UnusableError("they never call the program")
        except BaseException as error:
            self._stop(error)
        _report("finished")

    @contextmanager
    def _case(self) -> Iterator[None]:
        try:
            yield
            if self._is_gone:
                raise _GoneError
        except BaseException as error:
            if not self._keep_going or self._is_gone or self._blames_tests(error):
                self._stop(error)
            _report(self._outcome(error))
        else:
            _report("correct")

    def _call(self, name: str, /, *arguments: object, **keywords: object) -> object:
        request = json.dumps(_encode([name, arguments, keywords], _refuse))
        if not self._has_called:
            self._has_called = True
            _report("started")
        try:
            _send(request)
            raised, value = json.loads(self._replies.readline(), object_hook=_decode)
            if raised is None:
                return value
            kind = getattr(builtins, raised)
            if not issubclass(kind, Exception):
                raise TypeError(raised)
            self._raised = error = kind.__new__(kind, str(value))
        except Exception:
            self._is_gone = True
            raise _GoneError from None
        raise error

    def _blames_tests(self, error: BaseException) -> bool:
        is_theirs = isinstance(error, _UnusableError | ImportError | SystemExit)
        return error is not self._raised and (is_theirs or not self._has_called)

    def _outcome(self, error: BaseException) -> str:
        return "runtime_error" if self._is_gone or error is self._raised else "wrong"

    def _stop(self, error: BaseException) -> None:
        _report(f"unusable {error!r:.200}" if self._blames_tests(error) else self._outcome(error))
        os._exit(0)


def _refuse(value: object) -> object:
    if isinstance(value, _Opaque):
        raise TypeError("the program returned something that is not a plain value")
    raise _UnusableError(f"they pass a {type(value).__name__}, which is not a plain value")


def _report(event: str) -> None:
    print(event, file=sys.__stdout__, flush=True)


def judge() -> None:
    """Run the tests against the program at the other end."""
    starter, script, names, keep_going = json.load(sys.stdin)
    # Tests may print what the program returned, which must not be taken for an event.
    with open(os.devnull, "w") as sys.stdout:
        _Judge(keep_going).run(starter, script, names)
