"""Supervised fine-tuning of every loop and the exit gate, by Ouro's loss (arXiv 2510.25741)."""

from pydantic import NonNegativeFloat
from torch import Tensor

from thinkrl.algorithms.aggregation import weighted_sum
from thinkrl.algorithms.sft import SFT, SFTConfig
from thinkrl.data.batch import Batch
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.looped.family import require_loops

# Keeps the entropy's gradient finite where a gate has saturated.
_SMALLEST_PROB = 1e-12


class LoopedSFTConfig(SFTConfig):
    """The settings of `LoopedSFT`."""

    exit_entropy_coef: NonNegativeFloat = 0.1
    """The bonus for a spread-out exit distribution. Without it, one loop gets all the training."""

    def check_model(self, model: ModelSource) -> None:
        require_loops(model, "looped_sft", instead="sft")
        super().check_model(model)


class LoopedSFT(SFT):
    """Imitates given completions at every depth, where `sft` trains only the model's output.

    With p the exit distribution, loss = mean over tokens of [sum_t p_t (-log P_t(y)) - beta H(p)].
    """

    config_class = LoopedSFTConfig
    config: LoopedSFTConfig

    def setup(self) -> None:
        require_loops(self.policy, "looped_sft", instead="sft")
        super().setup()

    def loss(self, part: Batch) -> dict[str, Tensor]:
        """Also report each loop's own loss and mean exit probability."""
        scores = self.policy.score(part, ("loop_logprobs", "exit_probs"))
        losses, probs = -scores.loop_logprobs, scores.exit_probs
        entropy = -(probs * probs.clamp(min=_SMALLEST_PROB).log()).sum(-1)
        per_token = {
            "loss": (probs * losses).sum(-1) - self.config.exit_entropy_coef * entropy,
            "exit_entropy": entropy,
        }
        for loop in range(losses.shape[-1]):
            per_token[f"loop_{loop + 1}/loss"] = losses[..., loop]
            per_token[f"loop_{loop + 1}/weight"] = probs[..., loop]
        return {name: weighted_sum(v, part["loss_weights"]) for name, v in per_token.items()}
