"""A Bradley-Terry reward model, as in InstructGPT (arXiv 2203.02155)."""

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.offline import PairAlgorithm, split_pairs
from thinkrl.data.batch import Batch
from thinkrl.models.policies.scalar import ScalarPolicy, final_rewards


class RewardModelConfig(AlgorithmConfig):
    """The settings of `RewardModel`."""

    learning_rate: NonNegativeFloat = 9e-6
    margin: NonNegativeFloat = 0.0
    """By how much a chosen completion should win. A batch's `margins` `[B]` are added to it."""
    center_coef: NonNegativeFloat = 0.0
    """Pulls scores towards a mean of 0, which the loss alone leaves free (arXiv 2312.09244)."""


class RewardModel(PairAlgorithm[RewardModelConfig]):
    """Trains a scorer from preferences, for use as a reward or as a critic's start.

    With r the model's one output at a completion's last token,

        loss = -log sigmoid(r_chosen - r_rejected - margin) + c (r_chosen + r_rejected)^2.
    """

    config_class = RewardModelConfig
    policy_class = ScalarPolicy

    def loss(self, part: Batch) -> dict[str, Tensor]:
        rewards = final_rewards(self.policy.score(part, ("rewards",)).rewards, part["loss_mask"])
        chosen, rejected = split_pairs(rewards)
        margin = self.config.margin + (split_pairs(part["margins"])[0] if "margins" in part else 0)
        centering = self.config.center_coef * (chosen + rejected).square()
        return self.pair_terms(part, centering - logsigmoid(chosen - rejected - margin), rewards)
