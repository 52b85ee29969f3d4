"""What every sampler takes and offers."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Protocol

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from thinkrl.config.settings import Settings
from thinkrl.data.images import Image
from thinkrl.data.records import Trace
from thinkrl.sampling.denoising_config import DenoisingConfig
from thinkrl.utils.errors import InputError


class SamplingParams(Settings):
    """How tokens are drawn. The defaults stored with a model are never used."""

    max_new_tokens: PositiveInt = 256
    """The most tokens in one answer."""
    temperature: NonNegativeFloat = 1.0
    """What the logits are divided by. 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw from the fewest tokens whose probabilities reach this sum."""
    top_k: NonNegativeInt = 0
    """Draw from this many of the likeliest tokens. 0 is off."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, discourages tokens that are in the prompt or the answer already."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Strings that end an answer. They stay in it."""
    denoising: DenoisingConfig | None = None
    """For a diffusion model, the order in which tokens are written."""

    @field_validator("stop", mode="before")
    @classmethod
    def _from_one_string(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @property
    def reshapes_distribution(self) -> bool:
        """Whether tokens are drawn from another distribution than the one that is reported.

        :meta private:
        """
        return self.top_p < 1 or self.top_k > 0 or self.repetition_penalty != 1


@dataclass(frozen=True)
class Request:
    """One sequence to continue. Its tokens depend on its seed, and not on its neighbours.

    Attributes:
        prompt_ids: The tokens to continue.
        params: How the answer's tokens are drawn.
        seed: Decides the random numbers.
        images: The pictures that the prompt's placeholder tokens stand for, in order.
    """

    prompt_ids: tuple[int, ...]
    params: SamplingParams
    seed: int = 0
    _: KW_ONLY
    images: tuple[Image, ...] = ()


class Sampler(Protocol):
    """Continues token sequences with the policy's weights."""

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        """Return one trace per request, in order, each starting with its prompt."""

    def sync_weights(self, version: int) -> dict[str, float]:
        """Take over the policy's weights, mark later traces with `version`, and return metrics."""


def refuse_images(requests: Iterable[Request]) -> None:
    """Raise an `InputError` for any pictures, in a sampler that would answer without them."""
    if any(request.images for request in requests):
        raise InputError(
            "A request has images, which this sampler would not show to the model. "
            "Use VisionSampler with a VisionPolicy."
        )
