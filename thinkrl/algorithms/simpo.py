"""SimPO: Simple Preference Optimization (arXiv 2405.14734)."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.offline import PairAlgorithm, split_pairs, sum_over_answers
from thinkrl.data.batch import Batch


class SimPOConfig(AlgorithmConfig):
    """Settings from within the paper's ranges."""

    beta: PositiveFloat = 2.0
    """The scale of the reward."""
    margin: NonNegativeFloat = 1.0
    """The paper's gamma. Some recipes state gamma / beta instead."""


class SimPO(PairAlgorithm[SimPOConfig]):
    """Ranks completions by their mean log-prob, so it needs no reference.

    With r = beta log p(completion) / length,

        loss = -log sigmoid(r_chosen - r_rejected - margin).
    """

    config_class = SimPOConfig

    def loss(self, part: Batch) -> dict[str, Tensor]:
        sums = sum_over_answers(self.policy.score(part).logprobs, part)
        rewards = self.config.beta * sums / part["loss_mask"].sum(1)
        chosen, rejected = split_pairs(rewards)
        return self.pair_terms(part, -logsigmoid(chosen - rejected - self.config.margin), rewards)
