"""Threads for users' code, which may never return and so must never be joined."""

import ctypes
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")


class Interrupted(BaseException):
    """Ends a call that is no longer waited for. It passes the call's own `except Exception`."""


class Worker(threading.Thread):
    """A daemon thread that makes calls in order. An executor's threads would hold up the exit."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self.start()

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        """Queue a call. Its future holds whatever it raises, `SystemExit` included."""
        future: Future[Result] = Future()
        self._calls.put((call, future))
        return future

    def interrupt(self) -> None:
        """Raise `Interrupted` at the thread's next line of Python, so a loop stops taking CPU."""
        # Under a debugger or coverage, Python 3.11 hangs for as long as the exception is pending.
        if self.is_alive() and sys.gettrace() is None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self.ident or 0), ctypes.py_object(Interrupted)
            )

    def close(self) -> None:
        """Let the thread end after the calls that are queued."""
        self._calls.put(None)

    def run(self) -> None:
        # An interruption may come just after its call has returned.
        with suppress(Interrupted):
            while (queued := self._calls.get()) is not None:
                fulfil(*queued)


def fulfil(call: Callable[[], Result], future: Future[Result]) -> None:
    """Give a future the outcome of a call, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            result = call()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
