"""The sections of a config that concern a diffusion model's training."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from thinkrl.config.settings import Settings

Estimator = Literal["one_step", "coupled", "trajectory", "elbo"]
Language = Literal["python", "c", "cpp"]
_Ratio = Annotated[float, Field(gt=0, le=1)]


class DiffusionConfig(Settings):
    """`model.diffusion`: how the log-probs of a completion are estimated."""

    estimator: Estimator | None = None
    """By default `coupled` for sampled completions, and `elbo` for demonstrations."""
    draws: PositiveInt = 1
    """The sets of random masks to average over."""
    prompt_mask_rate: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """For `one_step`, the chance that a token of the prompt is masked too."""
    merged_steps: PositiveInt = 1
    """For `trajectory`, the consecutive denoising steps that one pass scores."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if self.estimator != "one_step":
            self.reject_unused("unless estimator is one_step", "prompt_mask_rate")
        if self.estimator != "trajectory":
            self.reject_unused("unless estimator is trajectory", "merged_steps")
        if self.estimator == "trajectory" or not self.prompt_mask_rate:
            self.reject_unused("where no mask is random", "draws")
        return self


class MaskingConfig(Settings):
    """`algorithm.masking`: which tokens SFT hides from a diffusion model, and their weights."""

    weighting: Literal["elbo", "inverse_time", "linear", "uniform", "cart"] = "elbo"
    """LLaDA's loss, or one of Dream's four."""
    cart_rate: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """For `cart`, how fast a visible token's share of a weight falls with its distance."""
    answer_length: PositiveInt | None = None
    """Fill shorter completions up to this length with EOS. By default, to the batch's longest."""
    tail_as_one: bool = False
    """Count all that filling as one token."""
    ratios: Annotated[tuple[_Ratio, ...], Field(min_length=1)] | None = None
    """Mask exactly one of these shares of a completion. By default, any share from 0 to 1."""
    copies: PositiveInt = 1
    """Differently masked copies of each row. They take the `ratios` in turn."""
    order: Literal["random", "deepest_first"] = "random"
    """Which tokens of code are masked first."""
    language: Language = "python"
    """The language of code whose fence names none."""
    rank_head: Literal["alone", "joint"] | None = None
    """Train a head to rank masked code by its depth: by itself, or with the model."""
    rank_coef: PositiveFloat = 0.5
    """The weight of its loss in joint training."""
    rank_margin: PositiveFloat | None = None
    """Ranks closer than this are equal. By default the model's own, or 1e-4 for a new head."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        for is_used, reason, *keys in (
            (self.weighting == "cart", "unless weighting is cart", "cart_rate"),
            (self.needs_depths, "without deepest_first or a rank_head", "language"),
            (self.rank_head, "without a rank_head", "rank_margin"),
            (self.rank_head == "joint", "unless rank_head is joint", "rank_coef"),
        ):
            if not is_used:
                self.reject_unused(reason, *keys)
        return self

    @property
    def needs_depths(self) -> bool:
        """Whether the completions are parsed."""
        return self.order == "deepest_first" or self.rank_head is not None
