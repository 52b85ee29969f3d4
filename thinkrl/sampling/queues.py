"""Submitting requests one at a time, to any sampler."""

import threading
from collections import deque
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Protocol

from thinkrl.data.records import Trace
from thinkrl.sampling.sampler import Request, Sampler
from thinkrl.sampling.vllm import VLLMSampler
from thinkrl.utils.workers import fulfil


class RequestQueue(Protocol):
    """Takes requests from any thread. The thread that opened it calls `step` to have them sampled.

    Attributes:
        is_repeatable: Whether the same calls in the same order give the same bits.
    """

    is_repeatable: bool

    def submit(self, request: Request) -> Future[Trace]:
        """Queue a request. It can be cancelled until the next `step`."""

    def step(self) -> bool:
        """Do some of the work, or return False if there is none for this thread."""


def open_queue(sampler: Sampler) -> AbstractContextManager[RequestQueue]:
    """Return the sampler's own queue for a block, or else one that calls its `sample`."""
    if isinstance(sampler, VLLMSampler):
        return nullcontext(ServerQueue(sampler))
    # A subclass that overrides only `sample` must still have it called.
    for owner in type(sampler).__mro__:
        if "serving" in vars(owner):
            queue: AbstractContextManager[RequestQueue] = owner.serving(sampler)  # type: ignore[attr-defined]
            return queue
        if "sample" in vars(owner):
            break
    return nullcontext(BatchingQueue(sampler))


def keeping_cache(sampler: Sampler, *, is_reused: bool = True) -> AbstractContextManager[None]:
    """See `LocalSampler.keeping_cache`. For other samplers it does nothing."""
    own = getattr(sampler, "keeping_cache", None)
    return own(is_reused=is_reused) if own else nullcontext()


class Inbox:
    """The requests that have been submitted since the last step."""

    def __init__(self) -> None:
        self._submitted: deque[tuple[Request, Future[Trace]]] = deque()

    def submit(self, request: Request) -> Future[Trace]:
        """See `RequestQueue.submit`."""
        future: Future[Trace] = Future()
        self._submitted.append((request, future))
        return future

    def _take(self) -> list[tuple[Request, Future[Trace]]]:
        taken = [self._submitted.popleft() for _ in range(len(self._submitted))]
        return [pair for pair in taken if pair[1].set_running_or_notify_cancel()]


class BatchingQueue(Inbox):
    """A `RequestQueue` whose step is one call of `sample`, with all that has been submitted."""

    is_repeatable = True

    def __init__(self, sampler: Sampler) -> None:
        super().__init__()
        self._sampler = sampler

    def step(self) -> bool:
        if not (taken := self._take()):
            return False
        try:
            traces = self._sampler.sample([request for request, _ in taken])
        except Exception as error:
            for _, future in taken:
                future.set_exception(error)
            raise
        for (_, future), trace in zip(taken, traces, strict=True):
            future.set_result(trace)
        return True


class ServerQueue:
    """A `RequestQueue` for a sampler whose server does the batching. Each request has a thread."""

    is_repeatable = False

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def submit(self, request: Request) -> Future[Trace]:
        future: Future[Trace] = Future()
        ask = partial(fulfil, lambda: self._sampler.sample([request])[0], future)
        threading.Thread(target=ask, name="thinkrl-request", daemon=True).start()
        return future

    def step(self) -> bool:
        return False
