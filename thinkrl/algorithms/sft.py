"""Supervised fine-tuning."""

from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from thinkrl.algorithms.aggregation import loss_weights, weighted_sum
from thinkrl.algorithms.base import Algorithm, AlgorithmConfig, DataKind
from thinkrl.data.batch import Batch


class SFTConfig(AlgorithmConfig):
    """The settings of `SFT`."""

    learning_rate: NonNegativeFloat = 2e-5


class SFT(Algorithm[SFTConfig]):
    """Imitates written answers. Rows are packed without padding, and never see each other.

    loss = the mean of -logprob over all the assistant's tokens in the update.
    """

    config_class = SFTConfig
    data_kind: ClassVar[DataKind] = "demonstrations"

    def weigh(self, batch: Batch) -> Batch:
        """Add the `loss_weights` of a mean over tokens."""
        batch = batch.select(batch["loss_mask"].any(1).nonzero()[:, 0])
        weights = loss_weights(batch["loss_mask"], "token_mean")
        return batch.with_columns(loss_weights=weights)

    def loss(self, part: Batch) -> dict[str, Tensor]:
        """See `Algorithm.loss`."""
        return {"loss": weighted_sum(-self.policy.score(part).logprobs, part["loss_weights"])}
