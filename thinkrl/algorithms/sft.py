"""Supervised fine-tuning."""

from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from thinkrl.algorithms.aggregation import loss_weights, weighted_sum
from thinkrl.algorithms.base import Algorithm, AlgorithmConfig, DataKind
from thinkrl.data.batch import Batch
from thinkrl.models.diffusion.masking import mask_answers
from thinkrl.models.diffusion.policy import DiffusionPolicy
from thinkrl.models.diffusion.ranking import rank_terms, set_up_rank_head, with_pair_counts
from thinkrl.models.diffusion.settings import DiffusionSettings, Masking
from thinkrl.models.diffusion.syntax import require_parsers
from thinkrl.models.loading import ModelSource
from thinkrl.utils.errors import InputError


class SFTConfig(AlgorithmConfig):
    """The settings of `SFT`."""

    learning_rate: NonNegativeFloat = 2e-5
    masking: Masking | None = None
    """For a diffusion model, which tokens are hidden and how they are weighed."""

    def check_model(self, model: ModelSource) -> None:
        """See `AlgorithmConfig`."""
        if self.masking is not None and model.family.name != "diffusion":
            raise InputError(
                f"algorithm.masking is for diffusion models, but {model.settings.name} is a "
                f"{model.family.name} model. Remove the section."
            )
        if model.settings.diffusion not in (None, DiffusionSettings()):
            raise InputError(
                f"model.diffusion has no effect under {self.name}, whose masks are set by "
                "algorithm.masking. Remove the section."
            )
        if self.masking is not None and self.masking.needs_depths:
            require_parsers()


class SFT(Algorithm[SFTConfig]):
    """Imitates written answers. Rows are packed without padding, and never see each other.

    loss = the mean of -logprob over all the assistant's tokens in the update. A diffusion model
    gets the masked form of it: see `mask_answers`.
    """

    config_class = SFTConfig
    data_kind: ClassVar[DataKind] = "demonstrations"

    def setup(self) -> None:
        """Add any rank head, before the optimiser is made."""
        self._masking = self.config.masking or Masking()
        if not isinstance(self.policy, DiffusionPolicy):
            if self.config.masking is not None:
                raise InputError("masking is for diffusion models. Remove it.")
        elif self._masking.rank_head:
            self._rank_margin = set_up_rank_head(self.policy, self._masking)

    def weigh(self, batch: Batch) -> Batch:
        """Add the `loss_weights` of a mean over tokens."""
        batch = batch.select(batch["loss_mask"].any(1).nonzero()[:, 0])
        if isinstance(self.policy, DiffusionPolicy):
            batch = mask_answers(batch, self._masking, self.policy)
            return with_pair_counts(batch) if self._masking.rank_head else batch
        weights = loss_weights(batch["loss_mask"], "token_mean")
        return batch.with_columns(loss_weights=weights)

    def loss(self, part: Batch) -> dict[str, Tensor]:
        """See `Algorithm.loss`."""
        if not self._masking.rank_head:
            return {"loss": weighted_sum(-self.policy.score(part).logprobs, part["loss_weights"])}
        is_joint = self._masking.rank_head == "joint"
        scores = self.policy.score(part, ("ranks", "logprobs") if is_joint else ("ranks",))
        terms = rank_terms(scores.quantities["ranks"], part, self._rank_margin)
        if not is_joint:
            return {"loss": terms["rank_loss"], **terms}
        nll = weighted_sum(-scores.logprobs, part["loss_weights"])
        return {"loss": nll + self._masking.rank_coef * terms["rank_loss"], "nll": nll, **terms}
