"""Loading models, and scoring token sequences with them."""

from thinkrl.models.causal import CausalPolicy
from thinkrl.models.policy import Policy, Scores

__all__ = ["CausalPolicy", "Policy", "Scores"]
