"""VAPO: Value-based Augmented PPO (arXiv 2504.05118)."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from thinkrl.algorithms.aggregation import on_trained_tokens, token_weights, weighted_sum
from thinkrl.algorithms.estimators.base import within_groups
from thinkrl.algorithms.ppo import PPO, PPOConfig
from thinkrl.config.settings import Share
from thinkrl.data.batch import Batch
from thinkrl.data.blocks import count_by_row
from thinkrl.models.policies.base import Scores


class VAPOConfig(PPOConfig):
    """The paper's settings."""

    kl_coef: NonNegativeFloat = 0.0
    clip_high: NonNegativeFloat = 0.28
    critic_learning_rate: NonNegativeFloat = 2e-6
    critic_warmup_steps: NonNegativeInt | None = None
    gae_lambda: Share = 0.0
    """The floor of the policy's lambda. The paper's formula is negative below 20 tokens."""
    gae_alpha: PositiveFloat = 0.05
    """The policy's lambda is 1 - 1 / (alpha * length)."""
    critic_lambda: Share = 1.0
    """The lambda of the critic's targets. At 1 they are the plain returns."""
    nll_coef: NonNegativeFloat = 0.1
    """The weight of the language-model loss on correct completions."""
    correct_above: float = 0.5
    """A completion is correct if its reward is above this."""


class VAPO(PPO[VAPOConfig]):
    """PPO for long reasoning, with seven techniques.

    1. Value pretraining: the critic first learns alone (`critic_warmup_steps`).
    2. Decoupled GAE: its targets use lambda = 1, so that a final reward reaches early tokens.
    3. Length-adaptive GAE: the policy's lambda is 1 - 1 / (alpha L), for a completion of L tokens.
    4. Clip-higher, as in DAPO.
    5. A loss that is a mean over tokens, as in DAPO.
    6. A language-model loss on correct completions, which are rare and worth imitating.
    7. Group sampling: fewer prompts with several completions each (`rollout.samples_per_prompt`).
    """

    config_class = VAPOConfig

    @within_groups
    def lambdas(self, lengths: Tensor) -> tuple[Tensor, float]:
        """See `PPO.lambdas`."""
        adaptive = 1 - 1 / (self.config.gae_alpha * lengths.double())
        return adaptive.clamp(min=self.config.gae_lambda), self.config.critic_lambda

    def weigh(self, batch: Batch) -> Batch:
        """Also fix the weights of a mean over the tokens of correct completions."""
        is_correct = batch["rewards"] > self.config.correct_above
        lengths = count_by_row(batch, "loss_mask") * is_correct
        weights = token_weights(lengths, "token_mean") * is_correct
        return super().weigh(batch.with_columns(nll_weights=on_trained_tokens(batch, weights)))

    def policy_loss(self, part: Batch, scores: Scores) -> dict[str, Tensor]:
        """Add the language-model loss."""
        terms = super().policy_loss(part, scores)
        nll = weighted_sum(-scores.logprobs, part["nll_weights"])
        return {**terms, "loss": terms["loss"] + self.config.nll_coef * nll, "nll": nll}
