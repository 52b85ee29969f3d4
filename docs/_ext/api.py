"""The API page: autodoc's entries for the public names, and for no others."""

import inspect
import pkgutil
import re
import textwrap
from importlib import import_module
from typing import Any

from pydantic import BaseModel
from transformers import PreTrainedConfig, PreTrainedModel

import thinkrl
from docs._ext import tables
from thinkrl.registry import Registry

_MODULES = ["thinkrl.integration.vllm_client", "thinkrl.utils.metrics", "thinkrl.utils.tokenizer"]


def public_names() -> dict[str, list[str]]:
    """Return each module that users import from, with the names that it offers."""
    packages = [f"thinkrl.{m.name}" for m in pkgutil.iter_modules(thinkrl.__path__) if m.ispkg]
    modules = ["thinkrl", *packages, *_MODULES]
    names = {module: list(getattr(import_module(module), "__all__", ())) for module in modules}
    names["thinkrl.registry.algorithms"] = ["ALGORITHM_REGISTRY"]
    return {module: own for module, own in names.items() if own}


def append_public_names(app: Any, page: str, source: list[str]) -> None:
    """Add a section for each module to `api.md`. A name with two paths is shown under the first."""
    if page != "api":
        return
    shown: dict[int, str] = {}
    for path, names in public_names().items():
        module, entries = import_module(path), []
        for name in sorted(names, key=lambda name: not name.islower()):
            member = getattr(module, name)
            if id(member) in shown:
                entries.append(f"`{name}` is `{shown[id(member)]}`.")
            else:
                shown[id(member)] = f"{path}.{name}"
                entries.append(_entry(name, member))
        body = "\n\n".join([f".. py:module:: {path}", *entries])
        source[0] += f"\n## `{path}`\n\n{tables.summary(module)}\n\n```{{eval-rst}}\n{body}\n```\n"


def mend_docstring(app: Any, what: str, name: str, obj: Any, options: Any, lines: list) -> None:
    """Let a letter follow a closing backtick, as in a plural, which reST does not allow."""
    text = re.sub(r"(`+[^`]+`+)(\w?)", _with_escaped_space, "\n".join(lines))
    lines[:] = text.split("\n")


def skip_member(app: Any, what: str, name: str, obj: Any, skip: bool, options: Any) -> bool | None:
    """Hide pydantic's own attribute."""
    return True if name == "model_config" else None


def _with_escaped_space(match: re.Match[str]) -> str:
    return f"{match[1]}\\ {match[2]}" if match[2] else match[1]


def _entry(name: str, member: Any) -> str:
    if inspect.isroutine(member):
        return f".. autofunction:: {name}"
    if isinstance(member, Registry):
        about = f"A `Registry`. Its entry points are in the group `thinkrl.{member.plural}`."
        return f".. py:data:: {name}\n\n   {about}"
    if not inspect.isclass(member):
        return f".. py:data:: {name}\n\n   The type `{member}`."
    if issubclass(member, PreTrainedConfig | PreTrainedModel):
        # Only the name is ours: the rest is transformers' interface.
        return f".. py:class:: {name}\n\n{textwrap.indent(tables.summary(member), '   ')}"
    # A config class's signature would repeat all its keys.
    signature = "(**keys)" if issubclass(member, BaseModel) else ""
    return f".. autoclass:: {name}{signature}\n   :members:\n   :show-inheritance:"
