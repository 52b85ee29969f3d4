"""IPO: Identity Preference Optimization (arXiv 2310.12036)."""

from pydantic import PositiveFloat
from torch import Tensor

from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.offline import PairAlgorithm, split_pairs, sum_over_answers
from thinkrl.data.batch import Batch


class IPOConfig(AlgorithmConfig):
    """The settings of `IPO`."""

    beta: PositiveFloat = 0.1
    """The paper's tau. The margin that is aimed at is 1 / (2 beta)."""
    average_logprobs: bool = True
    """Divide each completion's log-ratio by its length, as TRL does. OpenRLHF sums."""

    @property
    def needs_reference(self) -> bool:
        return True


class IPO(PairAlgorithm[IPOConfig]):
    """DPO with a squared loss, which aims at a fixed margin instead of an ever larger one.

    With h the log-ratio of a completion to the reference,

        loss = (h_chosen - h_rejected - 1 / (2 beta))^2.
    """

    config_class = IPOConfig

    def loss(self, part: Batch) -> dict[str, Tensor]:
        log_ratios = sum_over_answers(self.policy.score(part).logprobs, part) - part["ref_sums"]
        if self.config.average_logprobs:
            log_ratios = log_ratios / part["loss_mask"].sum(1)
        chosen, rejected = split_pairs(log_ratios)
        losses = (chosen - rejected - 1 / (2 * self.config.beta)).square()
        return self.pair_terms(part, losses, log_ratios)
