"""Measuring a policy: pass@k, majority votes and intervals."""

from thinkrl.evaluation.estimates import Estimate, bootstrap_interval, pass_at_k
from thinkrl.evaluation.voting import majority_vote

__all__ = ["Estimate", "bootstrap_interval", "majority_vote", "pass_at_k"]
