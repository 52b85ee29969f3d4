"""Running the searches of many problems together.

A search is a generator that is written for one problem. It yields what it needs, requests to sample
or solutions to score, and is sent the results. So the needs of all problems meet in one call, in
which the sampler and the scorer compute each shared prefix once.
"""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

from thinkrl.rewards.steps.base import Solution, StepScorer
from thinkrl.sampling.queues import keeping_cache
from thinkrl.sampling.sampler import Request, Sampler
from thinkrl.utils.errors import InputError

Result = TypeVar("Result")
Work = Generator[Sequence[Request] | Sequence[Solution], Any, Result]
"""A generator that waits for samples or scores. `yield from` gives its result."""


def run_together(
    works: Sequence[Work[Result]], sampler: Sampler, scorer: StepScorer | None = None
) -> list[Result]:
    """Run each generator to its end, and return their results in order."""
    results: dict[int, Result] = {}
    needs: dict[int, Sequence[Any]] = {}

    def advance(index: int, reply: Sequence[Any] | None) -> None:
        try:
            while not (need := works[index].send(reply)):
                reply = []
            needs[index] = need
        except StopIteration as end:
            needs.pop(index, None)
            results[index] = end.value

    for index in range(len(works)):
        advance(index, None)
    # A deeper level goes on from the cache. A resumed command would lack that of earlier problems.
    with keeping_cache(sampler):
        while needs:
            for kind in (Request, Solution):
                asking = {index: need for index, need in needs.items() if isinstance(need[0], kind)}
                if not asking:
                    continue
                items = [item for need in asking.values() for item in need]
                if kind is Solution and scorer is None:
                    raise InputError("This search scores its steps. Set step_scorer.")
                serve: Any = scorer.score if scorer and kind is Solution else sampler.sample
                replies = iter(serve(items))
                for index, need in asking.items():
                    advance(index, [next(replies) for _ in need])
    return [results[index] for index in range(len(works))]
