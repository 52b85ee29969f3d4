"""What an update adds for a mixture of experts: the routers' balancing loss, and the load.

The loss is that of all the update's rows as one batch. How often each expert is chosen is counted
first, which fixes every token's weight, so splitting the rows changes only rounding. Each row then
adds its share in the pass that the algorithm makes of it, or else in a pass of its own.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from thinkrl.algorithms.aggregation import weighted_sum
from thinkrl.data.batch import Batch
from thinkrl.engine.base import Engine, Trainable
from thinkrl.models.experts.balancing import BalancingLoss
from thinkrl.models.experts.tally import ROW_NUMBERS, Tally
from thinkrl.models.policies.base import Quantity
from thinkrl.models.policies.transformer import TransformerPolicy


@dataclass(frozen=True)
class TrainedMixture:
    """A mixture of experts that an algorithm trains.

    Attributes:
        name: Its name among the trainables.
        prefix: What the names of its metrics start with.
        policy: The model.
        loss: The balancing loss that its config asks for, if any.
    """

    name: str
    prefix: str
    policy: TransformerPolicy
    loss: BalancingLoss | None

    @classmethod
    def among(cls, trainables: Mapping[str, Trainable]) -> list["TrainedMixture"]:
        """Return those of the trainables that are mixtures."""
        mixtures = []
        for place, (name, trainable) in enumerate(trainables.items()):
            if isinstance(policy := trainable.module, TransformerPolicy):
                loss = policy.mixture.balancing_loss()
                if not policy.mixture.is_dense:
                    mixtures.append(cls(name, f"{name}/" if place else "", policy, loss))
        return mixtures


class Routing:
    """The routing of one update. Without a mixture it does nothing.

    Args:
        mixtures: The models to follow.
        frozen: The names of those that the update leaves alone, and that so need no loss.
        batch: All the rows of the update, before the algorithm leaves any out.
        engine: What applies the gradient.
        max_tokens: The most tokens in one pass.

    Attributes:
        batch: The rows, with a number each.
    """

    def __init__(
        self,
        mixtures: Collection[TrainedMixture],
        frozen: Collection[str],
        batch: Batch,
        engine: Engine,
        max_tokens: int,
    ) -> None:
        self._engine, self._max_tokens = engine, max_tokens
        self._losses = {m: m.loss for m in mixtures if m.loss and m.name not in frozen}
        self._tallies = {m: Tally(self._losses.get(m)) for m in mixtures}
        self._counts: dict[TrainedMixture, Tensor] = {}
        numbers = torch.arange(batch.num_rows, device=batch.device)
        self.batch = batch.with_columns(**{ROW_NUMBERS: numbers}) if mixtures else batch

    def without_repeats(self, weighed: Batch) -> Batch:
        """Let only one copy count of a row that an algorithm has repeated."""
        if not self._tallies or ROW_NUMBERS not in weighed:
            return weighed
        numbers = weighed[ROW_NUMBERS]
        ordered, order = numbers.sort(stable=True)
        follows_its_copy = ordered.diff(prepend=ordered[:1] - 1) == 0
        is_repeat = torch.empty_like(follows_its_copy).scatter_(0, order, follows_its_copy)
        return weighed.with_columns(**{ROW_NUMBERS: numbers.masked_fill(is_repeat, -1)})

    def count_ahead(self, num_passes: int) -> None:
        """Count the experts' tokens, unless this rank's `num_passes` may be all that there are."""
        is_alone = self._engine.ranks.count == 1 and not self._engine.in_lockstep
        if torch.is_grad_enabled() and not (is_alone and num_passes <= 1):
            for mixture in self._losses:
                self._all_counts(mixture)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Follow the passes that the algorithm makes in the block."""
        with ExitStack() as stack:
            for mixture, tally in self._tallies.items():
                stack.enter_context(mixture.policy.mixture.tallying(tally))
            yield

    def plus_latest(self, loss: Tensor) -> Tensor:
        """Add the share of the balancing loss that the rows recorded since the last call have."""
        for mixture, balancing in self._losses.items():
            if (probabilities := self._tallies[mixture].take_latest()) is not None:
                counts = self._all_counts(mixture).to(probabilities.device)
                loss = loss + balancing.coef * balancing.value(counts, probabilities)
        return loss

    def finish(self, terms: Mapping[str, float]) -> dict[str, float]:
        """Pass the rows that the algorithm has not, and return its `terms` with the routing's."""
        metrics = dict(terms)
        for mixture, tally in self._tallies.items():
            total = self._over_ranks(tally)
            if (balancing := self._losses.get(mixture)) and self.batch.num_rows:
                if len(total.rows) < self.batch.num_rows:
                    self._pass(mixture, self._rows_besides(total.rows), tally)
                    total = self._over_ranks(tally)
                value = float(balancing.value(total.counts, total.probabilities))
                metrics[f"{mixture.prefix}aux_loss"] = value
                metrics["loss"] += balancing.coef * value
            metrics |= {mixture.prefix + name: v for name, v in total.load_metrics().items()}
        return metrics

    def finish_whole(self, terms: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Like `finish`, for a loss that one process takes of the whole batch as one graph."""
        terms = dict(terms)
        for mixture, balancing in self._losses.items():
            tally = self._tallies[mixture]
            if (rest := self._rows_besides(tally.rows)).num_rows:
                with mixture.policy.mixture.tallying(tally):
                    terms["loss"] = terms["loss"] + _zero_through(mixture.policy, rest)
            if (probabilities := tally.take_latest()) is not None:
                value = balancing.value(tally.counts, probabilities)
                terms[f"{mixture.prefix}aux_loss"] = value
                terms["loss"] = terms["loss"] + balancing.coef * value
        return terms

    def _all_counts(self, mixture: TrainedMixture) -> Tensor:
        if mixture not in self._counts:
            tally = self._tallies[mixture]
            if not tally.rows or len(tally.rows) < self.batch.num_rows:
                with torch.no_grad():
                    self._pass(mixture, self.batch, tally := Tally(mixture.loss))
                tally = self._over_ranks(tally)
            self._counts[mixture] = tally.counts
        return self._counts[mixture]

    def _pass(self, mixture: TrainedMixture, batch: Batch, tally: Tally) -> None:
        """Tally rows, divided among the ranks. With gradients on, add that of their share."""
        policy = mixture.policy
        if torch.is_grad_enabled():
            self._all_counts(mixture)
        share = self._engine.data_parallel.split(batch, policy, self._max_tokens)
        for part, counts in share.of(batch):
            with policy.mixture.tallying(tally) if counts else nullcontext():
                zero = _zero_through(policy, part)
            if torch.is_grad_enabled():
                self._engine.backward(self.plus_latest(zero))

    def _rows_besides(self, rows: Collection[int]) -> Batch:
        return self.batch.select([row for row in range(self.batch.num_rows) if row not in rows])

    def _over_ranks(self, tally: Tally) -> Tally:
        own, ranks = tally.on_the_host(), self._engine.data_parallel
        return Tally.total(ranks.of_each_share(own, "counting the experts' tokens"))


def _zero_through(policy: TransformerPolicy, rows: Batch) -> Tensor:
    """Run the trunk, and return a 0 that depends on its output.

    A sharded layer gathers its weights for the backward pass when the gradient reaches its output.
    One token of each row is enough for that, and spares the head.
    """
    mask = rows["loss_mask"]
    want: Quantity = "logprobs" if policy.head_kind == "language" else "rewards"
    scores = policy.score(rows.with_columns(loss_mask=mask & (mask.cumsum(1) == 1)), (want,))
    return weighted_sum(scores.quantities[want], torch.zeros_like(mask))
