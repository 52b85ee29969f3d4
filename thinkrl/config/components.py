"""Config sections that name a class or function, and pass their other keys on to it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from pydantic import ConfigDict, field_serializer, model_serializer, model_validator

from thinkrl.config.settings import Settings
from thinkrl.utils.errors import InputError, refuse_hidden
from thinkrl.utils.imports import construct
from thinkrl.utils.secrets import find_secrets, hide_secrets, remember_keys

T = TypeVar("T")


class ComponentConfig(Settings):
    """The base of such sections. A bare name needs no braces."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    name: Any

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        is_name = not isinstance(value, Mapping | ComponentConfig | list | float | int | None)
        return {"name": value} if is_name else value

    @model_validator(mode="after")
    def _remember_keys(self) -> Self:
        remember_keys(*(value for _, value in find_secrets(self.model_extra)))
        return self

    @model_serializer(mode="wrap")
    def _hide_keys(self, serialize: Callable[[Any], Any], info: Any) -> Any:
        """JSON is what gets stored."""
        return hide_secrets(serialize(self)) if info.mode == "json" else serialize(self)

    @field_serializer("name")
    def _serialize_name(self, name: Any, info: Any) -> Any:
        return self.import_path if info.mode == "json" else name

    @property
    def import_path(self) -> str:
        """The name as text, also if it was given as an object."""
        if isinstance(self.name, str):
            return self.name
        named = getattr(self.name, "func", self.name)
        named = named if hasattr(named, "__qualname__") else type(named)
        return f"{named.__module__}:{named.__qualname__}"

    def _instantiate(
        self, registry: Mapping[str, Any], kind: Any, wrap: Callable[[Any, dict[str, Any]], T]
    ) -> T:
        """Return an instance of `kind`: the named class's, or what `wrap` makes of a function."""
        target = registry[self.name] if isinstance(self.name, str) else self.name
        options = self.model_extra or {}
        refuse_hidden(options)
        if inspect.isclass(target):
            target, options = construct(target, options, type(self).model_fields), {}
        if isinstance(target, kind):
            if options:
                raise InputError(f"it is built already, so it cannot take {', '.join(options)}.")
            built: T = target
            return built
        if not callable(target):
            raise InputError(f"it is a {type(target).__name__}, not a function.")
        return wrap(target, options)
