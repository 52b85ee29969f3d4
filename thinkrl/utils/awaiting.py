"""Calling users' functions, which may be `async`, from plain code.

All coroutines share one event loop, in a thread of its own: notebooks already run a loop, and a
client binds to the first one that uses it.
"""

import asyncio
import inspect
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any

from thinkrl.utils.workers import Worker, fulfil

_POLL_SECONDS = 0.2

_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def result_of(returned: Any) -> Any:
    """Return what a function returned, after awaiting it if it is awaitable.

    If a `Worker` waits, the coroutine's code runs on that worker, so it can use what is bound to
    the thread, such as a sqlite connection. If the wait is interrupted, the coroutine is cancelled.
    """
    if not inspect.isawaitable(returned):
        return returned

    async def finish() -> Any:
        return await returned

    waiter = _Waiter() if isinstance(threading.current_thread(), Worker) else None
    with in_background(finish(), waiter) as outcome:
        if waiter is not None:
            waiter.serve_until(outcome)
        return outcome.result()


@contextmanager
def in_background(
    coroutine: Coroutine[Any, Any, Any], waiter: "_Waiter | None" = None
) -> Iterator[Future[Any]]:
    """Start a coroutine on the shared loop, and cancel it if it outlasts the block."""
    context = copy_context()
    context.run(_waiter.set, waiter)
    outcome = context.run(asyncio.run_coroutine_threadsafe, coroutine, _event_loop())
    try:
        yield outcome
    finally:
        outcome.cancel()


class _Waiter:
    """A thread that runs its coroutine's callbacks, while the loop's own thread stands still."""

    def __init__(self) -> None:
        self._callbacks = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        self._is_serving = True

    def run(self, callback: Callable[[], Any]) -> None:
        """Hand a callback over. A task that outlives the wait goes on in the loop's thread."""
        handed: Future[Any] = Future()
        self._callbacks.put((callback, handed))
        while self._is_serving and not handed.done():
            wait([handed], _POLL_SECONDS)
        if handed.cancel():
            callback()
        else:
            handed.result()

    def serve_until(self, outcome: Future[Any]) -> None:
        def serve(callback: Callable[[], Any]) -> None:
            try:
                callback()
            finally:
                self._is_serving = not outcome.done()

        asyncio._set_running_loop(_event_loop())
        try:
            while not outcome.done():
                # A thread can be interrupted only between two waits.
                with suppress(queue.Empty):
                    callback, handed = self._callbacks.get(timeout=_POLL_SECONDS)
                    fulfil(partial(serve, callback), handed)
        finally:
            self._is_serving = False
            asyncio._set_running_loop(None)


_waiter: ContextVar[_Waiter | None] = ContextVar("waiter")


class _Loop(asyncio.SelectorEventLoop):
    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        """Every step of a task is scheduled here, with the context that it has inherited."""
        if context is None or (waiter := context.get(_waiter)) is None:
            return super().call_soon(callback, *args, context=context)
        step = partial(context.run, callback, *args)
        return super().call_soon(waiter.run, step, context=Context())

    def run_despite_exits(self) -> None:
        # asyncio gives these to the task that raised them, and then also ends the loop.
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()


def _event_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if not _loops:
            _loops.append(loop := _Loop())
            # Debug mode would refuse the calls that a waiter's thread makes.
            loop.set_debug(False)
            threading.Thread(
                target=loop.run_despite_exits, name="thinkrl-async", daemon=True
            ).start()
    return _loops[0]


if hasattr(os, "register_at_fork"):
    # The loop's thread does not survive a fork.
    os.register_at_fork(after_in_child=_loops.clear)
