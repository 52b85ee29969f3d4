"""Where rollouts run: in this process, or in background threads against a server."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from thinkrl.data.records import Task
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.integration.vllm_client import WeightsLostError
from thinkrl.rollouts.base import Groups, Rollout, Seeds, SingleTurnRollout
from thinkrl.sampling.colocated import ColocatedSampler
from thinkrl.sampling.queues import keeping_cache
from thinkrl.sampling.sampler import Sampler, SamplingParams
from thinkrl.utils.logging import logger
from thinkrl.utils.memory import explaining_memory
from thinkrl.utils.stopping import unless_stopped
from thinkrl.utils.workers import fulfil

_MAX_RESTARTS_IN_A_ROW = 3


class RolloutRequest(NamedTuple):
    """One call of a `Rollout`, which lacks only its sampler."""

    rollout: Rollout
    tasks: Sequence[Task]
    params: SamplingParams
    seeds: Seeds


class Runner:
    """Runs rollouts. Every rank makes the same calls, samples a share, and gets all the episodes.

    Args:
        make_sampler: Called at the first use, so that a command can check its input before that.
        ranks: The processes.
        with_weights: Gives the sampler's policy its unsharded weights for a block.

    Attributes:
        sync_metrics: Those of the last weight sync.
    """

    def __init__(
        self,
        make_sampler: Callable[[], Sampler],
        ranks: Ranks = ALONE,
        with_weights: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._make_sampler, self._ranks, self._with_weights = make_sampler, ranks, with_weights
        self._version: int | None = None
        self.sync_metrics: dict[str, float] = {}

    @cached_property
    def sampler(self) -> Sampler:
        """The sampler. A search, whose results are trees and not episodes, calls it directly."""
        return self._make_sampler()

    def run(
        self, request: RolloutRequest, version: int = 0, started: Future[Groups] | None = None
    ) -> Groups:
        """Return the episodes of a request.

        Args:
            request: What to sample.
            version: That of the policy's current weights, which the sampler has afterwards.
            started: What `start` returned for the request, if it was called.
        """
        (rollout, tasks, params, seeds), ranks = request, self._ranks
        own = slice(*(len(tasks) * i // ranks.count for i in (ranks.index, ranks.index + 1)))
        outcome: Future[Groups] = Future()
        with explaining_memory("sampling or scoring"), self._with_weights():
            self._sync(version)
            work = partial(rollout, tasks[own], self.sampler, params, seeds[own])
            # Not as a callback of `ranks`, which would bury the sampler in tracebacks and profiles.
            try:
                # A resumed run would lack the cache of an earlier rollout, and round otherwise.
                is_reused = not isinstance(rollout, SingleTurnRollout)
                with keeping_cache(self.sampler, is_reused=is_reused):
                    outcome.set_result(unless_stopped(work) if tasks[own] else [])
            except (Exception, SystemExit) as error:
                outcome.set_exception(error)
            return [
                group for share in ranks.all_gather(outcome.result, "sampling") for group in share
            ]

    def start(self, request: RolloutRequest) -> Future[Groups] | None:
        """Begin a request in the background with the sampler's weights, if that is possible."""
        return None

    def settle(self) -> None:
        """Wait until nothing is being sampled."""

    def _sync(self, version: int) -> None:
        if version != self._version:
            self._version = None
            self.sync_metrics = self.sampler.sync_weights(version)
            self._version = version


class ColocatedRunner(Runner):
    """A `Runner` of a `ColocatedSampler`, whose server has the GPU's memory only in a rollout."""

    def run(
        self, request: RolloutRequest, version: int = 0, started: Future[Groups] | None = None
    ) -> Groups:
        sampler = cast(ColocatedSampler, self.sampler)
        if self._ranks.on_main(sampler.restart_if_crowded, "restarting vLLM"):
            self._version = None
        groups = super().run(request, version, started)
        self._ranks.on_main(sampler.sleep, "putting vLLM to sleep")
        return groups


class ServerRunner(Runner):
    """A `Runner` in which threads of the main rank run the rollouts, while training goes on.

    Args:
        sampler: Has weights of its own, and can be called from several threads.
        ranks: The processes.
        max_requests: The most requests that run at a time.
    """

    def __init__(self, sampler: Sampler, ranks: Ranks, max_requests: int) -> None:
        super().__init__(lambda: sampler, ranks)
        self._slots = threading.Semaphore(max_requests)
        self._started: list[Future[Groups]] = []

    def run(
        self, request: RolloutRequest, version: int = 0, started: Future[Groups] | None = None
    ) -> Groups:
        """If the server restarts, it gets the weights and the request again."""
        num_restarts = 0
        while True:
            if started is None:
                self._sync(version)
                started = self.start(request)
            try:
                groups = self._ranks.on_main(started.result, "sampling")
                break
            except WeightsLostError as error:
                if num_restarts == _MAX_RESTARTS_IN_A_ROW:
                    raise
                logger.warning(f"{error} Sending the weights again.")
                self._version, started, num_restarts = None, None, num_restarts + 1
        # A request that was started ahead finishes before the server gets newer weights.
        self._sync(version)
        return groups

    def start(self, request: RolloutRequest) -> Future[Groups]:
        future: Future[Groups] = Future()

        def run_in_a_slot() -> None:
            rollout, tasks, params, seeds = request
            with self._slots:
                fulfil(partial(rollout, tasks, self.sampler, params, seeds), future)

        if self._ranks.is_main:
            # A daemon, so that a rollout which is stuck in a user's code cannot hold up the exit.
            threading.Thread(target=run_in_a_slot, name="thinkrl-rollout", daemon=True).start()
            self._started = [other for other in self._started if not other.done()] + [future]
        return future

    def settle(self) -> None:
        self._ranks.on_main(lambda: bool(wait(self._started)), "sampling")

    def close(self) -> None:
        """Drop the requests that have not begun."""
        for future in self._started:
            future.cancel()
