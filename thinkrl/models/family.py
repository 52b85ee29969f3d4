"""What differs between kinds of model, in one place. The trainer knows only this."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from thinkrl.models.vision.tower import freeze_tower, has_tower, tower_modules
from thinkrl.registry import FAMILY_REGISTRY

if TYPE_CHECKING:
    from thinkrl.models.loading.source import ModelSource
    from thinkrl.models.policies.transformer import TransformerPolicy

Feature = Literal[
    "critic",
    "scalar_head",
    "vllm",
    "mismatch_correction",
    "environment",
    "tree_search",
    "thinking_budget",
    "step_scorer",
    "virtual_tokens",
    "sharding",
    "denoising",
    "masking",
    "rank_head",
    "written_answers",
]
"""Something that a config can ask for, and that not every family can do."""


class Family:
    """A kind of model: how it loads, scores and samples. This base is a causal language model.

    A subclass in `FAMILY_REGISTRY` is chosen for the models that it `accepts`. The base also takes
    a model with a tower when that is used for text, and leaves the tower as it is.

    Attributes:
        name: Its name in the registry, and that of its own settings under `model`, if it has any.
        auto_class: What loads its weights.
        sampler: The import path of its in-process sampler.
        refuses: Why each feature that it lacks cannot work, and what to do instead.
    """

    name: ClassVar[str] = "causal"
    auto_class: ClassVar[Any] = AutoModelForCausalLM
    sampler: ClassVar[str] = "thinkrl.sampling:LocalSampler"
    refuses: ClassVar[Mapping[Feature, str]] = {
        "denoising": "it writes its tokens from left to right. Remove the section.",
        "masking": "it never sees the later tokens, so none need hiding. Remove the section.",
    }

    @classmethod
    def accepts(cls, architecture: PreTrainedConfig) -> bool:
        """Whether a model with this config belongs to the family."""
        return False

    def why_not(self, feature: Feature, source: "ModelSource") -> str | None:
        """Return why a feature cannot work with this model, if it cannot."""
        return self.refuses.get(feature)

    def for_text(self) -> "Family":
        """Return the family that runs such a model when it has no processor.

        :meta private:
        """
        return self

    def settle(self, source: "ModelSource") -> None:
        """Correct a freshly read config and tokenizer in place, and check the settings."""

    def frozen_modules(self, model: PreTrainedModel, source: "ModelSource") -> Collection[str]:
        """Return the names of the modules that a new adapter leaves out.

        :meta private:
        """
        return tower_modules(model).keys() if has_tower(model.config) else ()

    def freeze(self, model: PreTrainedModel, source: "ModelSource") -> None:
        """Freeze what the settings keep from training, once any adapter is in the model.

        :meta private:
        """
        freeze_tower(model)

    def make_policy(
        self, model: PreTrainedModel, source: "ModelSource | None" = None, **options: Any
    ) -> "TransformerPolicy":
        """Wrap a model, with or without an adapter.

        Args:
            model: The loaded model.
            source: Its settings and tokenizer, unless a program passed a bare model.
            **options: Those of `TransformerPolicy`.
        """
        from thinkrl.models.policies.causal import (
            CausalPolicy,  # It needs this module, through `loading`.
        )

        freeze_tower(model)
        return CausalPolicy(model, **options)


def known_families() -> list[type[Family]]:
    """Import every family. One from a plug-in then registers its own Auto classes."""
    return list(FAMILY_REGISTRY.values())


def find_family(architecture: PreTrainedConfig) -> Family:
    """Return the family of the model with this config."""
    return next((family for family in known_families() if family.accepts(architecture)), Family)()
