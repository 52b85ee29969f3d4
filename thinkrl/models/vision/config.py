"""The `model.vision` section of a config."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from thinkrl.config.settings import Settings


class VisionConfig(Settings):
    """How a vision-language model takes its images."""

    tower: Literal["frozen", "trained"] = "frozen"
    """Whether the vision tower and its projector learn. Under peft, they then get adapters too."""
    image_options: dict[str, Any] = Field(default_factory=dict)
    """Settings of the model's image processor, such as `{do_image_splitting: false}`."""
    cache_mb: NonNegativeInt = 1024
    """Megabytes of host memory for a frozen tower's features, so that no image is encoded twice."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if self.tower == "trained":
            self.reject_unused("with a trained tower", "cache_mb")
        return self
