"""An algorithm of your own: imitate the best completions of each group."""

from torch import Tensor

from thinkrl.algorithms import Algorithm, AlgorithmConfig
from thinkrl.data import Batch


class BestOfGroupConfig(AlgorithmConfig):
    """Each field becomes a key under `algorithm`."""

    min_reward: float = 0.0


class BestOfGroup(Algorithm[BestOfGroupConfig]):
    """Rejection sampling, one batch at a time."""

    config_class = BestOfGroupConfig

    def weigh(self, batch: Batch) -> Batch:
        """Keep each group's best rows, and fix their weights before the batch is split."""
        rewards, groups = batch["rewards"], batch["group_ids"]
        is_beaten = ((groups[:, None] == groups) & (rewards[:, None] < rewards)).any(1)
        best = batch.select((~is_beaten & (rewards > self.config.min_reward)).nonzero()[:, 0])
        return best.with_columns(weights=best["loss_mask"] / best["loss_mask"].sum())

    def loss(self, part: Batch) -> dict[str, Tensor]:
        """Return a weighted sum, which adds up over the micro-batches."""
        return {"loss": -(self.policy.score(part).logprobs * part["weights"]).sum()}
