"""The `model` section of a config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from thinkrl.config.settings import ModelName, Settings
from thinkrl.models.diffusion.config import DiffusionConfig

ExitRule = Literal["last", "weighted"] | float
_Places = Annotated[dict[str, NonNegativeInt | str], Field(min_length=1)]
DeviceMap = Literal["auto", "balanced", "sequential"] | _Places


class LoopedConfig(Settings):
    """How a looped model runs. A key that is left out has the checkpoint's value."""

    depth: PositiveInt | None = None
    """How many times the layers run."""
    exit: ExitRule | None = None
    """What a token is predicted from: the `last` loop, all loops `weighted` by the exit
    distribution, or the first loop by which that distribution adds up to this number."""

    @field_validator("exit", mode="before")
    @classmethod
    def _is_a_rule(cls, rule: Any) -> Any:
        if rule not in (None, "last", "weighted") and not (type(rule) is float and 0 < rule < 1):
            raise ValueError(f"it is last, weighted or a threshold between 0 and 1, not {rule!r}.")
        return rule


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


class ModelConfig(Settings):
    """Which model to load, and how to run it."""

    name: ModelName
    """A hub id or a folder. Under `from_scratch` it gives only the tokenizer, and may be
    `builtin:characters`."""
    from_scratch: dict[str, Any] | None = None
    """Train from random weights: a `model_type`, and any keys of its transformers config."""
    tokenizer: ModelName | None = Field(default=None, exclude_if=lambda own: own is None)
    """A hub id or a folder, if the tokenizer is not with the weights. From Python, it and `name`
    may be loaded objects."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of matmuls: bfloat16 on a GPU that has it, float16 on an older one,
    float32 on a CPU. Trained weights are always kept in float32, where small updates do not round
    away."""
    device: str = "auto"
    """A torch device. `auto` is the first GPU if there is one, else the CPU."""
    device_map: DeviceMap | None = None
    """For inference only: spread the layers over GPUs, the CPU and the disk. A strategy of
    transformers, or a device for each module's name."""
    fast_path: bool = True
    """Compute shared prefixes once, where that is exact. False forces the plain padded path."""
    compile: bool = False
    """Run the model's MLPs and norms through `torch.compile`."""
    chat_template: str | None = None
    """A Jinja template, or the file of one, to use in place of the tokenizer's."""
    special_tokens: tuple[str, ...] = ()
    """Tokens to add to the tokenizer. The embeddings grow to match. Unlike other special tokens,
    these are tokens in a message's text too, so name here any that your rows use."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    looped: LoopedConfig | None = None
    """For a looped model."""
    diffusion: DiffusionConfig | None = None
    """For a masked diffusion model."""
    vision: VisionConfig | None = None
    """For a vision-language model."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _check_device_map(self) -> Self:
        if self.device_map is not None:
            self.reject_unused("beside device_map", "device")
        return self
