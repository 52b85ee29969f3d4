"""The pages under reference/, from the config classes, the registries and the command line.

They are plain Markdown and are committed, so that they can be read without a build.
"""

import re
from collections.abc import Iterator
from enum import Enum
from typing import Any

import typer
from pydantic import BaseModel

from docs._ext.tables import (
    Key,
    KeyTables,
    describe_value,
    key_table,
    keys_of,
    options_of,
    sections_in,
    summary,
    table,
)
from thinkrl import Config, registry
from thinkrl.algorithms import AlgorithmConfig, PolicyGradientConfig
from thinkrl.integration import ChatConfig, SandboxConfig
from thinkrl.scripts.cli import app

_NOTICE = (
    "<!-- `make docs` writes this page from the code. Change the docstrings, not the page. -->"
)


def pages() -> dict[str, str]:
    """Return each page's text by its file name."""
    writers = {
        "config.md": _config,
        "algorithms.md": _algorithms,
        "rewards.md": _rewards,
        "reasoning.md": _reasoning,
        "commands.md": _commands,
    }
    return {name: "\n\n".join([_NOTICE, *write()]) + "\n" for name, write in writers.items()}


def built_in(names: registry.Registry) -> dict[str, Any]:
    """Return a registry's entries, without those of plug-ins."""
    return {name: item for name, item in names.items() if item.__module__.startswith("thinkrl.")}


def _config() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "[Configs](../configs.md) says how to write and override them. There are further pages for "
        "the keys of [algorithms](algorithms.md), of [rewards and environments](rewards.md) and of "
        "[searches and step scorers](reasoning.md). A file may also name one that it `extends`."
    )
    yield re.sub(
        r"^\| (`(\w+)`)",
        lambda key: f"| [{key[1]}](config.md#{key[2]})" if _is_section(key[2]) else key[0],
        key_table(keys_of(Config)),
        flags=re.MULTILINE,
    )
    tables = KeyTables()
    yield from _subsections(Config, "", {AlgorithmConfig: "algorithm"}, tables)
    yield "## `server`"
    yield "Only `thinkrl eval` reads it, [in place of `model`](../evaluation.md)."
    yield tables("server", keys_of(ChatConfig))


def _is_section(name: str) -> bool:
    return bool(sections_in(Config.model_fields[name].annotation))


def _subsections(
    settings: type[BaseModel], prefix: str, shown: dict[type, str], tables: KeyTables
) -> Iterator[str]:
    for name, field in settings.model_fields.items():
        for section in dict.fromkeys(sections_in(field.annotation)):
            path, keys = prefix + name, keys_of(section)
            if not any(key.meaning for key in keys.values()):
                continue
            yield f"{'###' if prefix else '##'} `{path}`"
            if section is AlgorithmConfig:
                yield "See [Algorithm keys](algorithms.md)."
            elif section in shown:
                yield f"It has the keys of `{shown[section]}`."
            else:
                shown[section] = path
                about = summary(section).removeprefix(f"`{path}`: ")
                yield from (about[0].upper() + about[1:], tables(path, keys))
                yield from _subsections(section, f"{path}.", shown, tables)


def _algorithms() -> Iterator[str]:
    shared, gradient = keys_of(AlgorithmConfig), keys_of(PolicyGradientConfig)
    yield "# Algorithm keys"
    yield "They go under `algorithm`. [Algorithms](../algorithms/index.md) helps to choose."
    yield "## Every algorithm"
    yield key_table(
        {"name": shared["name"]._replace(default="required"), **_without(shared, "name")}
    )
    yield "## Every policy gradient"
    yield "[Policy gradients](../algorithms/policy_gradient.md) has the formulas."
    yield key_table(_changed(gradient, shared))
    yield "## Each algorithm"
    shown: dict[type, str] = {}
    nested, tables = [], KeyTables()
    for name, algorithm in built_in(registry.ALGORITHM_REGISTRY).items():
        settings = algorithm.config_class
        is_gradient = issubclass(settings, PolicyGradientConfig)
        yield f"### `{name}`"
        yield summary(algorithm) + " It takes the keys of every policy gradient." * is_gradient
        base = gradient if is_gradient else shared
        changed = _changed(keys_of(settings), base)
        if defaults := [f"`{k}: {v.default[1:]}" for k, v in changed.items() if k in base]:
            yield f"Its own defaults: {', '.join(defaults)}."
        if further := _without(changed, *base):
            yield tables(name, further)
        nested += _subsections(settings, "algorithm.", shown, tables) if name == "sft" else ()
    yield from nested


