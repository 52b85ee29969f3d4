"""Splitting a batch into micro-batches, and those among the ranks.

Every rank holds the whole batch, and only the passes are divided. So a statistic of the batch is
the same on any number of ranks, and an algorithm is written as if for one process.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch

from thinkrl.data.batch import Batch
from thinkrl.engine.base import Engine
from thinkrl.engine.ranks import Ranks
from thinkrl.models.policies.base import Policy, Scores

Result = TypeVar("Result")


class MicroBatches(NamedTuple):
    """The micro-batches of one rank, each as the rows that it covers.

    Attributes:
        own: Its share of the batch.
        dummies: Their results do not count. Under sharded weights, they keep the rank in lockstep
            with those that have more to do.
    """

    own: list[list[int]]
    dummies: list[list[int]]

    def of(self, batch: Batch) -> Iterator[tuple[Batch, bool]]:
        """Yield each micro-batch, and whether it counts."""
        for number, rows in enumerate(self.own + self.dummies):
            yield batch.select(rows), number < len(self.own)


def split_for_rank(batch: Batch, policy: Policy, max_tokens: int, engine: Engine) -> MicroBatches:
    """Give this rank a contiguous share of the rows, in micro-batches of at most `max_tokens`."""
    ranks = engine.ranks
    if ranks.count == 1 or batch.num_rows == 0:
        return MicroBatches(policy.split(batch, max_tokens), [])
    lengths = batch.lengths
    unit_of_row = batch.get("unit_ids", torch.arange(batch.num_rows)).cpu()
    unit_of_row = unit_of_row.unique(return_inverse=True)[1]
    costs = torch.bincount(unit_of_row, lengths.double())
    # A unit goes to the rank in whose share of the tokens its middle falls. Neighbours share
    # their prompt, and so mostly stay together.
    owners = ((costs.cumsum(0) - costs / 2) / (costs.sum() + 1) * ranks.count).long()
    own_rows = (owners[unit_of_row] == ranks.index).nonzero()[:, 0]
    parts = [own_rows[part].tolist() for part in policy.split(batch.select(own_rows), max_tokens)]
    if not engine.in_lockstep:
        return MicroBatches(parts, [])
    most = max(ranks.all_gather(lambda: len(parts), "dividing a batch"))
    cheapest = (unit_of_row == costs.argmin()).nonzero()[:, 0].tolist()
    return MicroBatches(parts, [cheapest] * (most - len(parts)))


def make_passes(engine: Engine, passes: Callable[[], Result], phase: str) -> Result:
    """Return `passes()`. Where ranks make them alone, all learn of a failure, and so can save."""
    if engine.ranks.count == 1 or engine.in_lockstep:
        return passes()
    results: list[Result] = []
    engine.ranks.all_gather(lambda: results.append(passes()), phase)
    return results[0]


def all_reduce_scores(scores: Scores, share: MicroBatches, ranks: Ranks) -> Scores:
    """Join the ranks' scores. One without rows first learns each quantity's shape and type."""
    if ranks.count == 1:
        return scores
    own = {name: (t.shape, t.dtype) for name, t in scores.quantities.items() if share.own}
    layout = next(filter(None, ranks.all_gather(lambda: own, "scoring a batch")), {})
    if layout and not own:
        zeros = scores.quantities
        scores = Scores({n: zeros[n].new_zeros(size, dtype=t) for n, (size, t) in layout.items()})
    ranks.all_reduce(list(scores.quantities.values()), "scoring a batch")
    return scores
