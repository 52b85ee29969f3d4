"""A table of named components that users can add to."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar

from thinkrl.utils.errors import InputError, suggest
from thinkrl.utils.imports import import_object

T = TypeVar("T")


class UnknownNameError(InputError, KeyError):
    """A name that no registry entry has. It is a `KeyError`, as a mapping's callers expect."""

    def __str__(self) -> str:
        return str(self.args[0])


class Registry(Mapping[str, Any]):
    """Maps names to classes or functions, importing each on first use.

    A name may be built in, added with `register`, or declared by an installed package in the
    entry-point group `thinkrl.<plural>`. An import path (`file.py:Name`, `package.module:Name`)
    can stand in for a name.

    Args:
        kind: What the entries are, in the singular.
        builtins: Import paths by name.
        plural: The plural of `kind`, if adding an s does not make it.
    """

    def __init__(
        self, kind: str, builtins: Mapping[str, str], *, plural: str | None = None
    ) -> None:
        self.kind = kind
        self.plural = plural or f"{kind}s"
        self._entries: dict[str, Any] = dict(builtins)
        self._has_plugins = False

    def register(self, name: str) -> Callable[[T], T]:
        """Return a decorator that adds a class or function under `name`."""

        def add(component: T) -> T:
            taken_by = self._entries.get(name)
            # Running a notebook cell again redefines the same component, which is no clash.
            if taken_by is not None and _origin(taken_by) != _origin(component):
                raise InputError(f"The {self.kind} name '{name}' is taken. Choose another.")
            self._entries[name] = component
            return component

        return add

    def __getitem__(self, name: str) -> Any:
        if ":" in name:
            return import_object(name)
        if name not in self:
            raise UnknownNameError(
                f"There is no {self.kind} named '{name}'. {suggest(name, self)} "
                "For your own, write FILE.py:NAME."
            )
        entry = self._entries[name]
        return import_object(entry) if isinstance(entry, str) else entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries or name in self._with_plugins()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._with_plugins()))

    def __len__(self) -> int:
        return len(self._with_plugins())

    def _with_plugins(self) -> dict[str, Any]:
        if not self._has_plugins:
            self._has_plugins = True
            for plugin in entry_points(group=f"thinkrl.{self.plural}"):
                self._entries.setdefault(plugin.name, plugin.value)
        return self._entries


def find_subclass(registry: Registry, name: str | type, base: type) -> Any:
    """Return the class that a config names, or raise an `InputError` if it is of another kind."""
    found = registry[name] if isinstance(name, str) else name
    if not (inspect.isclass(found) and issubclass(found, base)):
        package = base.__module__.rpartition(".")[0]
        raise InputError(f"'{name}' is not a subclass of {package}.{base.__name__}.")
    return found


def _origin(entry: Any) -> str:
    if isinstance(entry, str):
        return entry
    return f"{entry.__module__}:{getattr(entry, '__qualname__', type(entry).__qualname__)}"
