"""Supervised fine-tuning."""

from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from thinkrl.algorithms.aggregation import on_trained_tokens, token_weights, weighted_sum
from thinkrl.algorithms.base import Algorithm, DataKind
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.data.batch import Batch
from thinkrl.data.blocks import count_by_row
from thinkrl.models.diffusion.config import DiffusionConfig, MaskingConfig
from thinkrl.models.diffusion.masking import rank_terms
from thinkrl.models.diffusion.policy import DiffusionPolicy
from thinkrl.models.diffusion.syntax import require_parsers
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.base import Policy
from thinkrl.utils.errors import InputError


class SFTConfig(AlgorithmConfig):
    """The settings of `SFT`."""

    learning_rate: NonNegativeFloat = 2e-5
    masking: MaskingConfig | None = None
    """For a diffusion model, which tokens are hidden and how they are weighed."""

    @property
    def needs_rank_head(self) -> bool:
        return bool(self.masking and self.masking.rank_head)

    def check_model(self, model: ModelSource) -> None:
        if self.masking is not None and (reason := model.family.why_not("masking", model)):
            raise InputError(
                f"algorithm.masking is for diffusion models, but {model.settings.name} is a "
                f"{model.family.name} model: {reason}"
            )
        if model.settings.diffusion not in (None, DiffusionConfig()):
            raise InputError(
                f"model.diffusion has no effect under {self.name}, whose masks are set by "
                "algorithm.masking. Remove the section."
            )
        if self.masking is not None and self.masking.needs_depths:
            require_parsers()

    def extend_policy(self, policy: Policy) -> None:
        """Add any rank head."""
        if self.masking is not None:
            if not isinstance(policy, DiffusionPolicy):
                raise InputError("masking is for diffusion models. Remove it.")
            policy.set_up_masking(self.masking)


class SFT(Algorithm[SFTConfig]):
    """Imitates given completions. Rows are packed without padding, and never see each other.

    loss = the mean of -logprob over all the assistant's tokens in the update. A diffusion model
    gets the masked form of it: see `mask_completions`.
    """

    config_class = SFTConfig
    data_kind: ClassVar[DataKind] = "demonstrations"

    def weigh(self, batch: Batch) -> Batch:
        """Add the `loss_weights` of a mean over tokens, or those of the policy's masked loss."""
        lengths = count_by_row(batch, "loss_mask")
        weights = on_trained_tokens(batch, token_weights(lengths, "token_mean"))
        batch = batch.with_columns(loss_weights=weights).select(lengths.nonzero()[:, 0])
        if not isinstance(self.policy, DiffusionPolicy):
            return batch
        return self.policy.mask_completions(batch, self.config.masking or MaskingConfig())

    def loss(self, part: Batch) -> dict[str, Tensor]:
        masking = self.config.masking
        if masking is None or not masking.rank_head:
            return {"loss": weighted_sum(-self.policy.score(part).logprobs, part["loss_weights"])}
        is_joint = masking.rank_head == "joint"
        scores = self.policy.score(part, ("ranks", "logprobs") if is_joint else ("ranks",))
        terms = rank_terms(scores.ranks, part)
        if not is_joint:
            return {"loss": terms["rank_loss"], **terms}
        nll = weighted_sum(-scores.logprobs, part["loss_weights"])
        return {"loss": nll + masking.rank_coef * terms["rank_loss"], "nll": nll, **terms}
