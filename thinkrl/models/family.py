"""What differs between kinds of model, in one place. The trainer knows only this."""

from collections.abc import Collection, Mapping, Set
from typing import Any, ClassVar

from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from thinkrl.models.loading.pretrained_config import ModelInfo
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.models.vision.tower import freeze_tower, has_tower, tower_modules
from thinkrl.registry import FAMILY_REGISTRY

Feature = str
"""Something that a config can ask for, and that not every family can do. A plug-in may add any."""


class Family:
    """A kind of model: how it loads, scores and samples. This base is a causal language model.

    A subclass in `FAMILY_REGISTRY` is chosen for the models that it `accepts`. The base also takes
    a model with a tower when that is used for text, and leaves the tower as it is. Each `source`
    that its methods get is a `ModelSource`.

    Attributes:
        name: Its name in the registry, and that of its own settings under `model`, if it has any.
        auto_class: What loads its weights.
        sampler: The import path of its in-process sampler.
        supports: The features that work with it. Any other is refused.
        refuses: Why a feature cannot work, and what to do instead. It overrules `supports`.
    """

    name: ClassVar[str] = "causal"
    auto_class: ClassVar[Any] = AutoModelForCausalLM
    sampler: ClassVar[str] = "thinkrl.sampling:LocalSampler"
    supports: ClassVar[Set[Feature]] = {
        "critic",
        "environment",
        "mismatch_correction",
        "model_parallel",
        "scalar_head",
        "sharding",
        "step_scorer",
        "teacher",
        "thinking_budget",
        "tree_search",
        "virtual_tokens",
        "vllm",
        "written_answers",
    }
    refuses: ClassVar[Mapping[Feature, str]] = {
        "denoising": "it writes its tokens from left to right. Remove the section.",
        "masking": "it never sees the later tokens, so none need hiding. Remove the section.",
        "rank_head": "only a diffusion model has such a head. Remove the key.",
    }

    @classmethod
    def accepts(cls, architecture: PreTrainedConfig) -> bool:
        """Whether a model with this config belongs to the family."""
        return False

    def why_not(self, feature: Feature, source: ModelInfo) -> str | None:
        """Return why a feature cannot work with this model, if it cannot."""
        if feature == "deepspeed" and feature not in self.refuses:
            return self.why_not("sharding", source)
        unlisted = f"its family does not list '{feature}' under supports. Remove the setting."
        return self.refuses.get(feature, None if feature in self.supports else unlisted)

    def for_text(self) -> "Family":
        """Return the family that runs such a model when it has no processor.

        :meta private:
        """
        return self

    def settle(self, source: ModelInfo) -> None:
        """Correct a freshly read config and tokenizer in place, and check the settings."""

    def frozen_modules(self, model: PreTrainedModel, source: ModelInfo) -> Collection[str]:
        """Return the names of the modules that a new adapter leaves out.

        :meta private:
        """
        return tower_modules(model).keys() if has_tower(model.config) else ()

    def freeze(self, model: PreTrainedModel, source: ModelInfo) -> None:
        """Freeze what the settings keep from training, once any adapter is in the model.

        :meta private:
        """
        freeze_tower(model)

    def make_policy(
        self, model: PreTrainedModel, source: ModelInfo | None = None, **options: Any
    ) -> TransformerPolicy:
        """Wrap a model, with or without an adapter.

        Args:
            model: The loaded model.
            source: Its settings and tokenizer, unless a program passed a bare model.
            **options: Those of `TransformerPolicy`.
        """
        freeze_tower(model)
        return CausalPolicy(model, **options)


def find_family(architecture: PreTrainedConfig) -> Family:
    """Return the family of the model with this config."""
    accepting = (family for family in FAMILY_REGISTRY.values() if family.accepts(architecture))
    return next(accepting, Family)()
