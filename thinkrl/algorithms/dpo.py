"""DPO: Direct Preference Optimization (arXiv 2305.18290), and its online form (2402.04792)."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, field_validator, model_validator
from torch import Tensor
from torch.nn.functional import logsigmoid

from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.offline import PairAlgorithm, split_pairs, sum_over_answers
from thinkrl.data.batch import Batch

Term = Literal["sigmoid", "hinge", "apo_zero", "apo_down", "sft"]


class DPOConfig(AlgorithmConfig):
    """The paper's settings."""

    beta: PositiveFloat = 0.1
    """How close the policy is held to the reference."""
    loss: dict[Term, PositiveFloat] = Field(default={"sigmoid": 1.0}, min_length=1)
    """A term of the loss, a list of them, or each with its weight: `{sigmoid: 1, sft: 0.5}`."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of pairs that the sigmoid term takes to be labelled the wrong way round."""
    robust: bool = False
    """Undo that noise (arXiv 2403.00409), instead of smoothing the targets by it."""

    @field_validator("loss", mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else value
        return dict.fromkeys(map(str, names), 1.0) if isinstance(names, list | tuple) else value

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if "sigmoid" not in self.loss:
            self.reject_unused("without the sigmoid loss", "label_smoothing")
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

    The other terms are SLiC's hinge (arXiv 2305.10425), APO's two (arXiv 2408.06266), and SFT on
    the chosen completions (arXiv 2404.19733).
    """

    config_class = DPOConfig

    def weigh(self, batch: Batch) -> Batch:
        """Also add `chosen_length` `[B]`, the mean that makes the SFT term one over tokens."""
        lengths = split_pairs(batch["loss_mask"].sum(1, dtype=torch.float64))[0]
        return (
            super().weigh(batch).with_columns(chosen_length=lengths.mean().repeat(batch.num_rows))
        )

    def loss(self, part: Batch) -> dict[str, Tensor]:
        sums = sum_over_answers(self.policy.score(part).logprobs, part)
        rewards = self.config.beta * (sums - part["ref_sums"])
        nll = split_pairs(-sums / part["chosen_length"])[0]
        terms = [w * self._term(n, *split_pairs(rewards), nll) for n, w in self.config.loss.items()]
        return self.pair_terms(part, torch.stack(terms).sum(0), rewards)

    def _term(self, name: Term, chosen: Tensor, rejected: Tensor, nll: Tensor) -> Tensor:
        margin, noise = chosen - rejected, self.config.label_smoothing
        match name:
            case "hinge":
                return (1 - margin).relu()
            case "apo_zero":
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + (-margin).sigmoid()
            case "sft":
                return nll
        as_labelled, flipped = -(1 - noise) * logsigmoid(margin), -noise * logsigmoid(-margin)
        if self.config.robust:
            return (as_labelled - flipped) / (1 - 2 * noise)
        return as_labelled + flipped


class OnlineDPOConfig(DPOConfig):
    """The settings of `OnlineDPO`."""

    @property
    def min_group_size(self) -> int:
        return 2


class OnlineDPO(DPO):
    """DPO on the policy's own samples: the best and the worst of each group are its pair."""

    config_class = OnlineDPOConfig
    data_kind = "prompts"
