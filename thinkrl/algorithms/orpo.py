"""ORPO: Odds Ratio Preference Optimization (arXiv 2403.07691)."""

from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from thinkrl.algorithms.aggregation import loss_weights, weighted_sum
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.offline import PairAlgorithm, split_pairs, sum_over_answers
from thinkrl.data.batch import Batch

# The odds of a certain completion are infinite.
_MAX_MEAN_LOGPROB = -1e-6


class ORPOConfig(AlgorithmConfig):
    """The paper's lambda for Mistral, and a learning rate nearer to SFT's than to DPO's."""

    learning_rate: NonNegativeFloat = 8e-6
    odds_coef: NonNegativeFloat = 0.1
    """The paper's lambda: the weight of the odds term."""


class ORPO(PairAlgorithm[ORPOConfig]):
    """Imitates the chosen completion and penalises the rejected one, with no reference.

    With p = exp(mean log-prob of a completion) and odds = p / (1 - p),

        loss = NLL(chosen) - lambda log sigmoid(log odds_chosen - log odds_rejected).
    """

    config_class = ORPOConfig

    def weigh(self, batch: Batch) -> Batch:
        """Also fix the weights of a mean over the tokens of the chosen completions."""
        chosen = batch["loss_mask"].clone()
        chosen[1::2] = False
        weights = loss_weights(chosen, "token_mean")
        return super().weigh(batch.with_columns(nll_weights=weights))

    def loss(self, part: Batch) -> dict[str, Tensor]:
        logprobs = self.policy.score(part).logprobs
        means = sum_over_answers(logprobs, part) / part["loss_mask"].sum(1)
        log_odds = means - (-means.clamp(max=_MAX_MEAN_LOGPROB).expm1()).log()
        chosen, rejected = split_pairs(log_odds)
        odds_losses = -self.config.odds_coef * logsigmoid(chosen - rejected)
        terms = self.pair_terms(part, odds_losses, log_odds)
        nll = weighted_sum(-logprobs, part["nll_weights"])
        return {**terms, "loss": nll + terms["loss"], "nll": nll, "odds_loss": terms["loss"]}
