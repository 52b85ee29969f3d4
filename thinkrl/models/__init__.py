"""Loading models, and scoring token sequences with them.

Importing this registers Ouro, Dream and LLaDA with transformers' Auto classes.
"""

from thinkrl.models.config import ModelConfig
from thinkrl.models.diffusion.architectures import (
    DreamConfig,
    DreamModel,
    LLaDAConfig,
    LLaDAModelLM,
)
from thinkrl.models.diffusion.config import DiffusionConfig
from thinkrl.models.diffusion.policy import DiffusionPolicy
from thinkrl.models.family import Family, Feature
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.looped.ouro import OuroConfig, OuroForCausalLM
from thinkrl.models.looped.policy import LoopedPolicy
from thinkrl.models.policies.base import Policy, Quantity, Scores
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.scalar import ScalarPolicy, ValueHead
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.models.vision.policy import VisionPolicy

__all__ = [
    "CausalPolicy",
    "DiffusionConfig",
    "DiffusionPolicy",
    "DreamConfig",
    "DreamModel",
    "Family",
    "Feature",
    "LLaDAConfig",
    "LLaDAModelLM",
    "LoopedPolicy",
    "ModelConfig",
    "ModelSource",
    "OuroConfig",
    "OuroForCausalLM",
    "Policy",
    "Quantity",
    "ScalarPolicy",
    "Scores",
    "TransformerPolicy",
    "ValueHead",
    "VisionPolicy",
]
