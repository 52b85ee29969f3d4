"""The `peft` section of a config."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from thinkrl.config.settings import Settings

Method = Literal["lora", "qlora", "dora", "adalora", "ia3", "prefix_tuning", "p_tuning"]

ALL_LINEAR, PEFT_DEFAULT = "all-linear", "peft-default"

_LOW_RANK = {"r", "alpha", "target_modules", "modules_to_save"}
_KEYS: dict[Method, set[str]] = {
    "lora": _LOW_RANK | {"use_rslora"},
    "qlora": _LOW_RANK | {"use_rslora"},
    "dora": _LOW_RANK | {"use_rslora"},
    "adalora": _LOW_RANK | {"initial_r", "orthogonality_coef"},
    "ia3": {"target_modules", "feedforward_modules", "modules_to_save"},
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
    # At their defaults the next three are not stored, so that older runs keep their stored form.
    use_rslora: bool = Field(default=False, exclude_if=lambda own: not own)
    """Scale by alpha / sqrt(r) instead (arXiv 2312.03732), which suits high ranks."""
    modules_to_save: Names | None = Field(default=None, exclude_if=lambda own: not own)
    """Modules to train whole beside the adapter, such as `lm_head`."""
    options: dict[str, Any] = Field(default_factory=dict, exclude_if=lambda own: not own)
    """Further arguments of peft's config class, such as `{layers_to_transform: [0, 1]}`."""
    target_modules: Names | str | None = None
    """The layers to adapt: names, a regular expression, or `peft-default` for peft's own few. By
    default `all-linear`: every linear layer but the head, which under LoRA and QLoRA includes
    routed experts and routers. For IA3, the default is peft's choice."""
    feedforward_modules: Names | None = None
    """For IA3, the targets that are scaled at their input."""
    initial_r: PositiveInt | None = None
    """For AdaLoRA, the rank before pruning. By default, one and a half times r."""
    orthogonality_coef: NonNegativeFloat = 0.1
    """For AdaLoRA, the weight of the penalty that keeps its factors orthogonal."""
    num_virtual_tokens: PositiveInt = 16
    """For prefix tuning and P-tuning, the length of the trained prefix."""
    _checkpoint_tensors: frozenset[str] | None = PrivateAttr(None)

    @field_validator("target_modules", "modules_to_save", "feedforward_modules", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        """Peft would take one bare name for a pattern that the whole path must match."""
        if value in (ALL_LINEAR, [ALL_LINEAR]):
            return None
        if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*(\s*,\s*\w+(\.\w+)*)*", value):
            return [name.strip() for name in value.split(",")]
        if isinstance(value, str):
            try:
                re.compile(value)
            except re.error as error:
                raise ValueError(
                    f"it is neither names nor a regular expression ({error})."
                ) from None
        return sorted(value) if isinstance(value, set) else value

    @property
    def target_names(self) -> tuple[str, ...] | None:
        """`target_modules`, if it is a list.

        :meta private:
        """
        return None if isinstance(self.target_modules, str) else self.target_modules

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        idle = type(self).model_fields.keys() - _KEYS[self.method] - {"method", "options"}
        self.reject_unused(f"under {self.method}", *sorted(idle))
        if self.options.get("alora_invocation_tokens"):
            raise ValueError(
                "an activated LoRA acts only after certain tokens, and is not supported."
            )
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
