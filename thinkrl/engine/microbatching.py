"""Dividing the forward passes over a batch among the ranks.

Every rank holds the whole batch, and only the passes are divided. So a statistic of the batch is
the same on any number of ranks, and an algorithm is written as if for one process.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from thinkrl.data.batch import Batch
from thinkrl.engine.base import Engine
from thinkrl.engine.ranks import Ranks
from thinkrl.models.policies.base import Policy, Scores

Result = TypeVar("Result")


class Passes(NamedTuple):
    """The passes of one rank, each as the rows that it covers.

    Attributes:
        parts: Its own passes.
        idle_parts: Passes whose results do not count. Under sharded weights, they keep the rank
            in step with those that have more to do.
    """

    parts: list[list[int]]
    idle_parts: list[list[int]]


def share_of(batch: Batch, policy: Policy, max_tokens: int, engine: Engine) -> Passes:
    """Give this rank a stretch of the rows, in parts of at most `max_tokens`."""
    ranks = engine.ranks
    if ranks.count == 1 or batch.num_rows == 0:
        return Passes(policy.split(batch, max_tokens), [])
    lengths = batch["attention_mask"].sum(1).cpu()
    unit_of_row = batch.get("unit_ids", torch.arange(batch.num_rows)).cpu()
    unit_of_row = unit_of_row.unique(return_inverse=True)[1]
    costs = torch.bincount(unit_of_row, lengths.double())
    # A unit goes to the rank in whose stretch of the tokens its middle falls. Neighbours share
    # their prompt, and so mostly stay together.
    owners = ((costs.cumsum(0) - costs / 2) / (costs.sum() + 1) * ranks.count).long()
    own_rows = (owners[unit_of_row] == ranks.index).nonzero()[:, 0]
    parts = [own_rows[part].tolist() for part in policy.split(batch.select(own_rows), max_tokens)]
    if not engine.in_lockstep:
        return Passes(parts, [])
    most = max(ranks.on_each(lambda: len(parts), "dividing a batch"))
    cheapest = (unit_of_row == costs.argmin()).nonzero()[:, 0].tolist()
    return Passes(parts, [cheapest] * (most - len(parts)))


def make_passes(engine: Engine, passes: Callable[[], Result], phase: str) -> Result:
    """Return `passes()`. Where ranks make them alone, all learn of a failure, and so can save."""
    if engine.ranks.count == 1 or engine.in_lockstep:
        return passes()
    results: list[Result] = []
    engine.ranks.on_each(lambda: results.append(passes()), phase)
    return results[0]


def add_up_scores(scores: Scores, share: Passes, ranks: Ranks) -> Scores:
    """Join the ranks' scores. One without rows first learns each quantity's shape and type."""
    if ranks.count == 1:
        return scores
    own = {name: (t.shape, t.dtype) for name, t in scores.quantities.items() if share.parts}
    layout = next(filter(None, ranks.on_each(lambda: own, "scoring a batch")), {})
    if layout and not own:
        zeros = scores.quantities
        scores = Scores({n: zeros[n].new_zeros(size, dtype=t) for n, (size, t) in layout.items()})
    ranks.add_up(list(scores.quantities.values()), "scoring a batch")
    return scores
