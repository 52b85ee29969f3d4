"""Calling users' functions, which may be `async`, from plain code."""

import asyncio
import inspect
import threading
from typing import Any

_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []


def result_of(returned: Any) -> Any:
    """Return what a function returned, after awaiting it if it is awaitable."""
    if not inspect.isawaitable(returned):
        return returned

    async def wait() -> Any:
        return await returned

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop()).result()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop in a thread of its own: notebooks already run one, and clients bind to theirs."""
    with _lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(
                target=_loops[0].run_forever, name="thinkrl-async", daemon=True
            ).start()
    return _loops[0]
