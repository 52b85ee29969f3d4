"""Vision-language models as a family."""

from collections.abc import Collection, Mapping, Set
from typing import Any, ClassVar

from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from thinkrl.models.config import VisionConfig
from thinkrl.models.family import Family, Feature
from thinkrl.models.loading.pretrained_config import ModelInfo
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.models.vision.loading import takes_images
from thinkrl.models.vision.policy import VisionPolicy
from thinkrl.models.vision.tower import freeze_tower, tower_modules, tower_weights
from thinkrl.utils.errors import InputError


class VisionFamily(Family):
    """transformers' image-text-to-text models."""

    name = "vision"
    auto_class = AutoModelForImageTextToText
    sampler = "thinkrl.sampling:VisionSampler"
    supports: ClassVar[Set[Feature]] = {"mismatch_correction", "sharding", "written_answers"}
    refuses: ClassVar[Mapping[Feature, str]] = {
        **Family.refuses,
        "critic": "a critic would not see the images. Use an algorithm without one, such as grpo.",
        "teacher": "a teacher is not shown the images. Use rows of text.",
        "scalar_head": "a reward model would not see the images. Name a text model.",
        "vllm": "images are not sent to the server. Set rollout.sampler=local.",
        "environment": "an environment's turns carry no images. Remove the section.",
        "tree_search": "a tree's branches carry no images. Sample whole completions.",
        "thinking_budget": "the completion would be written without the images. Remove the key.",
        "step_scorer": "a step scorer would not see the images. Remove the section.",
        "virtual_tokens": "such an adapter hides the image tokens from the model. Use lora.",
        "deepspeed": "a rank with fewer images would skip passes of the vision tower, and leave "
        "the others waiting. Set train.distributed=fsdp.",
        "model_parallel": "its layers can be sharded, but not divided. Set train.distributed=fsdp.",
    }

    @classmethod
    def accepts(cls, architecture: PreTrainedConfig) -> bool:
        return takes_images(architecture)

    def why_not(self, feature: Feature, source: ModelInfo) -> str | None:
        text = source.architecture.get_text_config()
        if feature == "sharding" and getattr(text, "cross_attention_layers", None):
            return (
                "a rank without images would skip its cross-attention layers, and leave the others "
                "waiting. Set train.distributed=ddp."
            )
        return super().why_not(feature, source)

    def for_text(self) -> Family:
        return Family()

    def frozen_modules(self, model: PreTrainedModel, source: ModelInfo) -> Collection[str]:
        return tower_modules(model).keys() if _settings(source).tower == "frozen" else ()

    def freeze(self, model: PreTrainedModel, source: ModelInfo) -> None:
        """Freeze the tower, or check that some of it will learn."""
        weights = tower_weights(model)
        if _settings(source).tower == "frozen":
            for weight in weights:
                weight.requires_grad_(False)
        elif not any(weight.requires_grad for weight in weights):
            raise InputError(
                "model.vision.tower is trained, but the adapter has no layer in the tower. Remove "
                "the key, or use a new adapter with some of the tower's layers in "
                "peft.target_modules."
            )

    def make_policy(
        self, model: PreTrainedModel, source: ModelInfo | None = None, **options: Any
    ) -> TransformerPolicy:
        if source is None:
            # Without a processor it takes only text.
            freeze_tower(model)
            return VisionPolicy(model, **options)
        if source.processor is None:
            return self.for_text().make_policy(model, source, **options)
        megabytes = _settings(source).cache_mb
        return VisionPolicy(model, source.processor, cache_mb=megabytes, **options)


def _settings(source: ModelInfo) -> VisionConfig:
    return source.settings.vision or VisionConfig()
