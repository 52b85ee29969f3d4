"""Calling users' code with a deadline."""

import asyncio
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from thinkrl.utils.errors import StoppedError, ThinkRLError
from thinkrl.utils.stopping import watch_for_a_stop
from thinkrl.utils.workers import Interrupted, Worker

Result = TypeVar("Result")
Caller = Callable[[Callable[[], Any]], Any]

DEFAULT_DEADLINE = 600.0
USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
"""What counts as a failure of a user's code."""

_POLL_SECONDS = 0.2
# More than one prompt's completions usually are, so that a single bad row does not reach it.
_MAX_LATE_IN_A_ROW = 10


class DeadlineError(ThinkRLError):
    """A user's code did not return in time."""

    @classmethod
    def after(cls, seconds: float) -> "DeadlineError":
        """Return the error of a call that was given up."""
        return cls(f"it did not return in {seconds:g} s (if it is only slow, raise its 'deadline')")

    @classmethod
    def skipped(cls, num_late: int) -> "DeadlineError":
        """Return the error of a call that was not made, as all calls seem to hang."""
        return cls(f"it was not called, as {num_late} calls in a row had missed their deadline")


def call_within(seconds: float, call: Callable[[], Result]) -> Result:
    """Return `call()`, or raise a `DeadlineError`."""
    with deadline_for_each(seconds) as within:
        result: Result = within(call)
        return result


@contextmanager
def deadline_for_each(seconds: float) -> Iterator[Caller]:
    """Yield a function that makes a call and returns its result, or raises a `DeadlineError`.

    The main thread makes the calls itself, as much reward code works only there: it sets alarms,
    or uses a connection or a CUDA device that belongs to that thread.
    """
    is_main = threading.current_thread() is threading.main_thread()
    # None is a handler that was not set from Python, and so could not be put back.
    can_signal = hasattr(signal, "SIGURG") and signal.getsignal(signal.SIGURG) is not None
    num_late = 0
    with ExitStack() as cleanup:
        make: Caller = partial(_call_on_a_new_worker, seconds)
        if is_main and can_signal:
            make = _Watchdog(seconds, cleanup).make

        def within(call: Callable[[], Any]) -> Any:
            nonlocal num_late
            if num_late >= _MAX_LATE_IN_A_ROW:
                raise DeadlineError.skipped(num_late)
            earlier, num_late = num_late, 0
            try:
                return make(call)
            except DeadlineError:
                num_late = earlier + 1
                raise

        yield within


def call_on_workers(
    calls: Sequence[tuple[Worker, Callable[[], Any]]], seconds: float, max_concurrent: int
) -> list[Future[Any]]:
    """Make each call on its worker, and return a finished future for each.

    A call's time runs from its start. One that is late is interrupted, and not waited for.
    """
    outcomes: list[Future[Any]] = []
    running: dict[int, float] = {}
    num_late = 0
    try:
        while True:
            room = max_concurrent - len(running) if num_late < 2 * max_concurrent else 0
            for worker, call in calls[len(outcomes) : len(outcomes) + room]:
                running[len(outcomes)] = time.monotonic() + seconds
                outcomes.append(worker.submit(call))
            if not running:
                break
            wait([outcomes[i] for i in running], min(seconds, _POLL_SECONDS), FIRST_COMPLETED)
            for index, expiry in list(running.items()):
                if outcomes[index].done():
                    del running[index]
                    num_late = 0
                elif time.monotonic() >= expiry:
                    del running[index]
                    calls[index][0].interrupt()
                    outcomes[index], num_late = _failed(DeadlineError.after(seconds)), num_late + 1
    finally:
        for (worker, _), outcome in zip(calls, outcomes, strict=False):
            if outcome.running():
                worker.interrupt()
    return outcomes + [_failed(DeadlineError.skipped(num_late)) for _ in calls[len(outcomes) :]]


def _failed(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _call_on_a_new_worker(seconds: float, call: Callable[[], Any]) -> Any:
    with closing(Worker("thinkrl-call")) as worker:
        return call_on_workers([(worker, call)], seconds, 1)[0].result()


class _Watchdog:
    """Interrupts the main thread's call again and again, as a bare `except:` swallows one signal.

    SIGURG is ignored by default, so a late one is harmless, and it leaves SIGALRM to users.
    """

    def __init__(self, seconds: float, cleanup: ExitStack) -> None:
        self._seconds, self._expiry, self._was_interrupted = seconds, math.inf, False
        self._is_stopped, self._is_over = watch_for_a_stop(), threading.Event()
        self._thread_id = threading.get_ident()
        cleanup.callback(
            signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, self._interrupt)
        )
        cleanup.callback(self._is_over.set)
        threading.Thread(target=self._watch, name="thinkrl-watchdog", daemon=True).start()

    def make(self, call: Callable[[], Any]) -> Any:
        self._was_interrupted = False
        try:
            try:
                self._expiry = time.monotonic() + self._seconds
                result = None if self._is_stopped() else call()
            finally:
                self._expiry = math.inf
        except (Interrupted, *USER_ERRORS) as error:
            self._expiry = math.inf
            if not self._was_interrupted:
                raise
            # The traceback shows the line at which it was stuck.
            raise DeadlineError.after(self._seconds).with_traceback(error.__traceback__) from None
        if self._is_stopped():
            raise StoppedError("The run is stopping.")
        # What a call returns after catching the interruption is a fallback, and no result.
        if self._was_interrupted:
            raise DeadlineError.after(self._seconds)
        return result

    def _watch(self) -> None:
        while not self._is_over.wait(min(self._seconds, _POLL_SECONDS)):
            if self._is_due():
                signal.pthread_kill(self._thread_id, signal.SIGURG)

    def _interrupt(self, *_: Any) -> None:
        if self._is_due():
            self._was_interrupted = True
            raise Interrupted

    def _is_due(self) -> bool:
        return self._expiry < math.inf and (time.monotonic() >= self._expiry or self._is_stopped())
