"""Turning signals and `sys.exit` into an error, at a point where a run can be saved.

A signal is only noted, unless it comes during work that may be thrown away: a call of
`unless_stopped` inside a `stoppable` block. Every other such call then fails before it begins.
"""

import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from thinkrl.utils.errors import StoppedError, ThinkRLError
from thinkrl.utils.secrets import without_keys
from thinkrl.utils.terminal import discard_closed_output, has_terminal_closed

Result = TypeVar("Result")

# A scheduler signals every process, and a launcher then passes its own signal on. That is one stop.
_ECHO_SECONDS = 0.5
_HANGUP: int | None = getattr(signal, "SIGHUP", None)


class ForcedStop(KeyboardInterrupt):
    """A second signal came, so nothing more is to be saved or waited for."""


class ExitError(ThinkRLError):
    """Code that a run called has called `sys.exit`."""


class _Interruption(BaseException):
    """Passes the `except Exception` of rewards and environments."""


class _State(threading.local):
    """Handlers run in the main thread, so a run in another thread never sees a signal."""

    received: str | None = None
    received_at = 0.0
    is_stoppable = False
    is_working = False


_state = _State()
_replaced_handlers: dict[int, Any] = {}


@contextmanager
def catching_signals() -> Iterator[None]:
    """Handle SIGINT, SIGTERM and SIGHUP for the block. Outside the main thread it does nothing."""
    if threading.current_thread() is not threading.main_thread() or _replaced_handlers:
        yield
        return
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            _replace_handler(number, _on_signal)
        # Under nohup, the run is meant to outlive its terminal.
        if _HANGUP is not None and signal.getsignal(_HANGUP) is not signal.SIG_IGN:
            _replace_handler(_HANGUP, _on_signal)
        yield
    finally:
        _restore_handlers()


def hang_up() -> bool:
    """Treat a closed terminal or pipe as SIGHUP, and return whether the process survives that."""
    if _HANGUP is None:
        return False
    if _HANGUP in _replaced_handlers:
        os.kill(os.getpid(), _HANGUP)
        return True
    return signal.getsignal(_HANGUP) is signal.SIG_IGN


@contextmanager
def exit_as_error() -> Iterator[None]:
    """Turn `sys.exit` in the block into an error, as it could pass for a run that has finished."""
    try:
        yield
    except SystemExit as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        status = "" if error.code is None else without_keys(repr(error.code))
        raise ExitError(
            f"{frame.filename}, line {frame.lineno}, called sys.exit({status}) before the run had "
            "finished. Remove the call."
        ) from error


@contextmanager
def stoppable() -> Iterator[None]:
    """Let a signal end the calls of `unless_stopped` in the block."""
    if has_terminal_closed() and hang_up():
        discard_closed_output()
    _state.is_stoppable = True
    try:
        yield
    finally:
        _state.is_stoppable = False


def unless_stopped(work: Callable[[], Result]) -> Result:
    """Return `work()`. In a `stoppable` block, a signal raises a `StoppedError` in its place."""
    if not _state.is_stoppable or _state.is_working:
        return work()
    with suppress(_Interruption):
        try:
            _state.is_working = True
            if not is_stopping():
                result = work()
                # Work that caught the interruption, or whose child was signalled too, is unsound.
                if not is_stopping():
                    return result
        except Exception:
            if not is_stopping():
                raise
        finally:
            _state.is_working = False
    raise StoppedError(f"Stopped by {_state.received}.")


def is_stopping() -> bool:
    """Return whether this process has been signalled."""
    return _state.received is not None


def _on_signal(number: int, _: Any) -> None:
    if number == _HANGUP:
        discard_closed_output()
    if is_stopping():
        # A closing terminal sends several hang-ups, and none of them asks for haste.
        if number != _HANGUP and _state.received == "SIGHUP":
            _state.received_at, _state.received = time.monotonic(), signal.Signals(number).name
        elif number != _HANGUP and time.monotonic() - _state.received_at > _ECHO_SECONDS:
            raise ForcedStop
        return
    _state.received_at, _state.received = time.monotonic(), signal.Signals(number).name
    if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
        # The data loader's workers may be signalled too, and torch's handler raises at any line.
        _replace_handler(signal.SIGCHLD, lambda *_: None)
    if logging.getLogger("thinkrl").isEnabledFor(logging.WARNING):
        # The signal may have come in the middle of a write to the console.
        with suppress(OSError):
            os.write(2, b"\nSaving and stopping. Interrupt again to stop at once.\n")
    if _state.is_working:
        raise _Interruption


def watch_for_a_stop() -> Callable[[], bool]:
    """Return a function that tells any thread whether this thread's work is to be thrown away."""
    own = vars(_state)
    return lambda: bool(own.get("received") and own.get("is_working"))


def _replace_handler(number: int, handler: Callable[..., None]) -> None:
    # None is a handler that was not set from Python, and so could not be put back.
    if signal.getsignal(number) is not None:
        _replaced_handlers[number] = signal.signal(number, handler)


def _restore_handlers() -> None:
    while _replaced_handlers:
        signal.signal(*_replaced_handlers.popitem())
    _state.received, _state.is_working = None, False


if hasattr(os, "register_at_fork"):
    # A reward that forks a process must still be able to terminate it.
    os.register_at_fork(after_in_child=_restore_handlers)
