"""Masked diffusion models as a family."""

import re
from collections.abc import Mapping, Set
from typing import Any, ClassVar

from transformers import PreTrainedConfig, PreTrainedModel

from thinkrl.models.diffusion.architectures import DreamConfig, LLaDAConfig
from thinkrl.models.diffusion.policy import DiffusionPolicy
from thinkrl.models.family import Family, Feature
from thinkrl.models.loading.pretrained_config import ModelInfo
from thinkrl.utils.errors import InputError

_NO_PREFIX = "it fills in a whole completion at once, in any order, so"
_LAST_OPENING = re.compile(r"\{\{[^{}]*<\|start_header_id\|>assistant[^{}]*\}\}(?=\s*\Z)")


class DiffusionFamily(Family):
    """Masked diffusion models: Dream, DiffuCoder and LLaDA."""

    name = "diffusion"
    sampler = "thinkrl.sampling:DenoisingSampler"
    supports: ClassVar[Set[Feature]] = {
        "denoising",
        "masking",
        "rank_head",
        "sharding",
        "written_answers",
    }
    refuses: ClassVar[Mapping[Feature, str]] = {
        "critic": f"{_NO_PREFIX} a token has no state before it for a critic to value. Use an "
        "algorithm that compares a group's completions, such as grpo or rloo.",
        "teacher": "distillation compares next-token distributions. Use causal models.",
        "scalar_head": "a score is read from a causal model's states. Start from such a model.",
        "vllm": "the server decodes from left to right. Set rollout.sampler=local.",
        "mismatch_correction": "its log-probs are estimates, which the sampler's cannot be "
        "compared with. Remove the key.",
        "environment": "its estimators score one canvas after one prompt, and not several turns. "
        "Remove the section.",
        "tree_search": f"{_NO_PREFIX} there is no first step to branch from. Sample whole "
        "completions, as grpo and thinkrl eval do.",
        "thinking_budget": f"{_NO_PREFIX} a thought cannot be cut short. Remove the key.",
        "step_scorer": f"{_NO_PREFIX} a step does not lead to those after it. Remove the section.",
        "virtual_tokens": "a trained prefix relies on causal attention and its cache. Use lora.",
        "model_parallel": "its layers cannot be divided between ranks. Remove the key.",
    }

    @classmethod
    def accepts(cls, architecture: PreTrainedConfig) -> bool:
        return isinstance(architecture, DreamConfig | LLaDAConfig)

    def why_not(self, feature: Feature, source: ModelInfo) -> str | None:
        settings = source.settings.diffusion
        if feature == "written_answers" and settings and settings.estimator == "trajectory":
            return "the estimator trajectory scores only completions that it sampled. Use elbo."
        if feature == "rank_head" and source.architecture.rank_margin is None:
            return (
                "it has no rank head. Train one first, without peft, by sft with "
                "algorithm.masking.rank_head=alone."
            )
        return super().why_not(feature, source)

    def settle(self, source: ModelInfo) -> None:
        """Check that the model has a mask token, and repair LLaDA's chat template."""
        config = source.architecture
        if config.mask_token_id not in range(config.vocab_size):
            raise InputError(
                f"{source.key}: a diffusion model needs a mask_token_id within its vocabulary, but "
                f"that of {source.settings.name} is {config.mask_token_id}. Set it in config.json "
                "or under model.from_scratch."
            )
        template = source.tokenizer.chat_template
        if isinstance(template, str) and "add_generation_prompt" not in template:
            # It opens a new turn even after a completion, which would be trained on as part of it.
            source.tokenizer.chat_template = _LAST_OPENING.sub(
                r"{% if add_generation_prompt %}\g<0>{% endif %}", template
            )

    def make_policy(
        self, model: PreTrainedModel, source: ModelInfo | None = None, **options: Any
    ) -> DiffusionPolicy:
        if source is None:
            return DiffusionPolicy(model, **options)
        return DiffusionPolicy(model, source.settings.diffusion, source.tokenizer, **options)
