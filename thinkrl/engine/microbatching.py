"""Splitting a batch into micro-batches, and those among the ranks.

Every rank knows the whole batch, and only the passes are divided. So a statistic of the batch is
the same on any number of ranks, and an algorithm is written as if for one process.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from thinkrl.data.batch import Batch
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.models.policies.base import Policy, Quantity, Scores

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


@dataclass(frozen=True)
class DataParallel:
    """How the ranks divide the rows of a batch.

    Attributes:
        ranks: The processes.
        in_lockstep: Whether a pass has collectives in it, so that all ranks must make as many.
        ranks_per_pass: How many neighbours get the same rows, and divide the work inside a pass.
    """

    ranks: Ranks = ALONE
    in_lockstep: bool = False
    ranks_per_pass: int = 1

    @property
    def size(self) -> int:
        """The number of shares."""
        return self.ranks.count // self.ranks_per_pass

    def split(self, batch: Batch, policy: Policy, max_tokens: int) -> MicroBatches:
        """Give this rank a contiguous share of the rows, in passes of at most `max_tokens`."""
        if self.size == 1 or batch.num_rows == 0:
            return MicroBatches(policy.split(batch, max_tokens), [])
        unit_of_row = batch.get("unit_ids", torch.arange(batch.num_rows)).cpu()
        unit_of_row = unit_of_row.unique(return_inverse=True)[1]
        costs = torch.bincount(unit_of_row, batch.lengths.double())
        # A unit goes to the rank in whose share of the tokens its middle falls. Neighbours share
        # their prompt, and so mostly stay together.
        owners = ((costs.cumsum(0) - costs / 2) / (costs.sum() + 1) * self.size).long()
        rows = (owners[unit_of_row] == self.ranks.index // self.ranks_per_pass).nonzero()[:, 0]
        parts = [rows[part].tolist() for part in policy.split(batch.select(rows), max_tokens)]
        if not self.in_lockstep:
            return MicroBatches(parts, [])
        most = max(self.ranks.all_gather(lambda: len(parts), "dividing a batch"))
        cheapest = (unit_of_row == costs.argmin()).nonzero()[:, 0].tolist()
        return MicroBatches(parts, [cheapest] * (most - len(parts)))

    def make_passes(self, passes: Callable[[], Result], phase: str) -> Result:
        """Return `passes()`. Where ranks make them alone, all learn of a failure, and can save."""
        if self.ranks.count == 1 or self.in_lockstep:
            return passes()
        results: list[Result] = []
        self.ranks.all_gather(lambda: results.append(passes()), phase)
        return results[0]

    def of_each_share(self, own: Result, phase: str) -> list[Result]:
        """Give every rank one result for each share of the rows."""
        return self.ranks.all_gather(lambda: own, phase)[:: self.ranks_per_pass]

    @torch.no_grad()
    def score(
        self, policy: Policy, batch: Batch, max_tokens: int, want: Sequence[Quantity]
    ) -> Scores:
        """Score a batch of any size without gradients, and give every rank all the scores."""
        share = self.split(batch, policy, max_tokens)
        passes = partial(policy.score_parts, batch.to(policy.device), share.own, want)
        scores = self.make_passes(passes, "scoring a batch")
        for rows in share.dummies:
            policy.score(batch.select(rows), want)
        return scores if self.ranks.count == 1 else self._joined(scores, share)

    def _joined(self, scores: Scores, share: MicroBatches) -> Scores:
        """A rank without rows first learns each quantity's shape and type."""
        counts = share.own and self.ranks.index % self.ranks_per_pass == 0
        own = {name: (t.shape, t.dtype) for name, t in scores.quantities.items() if counts}
        forms = next(filter(None, self.ranks.all_gather(lambda: own, "scoring a batch")), {})
        if forms and not own:
            like = scores.quantities
            scores = Scores({n: like[n].new_zeros(size, dtype=t) for n, (size, t) in forms.items()})
        self.ranks.all_reduce(list(scores.quantities.values()), "scoring a batch")
        return scores
