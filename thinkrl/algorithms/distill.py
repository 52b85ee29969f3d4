"""On-policy distillation (GKD, arXiv 2306.13649)."""

from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import Tensor

from thinkrl.algorithms.aggregation import on_trained_tokens, token_weights, weighted_sum
from thinkrl.algorithms.base import Algorithm
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.objectives import log_ratio, to_ratio
from thinkrl.config.settings import Share
from thinkrl.data.batch import Batch
from thinkrl.data.blocks import count_by_row, with_scores
from thinkrl.models.kernels.divergence import DivergenceName


class DistillConfig(AlgorithmConfig):
    """The settings of `Distill`."""

    divergence: DivergenceName = "reverse_kl"
    """KL(student, teacher) seeks the teacher's modes, KL(teacher, student) covers them all, and
    the generalised Jensen-Shannon divergence lies between."""
    jsd_beta: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The teacher's share of that mixture. Near 0 it acts as the forward KL."""
    on_policy: Share = 1.0
    """The share of completions that the student samples. The others are the rows' own."""
    sampled_token: bool = False
    """Estimate the reverse KL from the sampled tokens alone, as is always done for a server."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if self.divergence != "jsd":
            self.reject_unused("unless divergence is jsd", "jsd_beta")
        if self.sampled_token and self.needs_teacher_logits:
            raise ValueError(
                "sampled_token estimates only the reverse KL, and only on the student's own "
                "samples. Remove it, or remove divergence and on_policy."
            )
        return self

    @property
    def needs_rewards(self) -> bool:
        return False

    @property
    def needs_teacher(self) -> bool:
        return True

    @property
    def needs_teacher_logits(self) -> bool:
        return self.divergence != "reverse_kl" or self.on_policy < 1

    @property
    def scores_as_sampled(self) -> bool:
        return True

    @property
    def written_share(self) -> float:
        return 1 - self.on_policy


class Distill(Algorithm[DistillConfig]):
    """Moves the student's distribution p towards the teacher's q, at each token of a completion.

    loss = the mean over tokens of the divergence between p and q. Its sampled-token form is

        loss = the mean of -(p / p_sampler)(y) stop_gradient(log q(y) - log p_sampler(y)),

    whose expected gradient is that of the reverse KL.
    """

    config_class = DistillConfig

    def annotate(self, batch: Batch) -> Batch:
        """Leave out rows that have no teacher, and add any `teacher_logprobs`."""
        if "has_teacher" in batch:
            batch = batch.select(batch["has_teacher"].nonzero()[:, 0])
        if self.config.sampled_token or not self.has_teacher_logits:
            return with_scores(
                batch, lambda rows: {"teacher_logprobs": self.teacher_logprobs(rows)}
            )
        return batch

    def weigh(self, batch: Batch) -> Batch:
        """Add the `loss_weights` of a mean over tokens."""
        lengths = count_by_row(batch, "loss_mask")
        weights = on_trained_tokens(batch, token_weights(lengths, "token_mean"))
        return batch.with_columns(loss_weights=weights).select(lengths.nonzero()[:, 0])

    def loss(self, part: Batch) -> dict[str, Tensor]:
        config, mask = self.config, part["loss_mask"]
        if "teacher_logprobs" in part and not config.needs_teacher_logits:
            logprobs = self.policy.score(part).logprobs
            sampled = part.get("sampler_logprobs", logprobs).detach()
            kl = log_ratio(sampled, part["teacher_logprobs"], mask)
            losses = to_ratio(log_ratio(logprobs, sampled, mask)) * kl
        else:
            scores = self.teacher_divergence(part, config.divergence, jsd_beta=config.jsd_beta)
            losses, kl = scores.divergence, scores.teacher_kl
        weights = part["loss_weights"]
        return {"loss": weighted_sum(losses, weights), "teacher_kl": weighted_sum(kl, weights)}
