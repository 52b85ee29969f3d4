"""Where rollouts are played: on every rank with the trained weights, or on a server."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from thinkrl.data.records import Task
from thinkrl.engine.ranks import Ranks
from thinkrl.integration.vllm_client import WeightsLostError
from thinkrl.rollouts.base import Groups, Rollout, Seeds
from thinkrl.sampling.sampler import Sampler, SamplingParams
from thinkrl.utils.logging import logger
from thinkrl.utils.workers import fulfil

_MAX_RESTARTS_IN_A_ROW = 3


@dataclass(frozen=True)
class Order:
    """One call of a `Rollout`, which lacks only its sampler."""

    rollout: Rollout
    tasks: Sequence[Task]
    params: SamplingParams
    seeds: Seeds


@dataclass(frozen=True)
class Pending:
    """The episodes of an order that has been started. Call it to wait for them.

    Attributes:
        wait: Takes the current weights' version.
        peek: Gives them to the main rank if they are there already. It talks to no other.
    """

    wait: Callable[[int], Groups]
    peek: Callable[[], Groups | None] = lambda: None

    def __call__(self, version: int) -> Groups:
        """Return the episodes. Every rank must call it."""
        return self.wait(version)


class Runner(Protocol):
    """Plays orders out. Every rank makes the same calls, and gets all the episodes."""

    def sync(self, version: int) -> dict[str, float]:
        """Give the sampler the current weights unless it has them, and return their metrics."""

    def start(self, order: Order) -> Pending:
        """Begin an order, in the background if that is possible."""

    def settle(self) -> None:
        """Wait until nothing is being sampled."""


class LocalRunner:
    """A `Runner` in which each rank plays a share of the tasks, once they are waited for.

    Args:
        sampler: Writes the answers.
        with_weights: Gives the sampler's policy its whole weights for a block.
        ranks: The processes.
    """

    def __init__(
        self,
        sampler: Sampler,
        with_weights: Callable[[], AbstractContextManager[Any]],
        ranks: Ranks,
    ) -> None:
        self._sampler = sampler
        self._with_weights = with_weights
        self._ranks = ranks

    def sync(self, version: int) -> dict[str, float]:
        return self._sampler.sync_weights(version)

    def start(self, order: Order) -> Pending:

        def play(indices: Sequence[int]) -> Groups:
            tasks, seeds = [order.tasks[i] for i in indices], [order.seeds[i] for i in indices]
            return order.rollout(tasks, self._sampler, order.params, seeds)

        def play_all(version: int) -> Groups:
            with self._with_weights():
                return self._ranks.spread(play, range(len(order.tasks)), "sampling")

        return Pending(play_all)

    def settle(self) -> None:
        """See `Runner.settle`. Nothing is sampled in the background."""


class ServerRunner:
    """A `Runner` in which threads of the main rank play the tasks, while training goes on.

    Args:
        sampler: Has weights of its own, and can be called from several threads.
        ranks: The processes.
        max_orders: The most orders that are played at a time.
    """

    def __init__(self, sampler: Sampler, ranks: Ranks, max_orders: int) -> None:
        self._sampler = sampler
        self._ranks = ranks
        self._slots = threading.Semaphore(max_orders)
        self._started: list[Future[Groups]] = []
        self._version: int | None = None
        self._metrics: dict[str, float] = {}

    def sync(self, version: int) -> dict[str, float]:
        """See `Runner.sync`. The first call always sends the weights, also after a resume."""
        if version != self._version:
            self._version = None
            self._metrics = self._sampler.sync_weights(version)
            self._version = version
        return self._metrics

    def start(self, order: Order) -> Pending:
        """See `Runner.start`. If the server restarts, it gets the weights and the order again."""
        future = self._submit(order)

        def finish(version: int) -> Groups:
            attempt = future
            for _ in range(_MAX_RESTARTS_IN_A_ROW):
                try:
                    return self._ranks.on_main(attempt.result, "sampling")
                except WeightsLostError as error:
                    logger.warning(f"{error} Sending the weights again.")
                self._version = None
                self.sync(version)
                attempt = self._submit(order)
            return self._ranks.on_main(attempt.result, "sampling")

        def peek() -> Groups | None:
            return future.result() if future.done() and future.exception() is None else None

        return Pending(finish, peek)

    def settle(self) -> None:
        self._ranks.on_main(lambda: bool(wait(self._started)), "sampling")

    def close(self) -> None:
        """Drop the orders that have not begun."""
        for future in self._started:
            future.cancel()

    def _submit(self, order: Order) -> "Future[Groups]":
        if not self._ranks.is_main:
            return Future()
        future: Future[Groups] = Future()
        rollout = partial(order.rollout, order.tasks, self._sampler, order.params, order.seeds)

        def play() -> None:
            with self._slots:
                fulfil(rollout, future)

        # A daemon, so that a rollout which is stuck in a user's code cannot hold up the exit.
        threading.Thread(target=play, name="thinkrl-rollout", daemon=True).start()
        self._started = [other for other in self._started if not other.done()] + [future]
        return future
