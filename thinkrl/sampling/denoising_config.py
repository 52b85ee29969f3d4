"""The `rollout.denoising` section of a config."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from thinkrl.config.settings import Settings
from thinkrl.models.diffusion.config import Language
from thinkrl.models.diffusion.syntax import require_parsers


class DenoisingConfig(Settings):
    """`rollout.denoising`: in which order a diffusion model fills in its answer."""

    steps: PositiveInt | None = None
    """The passes over the canvas. By default one for each token, or under `threshold` as few as
    it allows."""
    block_length: PositiveInt | None = None
    """Fill blocks of this many tokens from left to right. By default the canvas is one block."""
    order: Literal["confidence", "margin", "entropy", "random"] = "confidence"
    """What is written first: the likeliest candidate, the position with the widest gap between
    its two best tokens or with the least entropy, or any."""
    order_temperature: NonNegativeFloat = 0.0
    """Above 0, positions are drawn from the softmax of that score over this."""
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    """Beyond a step's first token, put off those that are less likely than this."""
    guide: Literal["parser", "rank_head"] | None = None
    """Weigh the scores of code by its depth in the syntax tree, as this one finds it."""
    language: Language = "python"
    """For the parser, the language of code whose fence names none."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if self.order == "random":
            self.reject_unused("when order is random", "order_temperature", "guide")
        if self.guide == "parser":
            require_parsers()
        else:
            self.reject_unused("unless guide is parser", "language")
        return self
