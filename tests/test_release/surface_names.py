"""Reads the exported names, the commands and the config keys from the code.

Annotations, and whatever is inherited from a library, are left out: they differ between versions.
"""

import inspect
import json
import pkgutil
import re
from contextlib import suppress
from enum import Enum
from importlib import import_module
from typing import Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import thinkrl
from thinkrl import registry
from thinkrl.evaluation.config import EvalConfig
from thinkrl.integration import SandboxConfig
from thinkrl.reasoning.runtime import ReasoningConfig
from thinkrl.rewards.judging.scorers import JudgeRewardConfig, RubricRewardConfig
from thinkrl.rewards.remote import ScorerConfig
from thinkrl.scripts.cli import app

PUBLIC_MODULES = [
    "thinkrl.integration.vllm_client",
    "thinkrl.utils.metrics",
    "thinkrl.utils.tokenizer",
]
PUBLIC_NAMES = ["thinkrl.registry.algorithms.ALGORITHM_REGISTRY"]
# Users are handed these and never construct them.
MADE_BY_THINKRL = {"CheckResult", "Explorer", "ExportCheck", "ModelSource", "TrainResult"}
# Only ThinkRL passes these, as their docstrings say.
INTERNAL_KEYWORDS = {"channel", "is_general", "make_engine", "prepared", "urgent"}
# Where a constructor takes **options, these hold their keys.
OPTIONS = {
    "reward http": ScorerConfig,
    "reward judge": JudgeRewardConfig,
    "reward rubric": RubricRewardConfig,
    "step_scorer http": ScorerConfig,
    "step_scorer judge": JudgeRewardConfig,
}
# A longer default is a prompt, whose wording may be improved.
MAX_DEFAULT_LENGTH = 60


def python_names():
    packages = [f"thinkrl.{m.name}" for m in pkgutil.iter_modules(thinkrl.__path__) if m.ispkg]
    paths = list(PUBLIC_NAMES)
    for module in ["thinkrl", *packages, *PUBLIC_MODULES]:
        paths += [f"{module}.{name}" for name in getattr(import_module(module), "__all__", ())]
    exported = {}
    for path in paths:
        module, _, name = path.rpartition(".")
        exported[f"python {path}"] = getattr(import_module(module), name)
    surface = {}
    for name, value in exported.items():
        if inspect.isclass(value):
            surface |= _class(name, value, list(exported.values()))
        elif get_origin(value) is Literal:
            surface[name] = _choices(get_args(value))
        else:
            surface[name] = _member(value)
    return surface


def commands():
    group = typer.main.get_command(app)
    surface = {}
    for name, command in {"": group, **group.commands}.items():
        path = f"command thinkrl {name}".strip()
        surface[path] = ""
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for parameter in command.params:
            if parameter in arguments:
                spellings = [f"ARGUMENT_{arguments.index(parameter) + 1}"]
            else:
                spellings = parameter.opts + parameter.secondary_opts
            detail = "required" if parameter.required else _as_json(parameter.default)
            surface |= {f"{path} {spelling}": detail for spelling in spellings}
    return surface


def config_keys():
    # Training's come last, as what it requires may be optional for the other commands.
    sections = (ReasoningConfig, EvalConfig, thinkrl.Config)
    keys = {k: v for section in sections for k, v in _fields("config ", section).items()}
    return {"config": ""} | keys


def components():
    """Each built-in name of each registry, with the settings that a config can give it."""
    surface = {}
    for table in (getattr(registry, name) for name in registry.__all__ if name.isupper()):
        surface[f"entry_point thinkrl.{table.plural}"] = ""
        for name, component in built_in(table).items():
            path = f"{table.kind} {name}"
            surface[path] = ""
            if table.kind not in ("advantage", "family", "rollout"):
                surface |= _settings(path, getattr(component, "config_class", component))
    return surface


def built_in(table):
    """Return a registry's entries without those of plug-ins and of other tests."""
    entries = {}
    for name in table:
        with suppress(thinkrl.InputError):
            entries[name] = table[name]
    return {name: entry for name, entry in entries.items() if _is_ours(entry)}


def _is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "thinkrl"


