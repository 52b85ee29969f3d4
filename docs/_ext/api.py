"""The pages under api/: autodoc's entries for the public names, and for no others."""

import inspect
import pkgutil
import re
import textwrap
from importlib import import_module
from types import FunctionType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from transformers import PreTrainedConfig, PreTrainedModel

import thinkrl
from docs._ext import tables
from thinkrl.algorithms import AlgorithmConfig
from thinkrl.integration import SandboxConfig
from thinkrl.models import Quantity
from thinkrl.reasoning import Labeller, Search
from thinkrl.registry import Registry

_MODULES = ["thinkrl.integration.vllm_client", "thinkrl.utils.metrics", "thinkrl.utils.tokenizer"]
# The page under reference/ that has a config class's keys. The first match counts.
_KEY_PAGES = {
    AlgorithmConfig: "algorithms",
    Labeller: "reasoning",
    Search: "reasoning",
    SandboxConfig: "rewards",
    BaseModel: "config",
}
_HIDDEN_COLON = "\ue000"


def public_names() -> dict[str, list[str]]:
    """Return each module that users import from, with the names that it offers."""
    packages = [f"thinkrl.{m.name}" for m in pkgutil.iter_modules(thinkrl.__path__) if m.ispkg]
    modules = sorted(["thinkrl", *packages, *_MODULES])
    names = {module: list(getattr(import_module(module), "__all__", ())) for module in modules}
    return {module: own for module, own in names.items() if own}


def pages() -> dict[str, str]:
    """Return each module's page by its file name."""
    members = {
        path: {name: getattr(import_module(path), name) for name in names}
        for path, names in public_names().items()
    }
    classes = [m for own in members.values() for m in own.values() if inspect.isclass(m)]
    written = {}
    for path, own in members.items():
        # Functions come first, and `train` before those whose arguments are "as for train".
        order = sorted(own, key=lambda name: (name != "train", not name.islower()))
        parts = [f"{path}\n{'=' * len(path)}", tables.summary(import_module(path))]
        parts += [f".. py:module:: {path}", *(_entry(name, own[name], classes) for name in order)]
        written[f"{path}.rst"] = "\n\n".join(parts) + "\n"
    return written


def before_napoleon(app: Any, what: str, name: str, obj: Any, options: Any, lines: list) -> None:
    """Turn a docstring's backticks into reST's, and keep a sentence from being read as a type."""
    text = re.sub(r"(?<!`)`([^`]+)`(\w?)", _as_literal, "\n".join(lines))
    if what in ("attribute", "property"):
        text = text.replace(":", _HIDDEN_COLON)
    lines[:] = text.split("\n")


def after_napoleon(app: Any, what: str, name: str, obj: Any, options: Any, lines: list) -> None:
    """Put back the colons that `before_napoleon` hid."""
    lines[:] = [line.replace(_HIDDEN_COLON, ":") for line in lines]


def shorten_signature(
    app: Any, what: str, name: str, obj: Any, options: Any, signature: str | None, returns: Any
) -> tuple[str | None, str | None]:
    """Name the long lists of choices, and leave out what only pydantic or dataclasses read."""

    def shorten(text: str | None) -> str | None:
        if text:
            text = text.replace(f"~{Quantity}", "~thinkrl.models.Quantity")
            text = re.sub(r"~typing\.Annotated\[(\w+), [^\]]*\]", r"\1", text)
            text = text.replace("<factory>", "...")
        return text

    return shorten(signature), shorten(returns)


def skip_member(app: Any, what: str, name: str, obj: Any, skip: bool, options: Any) -> bool | None:
    """Hide what a class's docstring has covered, and overrides without a docstring."""
    is_override = isinstance(obj, FunctionType | property) and obj.__doc__ is None
    is_field = re.fullmatch(r"Alias for field number \d+", str(obj.__doc__))
    return True if is_override or is_field or inspect.isclass(obj) else None


def _as_literal(match: re.Match[str]) -> str:
    # In reST, a letter may follow the closing backticks only after an escaped space.
    return f"``{match[1]}``\\ {match[2]}" if match[2] else f"``{match[1]}``"


def _entry(name: str, member: Any, classes: list[type]) -> str:
    if inspect.isroutine(member):
        return f".. autofunction:: {name}"
    if isinstance(member, Registry):
        about = f"A :class:`Registry`, with the entry-point group `thinkrl.{member.plural}`."
        return _directive(f"py:data:: {name}", about)
    if get_origin(member) is Literal:
        choices = ", ".join(f"`{choice}`" for choice in get_args(member))
        return _directive(f"py:type:: {name}", f"One of {choices}.")
    if member is str:
        return _directive(f"py:type:: {name}", "Any string.")
    if not inspect.isclass(member):
        meaning = re.sub(r"(\w+\.)+|~", "", str(member))
        return _directive(f"py:type:: {name}", f"`{meaning}`")
    if issubclass(member, PreTrainedConfig | PreTrainedModel):
        # Only the name is ours: the rest is transformers' interface.
        return _directive(f"py:class:: {name}", tables.summary(member))
    base = next((base for base in member.__mro__[1:] if base in classes), None)
    about = [f"A subclass of :class:`.{base.__name__}`."] if base else []
    if not issubclass(member, BaseModel):
        return _directive(f"autoclass:: {name}\n   :members:", *about)
    page = next(page for owner, page in _KEY_PAGES.items() if issubclass(member, owner))
    keys = ", ".join(f"`{key}`" for key in member.model_fields)
    hidden = ", ".join(["model_config", *member.model_fields])
    return _directive(
        f"autoclass:: {name}(**keys)\n   :members:\n   :exclude-members: {hidden}",
        *about,
        f"Its keys are {keys}: see :doc:`/reference/{page}`.",
    )


def _directive(head: str, *paragraphs: str) -> str:
    return "\n\n".join([f".. {head}", *(textwrap.indent(text, "   ") for text in paragraphs)])
