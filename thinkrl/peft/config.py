"""The `peft` section of a config."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from thinkrl.config.settings import Settings

Method = Literal["lora", "qlora", "dora", "adalora", "ia3", "prefix_tuning", "p_tuning"]

_LOW_RANK = {"r", "alpha", "target_modules"}
_KEYS: dict[Method, set[str]] = {
    "lora": _LOW_RANK,
    "qlora": _LOW_RANK,
    "dora": _LOW_RANK,
    "adalora": _LOW_RANK | {"initial_r", "orthogonality_coef"},
    "ia3": {"target_modules", "feedforward_modules"},
    "prefix_tuning": {"num_virtual_tokens"},
    "p_tuning": {"num_virtual_tokens"},
}
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class PeftConfig(Settings):
    """Train a small adapter, and leave the model's own weights as they are."""

    method: Method = "lora"
    """The kind of adapter."""
    r: PositiveInt = 16
    """The rank. For AdaLoRA, the mean rank at the end."""
    alpha: PositiveFloat | None = None
    """The update is scaled by alpha / r. By default, twice r."""
    target_modules: Names | None = None
    """The layers to adapt. By default every linear layer but the head, which under LoRA and QLoRA
    includes routed experts and routers; for IA3, peft's choice."""
    feedforward_modules: Names | None = None
    """For IA3, the targets that are scaled at their input."""
    initial_r: PositiveInt | None = None
    """For AdaLoRA, the rank before pruning. By default, one and a half times r."""
    orthogonality_coef: NonNegativeFloat = 0.1
    """For AdaLoRA, the weight of the penalty that keeps its factors orthogonal."""
    num_virtual_tokens: PositiveInt = 16
    """For prefix tuning and P-tuning, the length of the trained prefix."""
    _checkpoint_tensors: frozenset[str] | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        idle = type(self).model_fields.keys() - _KEYS[self.method] - {"method"}
        self.reject_unused(f"under {self.method}", *sorted(idle))
        if self.initial_r is not None and self.initial_r <= self.r:
            raise ValueError("initial_r must be above r, as AdaLoRA prunes from one to the other.")
        return self

    @property
    def prefix_length(self) -> int:
        """The virtual tokens that the adapter puts before every sequence.

        :meta private:
        """
        return self.num_virtual_tokens if "num_virtual_tokens" in _KEYS[self.method] else 0

    @property
    def checkpoint_tensors(self) -> frozenset[str] | None:
        """The names of the tensors that will be loaded into the adapter, if any will.

        :meta private:
        """
        return self._checkpoint_tensors

    def for_checkpoint(self, tensors: Iterable[str]) -> Self:
        """Return the section for an adapter that must fit a checkpoint with these tensors.

        :meta private:
        """
        section = self.model_copy()
        section._checkpoint_tensors = frozenset(tensors)
        return section
