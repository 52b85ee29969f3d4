"""The base of every config section."""

from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from thinkrl.utils.errors import InputError, suggest
from thinkrl.utils.secrets import find_secrets, hide_secrets

Share = Annotated[float, Field(ge=0, le=1)]
ModelName = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]
"""A hub id or a folder. From Python, a folder may be a `Path`."""


class Settings(BaseModel):
    """Immutable, validated settings, in which an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        is_strict = isinstance(values, Mapping) and cls.model_config["extra"] == "forbid"
        if is_strict and (unknown := [str(key) for key in values if key not in cls.model_fields]):
            raise unknown_keys({key: suggest(key, cls.model_fields) for key in unknown})
        return values

    @classmethod
    def parse(
        cls,
        values: Mapping[str, Any],
        section: str = "",
        find_key: Callable[[str], str | None] = lambda key: None,
    ) -> Self:
        """Validate `values`.

        Args:
            values: The settings, as read from YAML or passed as keywords.
            section: The dotted name to put before keys in messages.
            find_key: Says where an unknown key belongs, if it knows better than its own section.

        Raises:
            InputError: Names each faulty key and what it should be.

        :meta private:
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = [_describe(fault, section, find_key) for fault in error.errors()]
            raise InputError("\n".join(dict.fromkeys(faults))) from None

    def reject_unused(self, reason: str, *keys: str) -> None:
        """Refuse any of `keys` that was moved off its default, as it would have no effect."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(
                call_default_factory=True
            ):
                raise ValueError(f"'{key}' has no effect {reason}. Remove it.")


def unknown_keys(hints: Mapping[str, str]) -> PydanticCustomError:
    """Return the error for a section's unknown keys, each with what to do about it."""
    return PydanticCustomError(
        "unknown_key", "{hint}", {"hints": hints, "hint": " ".join(hints.values())}
    )


def dotted(section: str, *keys: str) -> str:
    """Name a setting in a message. Beside a flag such as `--data`, each key is a flag too."""
    if section.startswith("--") and keys:
        return f"--{'.'.join(keys).replace('_', '-')}"
    return ".".join(part for part in (section, *keys) if part)


class _Described(str):
    """Stands for an object, whose `repr` may run to pages."""

    __repr__ = str.__str__


def _describe(fault: ErrorDetails, section: str, find_key: Callable[[str], str | None]) -> str:
    place = dotted(section, *map(str, fault["loc"]))
    context = fault.get("ctx", {})
    given = fault["input"]
    if any(find_secrets(given, place)):
        given = hide_secrets(given, place.rpartition(".")[2])
    if not isinstance(given, str | int | float | list | tuple | Mapping | Path | date | None):
        given = _Described(f"a {type(given).__name__}")
    match fault["type"]:
        case "unknown_key":
            hints = {key: find_key(key) or hint for key, hint in context["hints"].items()}
            return "\n".join(
                f"Unknown key '{dotted(place, k)}'. {hint}" for k, hint in hints.items()
            )
        case "missing":
            return f"'{place}' is required. Add it to the config."
        case "value_error":
            return f"{place}: {context['error']}" if place else str(context["error"])
        case "string_type" | "path_type" if isinstance(fault["input"], int | float | dict):
            return f"{place} should be text, but YAML read {given!r}. Put it in quotes."
        case "model_type":
            return f"{place} should hold keys and values, but is {given!r}."
    return f"{place}: {fault['msg']}, but is {given!r}."