def _class(name, cls, exported):
    if any(base.__module__.startswith("transformers.") for base in cls.__mro__):
        return {name: ""}  # Its interface is that of transformers.
    if issubclass(cls, Enum):
        return {name: ""} | {f"{name}.{member.name}": repr(member.value) for member in cls}
    constructors = [] if cls.__name__ in MADE_BY_THINKRL else _constructors(cls)
    surface = {name: _signature(constructors[0], skip=1) if constructors else ""}
    for base in cls.__mro__[1:]:
        is_exception = base.__module__ == "builtins" and issubclass(base, Exception)
        if is_exception or any(base is value for value in exported):
            surface[f"{name} extends {base.__name__}"] = ""
    members = {}
    # What an exported base offers is pinned there. Whether it is overridden is no user's concern.
    inherited = set()
    for base in filter(_is_ours, reversed(cls.__mro__)):
        members |= dict.fromkeys([*_attributes(base), *inspect.get_annotations(base)])
        members |= vars(base)
        if base is not cls and any(base is value for value in exported):
            inherited = set(members)
    members = {key: member for key, member in members.items() if key not in inherited}
    is_settings = issubclass(cls, BaseModel)
    for key, member in members.items():
        is_pydantic = is_settings and (key in dir(BaseModel) or key.startswith("model_"))
        is_private = key.startswith("_") and key != "__call__"
        if not (is_private or is_pydantic or ":meta private:" in _docstring(member)):
            field = cls.model_fields.get(key) if is_settings else None
            surface[f"{name}.{key}"] = _default(field) if field else _member(member, skip=1)
    return surface


def _attributes(cls):
    """Return what the class's methods set on an instance, and its docstring offers."""
    section = inspect.cleandoc(cls.__doc__ or "").partition("Attributes:")[2]
    offered = re.findall(r"^    (\w+):", section, re.MULTILINE)
    methods = filter(inspect.isfunction, vars(cls).values())
    used = {name for method in methods for name in method.__code__.co_names}
    return used.intersection(offered)


def _docstring(member):
    return str(getattr(getattr(member, "__func__", member), "__doc__", ""))


def _constructors(cls):
    """Return those that ThinkRL wrote or had generated, the class's own first."""
    if hasattr(cls, "_fields"):
        return [cls.__new__]
    written = [vars(base).get("__init__") for base in cls.__mro__ if _is_ours(base)]
    return [function for function in written if _is_ours(function)]


def _member(value, skip=0):
    function = value.__func__ if isinstance(value, classmethod | staticmethod) else value
    if not inspect.isfunction(inspect.unwrap(function) if callable(function) else None):
        return "abstract " * getattr(value, "__isabstractmethod__", False) + "value"
    signature = _signature(function, 0 if isinstance(value, staticmethod) else skip)
    return "abstract " * getattr(function, "__isabstractmethod__", False) + signature


def _signature(function, skip):
    parameters = []
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.name in INTERNAL_KEYWORDS:
            continue
        default = parameter.default
        is_plain = default is None or type(default) in (bool, int, float, str) or default == ()
        if not (is_plain or default is parameter.empty):
            default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _settings(path, component):
    if not inspect.isclass(component):
        # What a function takes by position is given by ThinkRL.
        parameters = inspect.signature(component).parameters.values()
        return _options(path, [p for p in parameters if p.kind is p.KEYWORD_ONLY])
    if issubclass(component, BaseModel):
        return _fields(f"{path}.", component)
    surface = {}
    for constructor in _constructors(component):
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        surface = _options(path, [p for p in parameters if p.kind is not p.VAR_KEYWORD]) | surface
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return surface
        if path in OPTIONS:
            return _fields(f"{path}.", OPTIONS[path]) | surface
    assert not _constructors(component), f"Add the options of the {path} to OPTIONS."
    return surface


def _options(path, parameters):
    surface = {}
    for parameter in parameters:
        is_required = parameter.default is parameter.empty
        default = "required" if is_required else _as_json(parameter.default)
        surface |= _key(f"{path}.{parameter.name}", default, parameter.annotation)
        if parameter.name == "sandbox":
            # Each user has its own defaults for these.
            surface |= {f"{path}.sandbox.{key}": "" for key in SandboxConfig.model_fields}
    return surface


def _fields(prefix, settings):
    surface = {}
    for key, field in settings.model_fields.items():
        surface |= _key(prefix + key, _default(field), field.annotation)
    return surface


def _default(field):
    if field.is_required():
        return "required"
    return _as_json(field.get_default(call_default_factory=True))


def _key(name, default, annotation):
    """Describe one key, and any that are under it."""
    kinds = list(_kinds(annotation))
    choices = [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    surface = {name: f"{default} {_choices(choices)}" if choices else default}
    for kind in kinds:
        if inspect.isclass(kind) and issubclass(kind, BaseModel):
            surface |= _fields(f"{name}.", kind)
    return surface


def _kinds(annotation):
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _kinds(argument)


def _choices(values):
    return "in {" + ", ".join(sorted(map(str, values))) + "}"


def _as_json(value):
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", exclude_unset=True)
    elif isinstance(value, tuple):
        return f"[{', '.join(map(_as_json, value))}]"
    text = json.dumps(to_jsonable_python(value, fallback=lambda _: "..."))
    return text if len(text) <= MAX_DEFAULT_LENGTH else "..."
