"""Calling users' code with a deadline."""

import asyncio
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, TypeVar

from thinkrl.utils.errors import StoppedError, ThinkRLError
from thinkrl.utils.stopping import watch_for_a_stop
from thinkrl.utils.workers import Interrupted, Worker, fulfil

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


class WorkerCalls:
    """Makes calls on workers, up to `max_concurrent` at a time, for as long as it is polled.

    A call's time runs from its start. One that is late is interrupted, and not waited for.
    """

    def __init__(self, seconds: float, max_concurrent: int) -> None:
        self._seconds, self._max_concurrent = seconds, max_concurrent
        self._queued: deque[tuple[Worker, Callable[[], Any], Future[Any]]] = deque()
        self._running: dict[Future[Any], tuple[Worker, float, Future[Any]]] = {}
        self._num_late = 0

    def submit(self, worker: Worker, call: Callable[[], Any]) -> Future[Any]:
        """Queue a call. Only `poll` finishes its future."""
        outcome: Future[Any] = Future()
        self._queued.append((worker, call, outcome))
        return outcome

    def poll(self) -> None:
        """Take in the calls that have ended or are late, and start others."""
        for made, (worker, expiry, outcome) in list(self._running.items()):
            if made.done():
                self._num_late = 0
                fulfil(made.result, outcome)
            elif time.monotonic() >= expiry:
                worker.interrupt()
                self._num_late += 1
                outcome.set_exception(DeadlineError.after(self._seconds))
            else:
                continue
            del self._running[made]
        if self._num_late < 2 * self._max_concurrent:
            while self._queued and len(self._running) < self._max_concurrent:
                worker, call, outcome = self._queued.popleft()
                expiry = time.monotonic() + self._seconds
                self._running[worker.submit(call)] = worker, expiry, outcome
        elif not self._running:
            while self._queued:
                self._queued.popleft()[2].set_exception(DeadlineError.skipped(self._num_late))
            self._num_late = 0

    def wait(self, others: Iterable[Future[Any]] = ()) -> None:
        """Sleep until a call or one of `others` ends, or it is time to poll."""
        wait([*self._running, *others], min(self._seconds, _POLL_SECONDS), FIRST_COMPLETED)

    def finish(self) -> None:
        """Poll until every future is done."""
        self.poll()
        while self._running:
            self.wait()
            self.poll()

    def close(self) -> None:
        """Interrupt the calls that are running."""
        for made, (worker, _, _) in self._running.items():
            if made.running():
                worker.interrupt()


def call_on_workers(
    calls: Sequence[tuple[Worker, Callable[[], Any]]], seconds: float, max_concurrent: int
) -> list[Future[Any]]:
    """Make each call on its worker, as `WorkerCalls` does, and return their finished futures."""
    with closing(WorkerCalls(seconds, max_concurrent)) as making:
        outcomes = [making.submit(worker, call) for worker, call in calls]
        making.finish()
    return outcomes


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
