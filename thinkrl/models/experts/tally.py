"""Adding up, over the passes of an update, where the tokens were routed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from thinkrl.data.batch import Batch
from thinkrl.models.experts.balancing import BalancingLoss
from thinkrl.utils.errors import InputError

ROW_NUMBERS = "row_numbers"
"""The `[B]` column that tells the rows of an update apart. A row with -1 does not count."""


@dataclass
class Tally:
    """Sums over the tokens of an update's rows, each of which counts in its first pass alone.

    Attributes:
        loss: The balancing loss whose sums to take too, if any.
        with_gradients: Only the passes that are made in this mode count.
        rows: The numbers of the rows that have counted.
        load: By layer, `[E]`: the tokens that each expert has computed.
        counts: `[E]`, as in `BalancingLoss.value`. It is 0 before the first pass.
        probabilities: Likewise, without gradients.
        latest: The terms of `probabilities` that have not been taken yet, with their gradients.
        replayed: `[2]`: the (token, layer) choices in which the router would have differed from
            the sampler, and all that were replayed. It is 0 before the first.
    """

    loss: BalancingLoss | None = None
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)
    rows: set[int] = field(default_factory=set)
    load: dict[int, Tensor] = field(default_factory=dict)
    counts: Tensor = field(default_factory=lambda: torch.tensor(0))
    probabilities: Tensor = field(default_factory=lambda: torch.tensor(0.0))
    latest: list[Tensor] = field(default_factory=list)
    replayed: Tensor = field(default_factory=lambda: torch.tensor(0))

    def claim(self, batch: Batch) -> Tensor | None:
        """Return `[B]`: whether each row counts in this pass. None means that none does."""
        if ROW_NUMBERS not in batch or torch.is_grad_enabled() != self.with_gradients:
            return None
        counts = []
        for number in batch[ROW_NUMBERS].tolist():
            counts.append(number >= 0 and number not in self.rows)
            self.rows |= {number} - {-1}
        return torch.tensor(counts, device=batch[ROW_NUMBERS].device) if any(counts) else None

    def add_load(self, layer: int, load: Tensor) -> None:
        """Add the `[E]` tokens that a layer's experts have computed."""
        self.load[layer] = load + self.load.get(layer, 0)

    def add_router(self, loss: BalancingLoss, logits: Tensor, repeats: Tensor | None) -> None:
        """Add the `BalancingLoss.sums` of one router."""
        if repeats is None:
            raise InputError(
                "A router of this model sees other tokens than a batch's, so its balancing loss "
                "cannot be taken. Set output_router_logits to false in the model's config.json."
            )
        counts, probabilities = loss.sums(logits, repeats)
        self.counts = self.counts + counts
        self.probabilities = self.probabilities + probabilities.detach()
        self.latest.append(probabilities)

    def take_latest(self) -> Tensor | None:
        """Return the `[E]` probabilities that were added since the last call, if any were."""
        latest, self.latest = self.latest, []
        return torch.stack(latest).sum(0) if latest else None

    def on_the_host(self) -> "Tally":
        """Return the sums on the CPU. The loads of all the layers come in one transfer."""
        loads: Sequence[Tensor] = list(self.load.values())
        if loads:
            loads = torch.cat(list(loads)).cpu().split([len(load) for load in loads])
        return Tally(
            rows=self.rows,
            load=dict(zip(self.load, loads, strict=True)),
            counts=self.counts.cpu(),
            probabilities=self.probabilities.cpu(),
            replayed=self.replayed.cpu(),
        )

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        """Add up the tallies of several ranks."""
        total = cls()
        for tally in tallies:
            total.rows |= tally.rows
            total.counts = total.counts + tally.counts
            total.probabilities = total.probabilities + tally.probabilities
            total.replayed = total.replayed + tally.replayed
            for layer, load in tally.load.items():
                total.add_load(layer, load)
        return total

    def load_metrics(self) -> dict[str, float]:
        """Return how evenly the experts were used, as means over the layers, and the mismatch."""
        shares = [load.double() / load.sum() for _, load in sorted(self.load.items()) if load.any()]
        by_layer = {
            "experts/max_load": [share.max() * len(share) for share in shares],
            "experts/unused": [(share == 0).double().mean() for share in shares],
        }
        metrics = {name: float(sum(own)) / len(own) for name, own in by_layer.items() if own}
        if self.replayed.any():
            num_differing, num_replayed = self.replayed.tolist()
            metrics["experts/routing_mismatch"] = num_differing / num_replayed
        return metrics
