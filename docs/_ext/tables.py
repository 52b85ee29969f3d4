"""Reading keys from config classes and constructors, and writing them as Markdown tables."""

import inspect
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

_KINDS = {bool: "true or false", int: "integer", float: "number", str: "text", Path: "path"}
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


class Key(NamedTuple):
    """One row of a table, as Markdown."""

    takes: str
    default: str
    meaning: str


def summary(documented: Any) -> str:
    """Return the first paragraph of a docstring, on one line."""
    return " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())


def keys_of(settings: type[BaseModel], described_by: Sequence[type] = ()) -> dict[str, Key]:
    """Return a config class's keys. One without a docstring has a base's, or `described_by`'s."""
    keys = {}
    for name, field in settings.model_fields.items():
        owners = [getattr(owner, "model_fields", {}) for owner in (*settings.mro(), *described_by)]
        meanings = [fields[name].description for fields in owners if name in fields]
        meanings += map(summary, sections_in(field.annotation))
        keys[name] = Key(
            _describe_type(field.annotation, field.metadata),
            describe_value(field.get_default(call_default_factory=True)),
            " ".join(next(filter(None, meanings), "").split()),
        )
    return keys


def options_of(component: Any, described_by: Sequence[type] = ()) -> dict[str, Key]:
    """Return the keys that a class's constructor takes, from its signature and its docstring."""
    if not inspect.isclass(component):
        return {}
    meanings: dict[str, str] = {}
    for owner in reversed(component.mro()):
        meanings |= _documented_arguments(owner)
    hints, keys = get_type_hints(component.__init__, include_extras=True), {}
    for name, parameter in inspect.signature(component).parameters.items():
        meaning = meanings.get(name, "")
        if parameter.kind is not parameter.VAR_KEYWORD:
            default = describe_value(parameter.default)
            keys[name] = Key(_describe_type(hints[name]), default, meaning)
        elif named := re.search(r"keys of `(\w+Config)`", meaning):
            keys |= keys_of(getattr(sys.modules[component.__module__], named[1]), described_by)
        elif "`math`" in meaning:
            keys["..."] = Key("", "", meaning)
        else:
            keys = options_of(component.__base__, described_by) | keys
    return keys


def sections_in(annotation: Any) -> list[type[BaseModel]]:
    """Return the config classes that an annotation names."""
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in get_args(annotation) for section in sections_in(part)]


def key_table(keys: Mapping[str, Key]) -> str:
    """Return a table of keys."""
    rows = ((f"`{name}`", *key) for name, key in keys.items())
    return table(("Key", "Takes", "Default", "Meaning"), rows) if keys else "It takes no keys."


class KeyTables:
    """The tables of one page. Keys that an earlier one describes are only named."""

    def __init__(self) -> None:
        self._earlier: dict[str, Mapping[str, Key]] = {}

    def __call__(self, title: str, keys: Mapping[str, Key]) -> str:
        """Return the table that goes under the heading `title`."""
        shared = {
            other: [name for name, key in keys.items() if theirs.get(name) == key]
            for other, theirs in self._earlier.items()
        }
        other = max(shared, key=lambda other: len(shared[other]), default="")
        names = shared[other] if len(shared.get(other, ())) >= 3 else []
        own = self._earlier[title] = {name: key for name, key in keys.items() if name not in names}
        if not names:
            return key_table(keys)
        note = f"As for `{other}`: {', '.join(f'`{name}`' for name in names)}."
        return f"{note}\n\n{key_table(own)}" if own else note


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, *rows)]
    lines = [f"| {line} |" for line in lines]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def describe_value(value: Any) -> str:
    """Return a default as it would be written in YAML."""
    if value is PydanticUndefined or value is inspect.Parameter.empty:
        return "required"
    return f"`{_as_yaml(value)}`"


def _as_yaml(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case float():
            return re.sub(r"e-0", "e-", f"{value:g}")
        case Enum():
            return str(value.value)
        case BaseModel():
            given = value.model_dump(exclude_unset=True)
            return _as_yaml(given.popitem()[1] if len(given) == 1 else given)
        case Mapping():
            return "{" + ", ".join(f"{key}: {_as_yaml(item)}" for key, item in value.items()) + "}"
        case tuple() | list():
            return f"[{', '.join(map(_as_yaml, value))}]"
        case str() if not value.strip():
            return '"' + value.replace("\n", "\\n") + '"'
    return str(value)


def _describe_type(annotation: Any, metadata: Sequence[Any] = ()) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner = [rule for item in parts[1:] for rule in getattr(item, "metadata", [item])]
        return _describe_type(parts[0], [*metadata, *inner])
    if origin in (Union, UnionType):
        kinds = [_describe_type(part, metadata) for part in parts if part is not NoneType]
        return " or ".join(dict.fromkeys(filter(None, kinds)))
    if origin is Literal:
        return ", ".join(map(describe_value, parts))
    if origin in (tuple, list, Sequence):
        is_choice = get_origin(parts[0]) is Literal
        return f"list of {_describe_type(parts[0])}" if is_choice else "list"
    if origin in (dict, Mapping) or sections_in(annotation):
        return "keys"
    bounds = [
        f"{sign} {getattr(rule, name):g}"
        for rule in metadata
        for name, sign in _BOUNDS.items()
        if getattr(rule, name, None) is not None
    ]
    # What YAML cannot hold, such as a function, is left out.
    return f"{_KINDS.get(annotation, '')} {', '.join(bounds)}".strip()


def _documented_arguments(documented: type) -> dict[str, str]:
    section = (
        inspect.cleandoc(documented.__doc__ or "").partition("Args:\n")[2].partition("\n\n")[0]
    )
    entries = re.findall(r"^ {4}\**(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(meaning.split()) for name, meaning in entries}
