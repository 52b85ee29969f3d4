"""What every sampler takes and offers."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from thinkrl.config.settings import Settings
from thinkrl.data.images import Image
from thinkrl.data.records import Trace
from thinkrl.models.diffusion.config import Language
from thinkrl.models.diffusion.syntax import require_parsers
from thinkrl.models.kernels.truncation import Truncation
from thinkrl.utils.errors import InputError


class DenoisingConfig(Settings):
    """`rollout.denoising`: in which order a diffusion model fills in its completion."""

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


class SamplingParams(Settings):
    """How tokens are drawn. The defaults stored with a model are never used."""

    max_new_tokens: PositiveInt = 256
    """The most tokens in one completion."""
    temperature: NonNegativeFloat = 1.0
    """What the logits are divided by. 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the fewest tokens whose probabilities reach this sum."""
    top_k: NonNegativeInt = 0
    """Draw from this many of the likeliest tokens. 0 is off."""
    # At 0 it is not stored, so that the fingerprints in older checkpoints still match.
    min_p: Annotated[float, Field(ge=0, le=1)] = Field(
        default=0.0, exclude_if=lambda own: not own, repr=False
    )
    """Leave out tokens that are less than this share as likely as the likeliest. As in vLLM, it
    comes before `top_k` and `top_p`."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, discourages tokens that are in the prompt or the completion already."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Strings that end a completion. They stay in it."""
    denoising: DenoisingConfig | None = None
    """For a diffusion model, the order in which tokens are written."""

    @field_validator("stop", mode="before")
    @classmethod
    def _from_one_string(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @property
    def truncation(self) -> Truncation:
        """Which tokens may be drawn.

        :meta private:
        """
        return Truncation(self.min_p, self.top_k, self.top_p)

    @property
    def has_penalty(self) -> bool:
        """Whether tokens are drawn from a distribution that a policy cannot score.

        :meta private:
        """
        return self.repetition_penalty != 1

    def batch_columns(self, *, with_truncation: bool = True) -> dict[str, float]:
        """Return the constants with which a policy gives the log-probs that a sampler reports.

        :meta private:
        """
        is_truncated = with_truncation and self.truncation.is_on and not self.has_penalty
        own = self.truncation._asdict() if is_truncated else {}
        return {"temperature": self.temperature, "max_new_tokens": self.max_new_tokens, **own}


@dataclass(frozen=True)
class Request:
    """One sequence to continue. Its tokens depend on its seed, and not on its neighbours.

    Attributes:
        prompt_ids: The tokens to continue.
        params: How the completion's tokens are drawn.
        seed: Decides the random numbers.
        images: The pictures that the prompt's placeholder tokens stand for, in order.
        group: Requests with the same number go to the same vLLM server and engine. Without one, a
            request follows an earlier one whose prompt it equals or continues.
    """

    prompt_ids: tuple[int, ...]
    params: SamplingParams
    seed: int = 0
    _: KW_ONLY
    images: tuple[Image, ...] = ()
    group: int | None = None


class Sampler(Protocol):
    """Continues token sequences with the policy's weights."""

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        """Return one trace per request, in order, each starting with its prompt."""

    def sync_weights(self, version: int) -> dict[str, float]:
        """Take over the policy's weights, mark later traces with `version`, and return metrics."""


def refuse_images(requests: Iterable[Request]) -> None:
    """Raise an `InputError` for any pictures, in a sampler that would generate without them."""
    if any(request.images for request in requests):
        raise InputError(
            "A request has images, which this sampler would not show to the model. "
            "Use VisionSampler with a VisionPolicy."
        )