def _changed(keys: dict[str, Key], base: dict[str, Key]) -> dict[str, Key]:
    return {name: key for name, key in keys.items() if key != base.get(name)}


def _without(keys: dict[str, Key], *names: str) -> dict[str, Key]:
    return {name: key for name, key in keys.items() if name not in names}


def _components(title: str, about: str, names: registry.Registry) -> Iterator[str]:
    yield from (f"## {title}", about)
    tables = KeyTables()
    for name, component in built_in(names).items():
        is_settings = isinstance(component, type) and issubclass(component, BaseModel)
        keys = keys_of(component) if is_settings else options_of(component, [ChatConfig])
        keys = _without(keys, "name")
        yield from (f"### `{name}`", summary(component))
        yield tables(name, keys).replace("`SandboxConfig`", "[the sandbox](rewards.md#the-sandbox)")


def _rewards() -> Iterator[str]:
    yield "# Reward and environment keys"
    about = "An entry of `rewards` takes these beside [its own keys](config.md#rewards)."
    yield from _components("Rewards", about, registry.REWARD_REGISTRY)
    about = "They go under `rollout.environment`. See [Agents](../agents.md)."
    yield from _components("Environments", about, registry.ENVIRONMENT_REGISTRY)
    yield "## The sandbox"
    yield "They go under `sandbox`. [Code rewards](../code.md#limits) says what is not held."
    yield key_table(keys_of(SandboxConfig))


def _reasoning() -> Iterator[str]:
    yield "# Search and step scorer keys"
    yield "Each section has a `name`, and the keys of that name. See [Reasoning](../reasoning.md)."
    for title, about, names in (
        ("Searches", "`search`, for `thinkrl reason`", registry.SEARCH_REGISTRY),
        ("Labellers", "`labelling`, for `thinkrl label-steps`", registry.LABELLER_REGISTRY),
        ("Problems", "`problem`, for both commands", registry.PROBLEM_REGISTRY),
        ("Step scorers", "`step_scorer`, for searches and training", registry.STEP_SCORER_REGISTRY),
    ):
        yield from _components(title, f"The section is {about}.", names)


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`KEY=VALUE` is an [override](../configs.md#overrides). The exit status is 0 when done, 2 "
        "for a fault in the input, and 1 for anything else. `python -m thinkrl` is the same "
        "program. All but `serve`, `list` and `init` are also [Python functions](../api.md)."
    )
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        flags = [p for p in command.params if p.param_type_name == "option"]
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        usage = [f"{p.opts[0]} {p.name.upper()}" for p in flags if p.required]
        usage += ["[FLAGS]"] * any(not p.required for p in flags)
        usage += map(_argument_name, arguments)
        yield f"## `thinkrl {name}`"
        yield _with_code(" ".join(command.help.split()))
        yield f"```text\n{' '.join(['thinkrl', name, *usage])}\n```"
        if command.params:
            yield table(("Argument", "Default", "Meaning"), map(_parameter, [*flags, *arguments]))


def _with_code(help_text: str) -> str:
    """Mark the flags, keys and overrides in text that was written for a terminal."""
    code = r"`[^`]+`|(--[\w-]+|\w[\w.]*=\w+|(?:data|rollout|train)(?:\.\w+)+)"
    return re.sub(code, lambda match: f"`{match[1]}`" if match[1] else match[0], help_text)


def _argument_name(argument: Any) -> str:
    name = argument.metavar or argument.name.upper()
    return (name if argument.required else f"[{name}]") + "..." * (argument.nargs < 0)


def _parameter(parameter: Any) -> tuple[str, str, str]:
    is_flag, default = parameter.param_type_name == "option", parameter.default
    names = parameter.opts if is_flag else [_argument_name(parameter)]
    meaning = _with_code(parameter.help or "")
    if isinstance(default, Enum):
        meaning = f"One of {', '.join(map(describe_value, type(default)))}; {meaning}"
    shown = "" if default is None or default is False else describe_value(default)
    return ", ".join(f"`{n}`" for n in names), "required" if parameter.required else shown, meaning
