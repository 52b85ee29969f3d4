"""What a config says about the optimiser: keys of `algorithm`, and the `optimizer` section."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from thinkrl.config.components import ComponentConfig
from thinkrl.config.settings import Settings
from thinkrl.utils.errors import suggest

Beta = Annotated[float, Field(ge=0, lt=1)]

BUILT_IN_OPTIMIZERS = ("adamw", "adamw_8bit", "muon")
_IN_ALGORITHM = {"lr": "learning_rate", "betas": "adam_betas", "eps": "adam_eps"}


class OptimizerConfig(Settings):
    """The optimiser's hyperparameters, which every algorithm has."""

    learning_rate: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay of the two moment estimates."""
    adam_eps: PositiveFloat = 1e-8
    """Added to the denominator of each update."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Scale larger gradients down to this norm. Null is off."""


class OptimizerChoice(ComponentConfig):
    """What applies the gradient. Other keys go to its class, and a bare name needs no braces."""

    name: str | type[torch.optim.Optimizer] = "adamw"
    """`adamw`, `adamw_8bit`, `muon`, or any torch optimiser as `MODULE:CLASS` or `FILE.py:CLASS`.
    Its learning rate and weight decay are keys of `algorithm`."""
    weights: Literal["float32", "bfloat16"] = "float32"
    """The precision of the trained weights. Their gradients have the same."""
    rounding: Literal["stochastic", "compensated"] = "stochastic"
    """How small updates reach bfloat16 weights: `stochastic` rounds up or down at random, and
    `compensated` carries the rounding error over to the next update, in 2 more bytes a weight."""

    @property
    def options(self) -> dict[str, Any]:
        """The keys that go to the optimiser's class.

        :meta private:
        """
        return dict(self.model_extra or {})

    @property
    def is_default(self) -> bool:
        """Whether it is torch's own AdamW, on the weights as they are.

        :meta private:
        """
        return self.name == "adamw" and self.weights == "float32"

    @property
    def label(self) -> str:
        """Names what its state means. A class is named without its file, which may move.

        :meta private:
        """
        name = self.import_path.rpartition(":")[2]
        is_rounded = self.weights == "bfloat16"
        return f"{name} with bfloat16 weights and {self.rounding} rounding" if is_rounded else name

    def storage_dtype(self, compute_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of the tensors that hold the trained weights.

        A float32 matmul needs float32 tensors, so there they only hold bfloat16's values.

        :meta private:
        """
        is_narrow = self.weights == "bfloat16" and compute_dtype == torch.bfloat16
        return torch.bfloat16 if is_narrow else torch.float32

    @model_validator(mode="after")
    def _check(self) -> Self:
        is_built_in = self.name in BUILT_IN_OPTIMIZERS
        if isinstance(self.name, str) and not is_built_in and ":" not in self.name:
            hint = suggest(self.name, BUILT_IN_OPTIMIZERS)
            raise ValueError(
                f"there is no optimiser named '{self.name}'. {hint} "
                "For any other, write MODULE:CLASS, such as torch.optim:SGD."
            )
        if self.weights == "float32":
            self.reject_unused("unless optimizer.weights is bfloat16", "rounding")
        elif not is_built_in:
            raise ValueError(
                f"{self.import_path} would round small updates of bfloat16 weights away. Remove "
                f"'weights', or use one of: {', '.join(BUILT_IN_OPTIMIZERS)}."
            )
        for key in self.options:
            self._check_option(key)
        return self

    def _check_option(self, key: str) -> None:
        is_adamw = self.name in ("adamw", "adamw_8bit")
        home = _IN_ALGORITHM.get(key, key)
        # Another class may mean something else by these two, as Muon does by its eps.
        is_own = key in ("betas", "eps") and not is_adamw
        if home in OptimizerConfig.model_fields and not is_own:
            raise ValueError(f"'{key}' is not set here. Set algorithm.{home}.")
        if is_adamw:
            hint = suggest(key, type(self).model_fields)
            raise ValueError(f"{self.name} has no option '{key}'. {hint}")
