"""Vision-language models as a family."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from thinkrl.models.family import Family, Feature
from thinkrl.models.vision.opening import takes_images
from thinkrl.models.vision.policy import VisionPolicy
from thinkrl.models.vision.settings import VisionSettings

if TYPE_CHECKING:
    from thinkrl.models.loading import ModelSource


class VisionFamily(Family):
    """transformers' image-text-to-text models."""

    name = "vision"
    auto_class = AutoModelForImageTextToText
    sampler = "vision"
    refuses: ClassVar[Mapping[Feature, str]] = {
        **Family.refuses,
        "critic": "a critic would not see the images. Use an algorithm without one, such as grpo.",
        "scalar_head": "a reward model would not see the images. Name a text model.",
        "vllm": "images are not sent to the server. Set rollout.sampler=local.",
        "environment": "an environment's turns carry no images. Remove the section.",
        "tree_search": "a tree's branches carry no images. Sample whole answers.",
        "thinking_budget": "the answer would be written without the images. Remove the key.",
        "step_scorer": "a step scorer would not see the images. Remove the section.",
        "virtual_tokens": "such an adapter hides the image tokens from the model. Use lora.",
        "sharding": "a rank with fewer images would skip passes of the vision tower, and leave "
        "the others waiting. Set train.distributed=ddp.",
    }

    @classmethod
    def accepts(cls, architecture: PreTrainedConfig) -> bool:
        """See `Family.accepts`."""
        return takes_images(architecture)

    def make_policy(
        self, model: PreTrainedModel, source: "ModelSource | None" = None, **options: Any
    ) -> VisionPolicy:
        """See `Family.make_policy`."""
        if source is None:
            return VisionPolicy(model, **options)
        megabytes = (source.settings.vision or VisionSettings()).cache_megabytes
        return VisionPolicy(model, source.processor, cache_megabytes=megabytes, **options)
