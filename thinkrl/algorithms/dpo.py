"""DPO: Direct Preference Optimization (arXiv 2305.18290)."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor
from torch.nn.functional import logsigmoid

from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.offline import PairAlgorithm, split_pairs, sum_over_answers
from thinkrl.data.batch import Batch


class DPOConfig(AlgorithmConfig):
    """The paper's settings."""

    beta: PositiveFloat = 0.1
    """How close the policy is held to the reference."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of pairs that are taken to be labelled the wrong way round."""
    robust: bool = False
    """Undo that noise (arXiv 2403.00409), instead of smoothing the targets by it."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if not self.label_smoothing:
            self.reject_unused("when label_smoothing is 0", "robust")
        return self

    @property
    def needs_reference(self) -> bool:
        return True


class DPO(PairAlgorithm[DPOConfig]):
    """Fits the policy to preferences directly, with no reward model and no sampling.

    With the implicit reward r = beta (log p(completion) - log p_ref(completion)),

        loss = -log sigmoid(r_chosen - r_rejected).
    """

    config_class = DPOConfig

    def loss(self, part: Batch) -> dict[str, Tensor]:
        sums = sum_over_answers(self.policy.score(part).logprobs, part)
        rewards = self.config.beta * (sums - part["ref_sums"])
        chosen, rejected = split_pairs(rewards)
        noise = self.config.label_smoothing
        as_labelled = -(1 - noise) * logsigmoid(chosen - rejected)
        flipped = -noise * logsigmoid(rejected - chosen)
        if self.config.robust:
            return self.pair_terms(part, (as_labelled - flipped) / (1 - 2 * noise), rewards)
        return self.pair_terms(part, as_labelled + flipped, rewards)
