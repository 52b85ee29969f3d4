"""Loading models, and scoring token sequences with them."""

from thinkrl.models.causal import CausalPolicy
from thinkrl.models.policy import Policy, Scores
from thinkrl.models.scalar import ScalarPolicy, ValueHead

__all__ = ["CausalPolicy", "Policy", "ScalarPolicy", "Scores", "ValueHead"]
