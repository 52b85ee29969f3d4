"""Reading configs: YAML files, `extends`, and dotted overrides."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from thinkrl.config.stored import as_read_from
from thinkrl.config.yaml_text import parse_yaml
from thinkrl.utils import limits
from thinkrl.utils.errors import InputError, suggest
from thinkrl.utils.secrets import find_secrets
from thinkrl.utils.text_files import open_text

if TYPE_CHECKING:
    from thinkrl.config.settings import Settings

ConfigSource: TypeAlias = "str | Path | Mapping[str, Any] | Settings"
Overrides = Sequence[str] | Mapping[str, Any]

# The key that a section's plain text stands for.
_SHORT_FORMS = {
    **dict.fromkeys(
        ("model", "teacher", "algorithm", "step_scorer", "rollout.environment"), "name"
    ),
    **dict.fromkeys(("optimizer", "rollout.method", "rollout.agent"), "name"),
    **dict.fromkeys(("data.train", "data.eval"), "path"),
}


def read_config(source: Any, overrides: Overrides = ()) -> dict[str, Any]:
    """Return a config as a plain dict, with `extends` and the overrides applied."""
    if isinstance(source, str | PathLike):
        values = _read_file(Path(source), ())
    elif isinstance(source, Mapping):
        values = _extend(dict(source), Path(), ())
    elif hasattr(source, "model_dump"):
        values = source.model_dump(exclude_unset=True)
    else:
        raise InputError(f"A config is a path, a dict or a Config, not {type(source).__name__}.")
    if values.get("library_versions") and isinstance(values.get("data"), dict):
        # A run that began before the key existed chose its held-out rows without those columns.
        values["data"] = {"context": [], **values["data"]}
    return with_overrides(values, overrides)


def with_overrides(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Return a config that has been read, with changes. The one given is left as it is."""
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    for key, value in pairs:
        if key.count(".") >= limits.MAX_NESTING:
            raise InputError(f"{key:.40}... is past the limit of {limits.MAX_NESTING} levels.")
        values = _with_value(values, key.split("."), value, key)
        if key.startswith("train.") and value is not None:
            values = _with_one_length(values, [key.removeprefix("train.")])
    return values


def shipped_configs() -> dict[str, Path]:
    """Return the configs that come with ThinkRL: `grpo` for `algos/grpo.yaml`, else by path."""
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package, and a checkout beside it.
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {
        path.relative_to(root).with_suffix("").as_posix().removeprefix("algos/"): path
        for path in sorted(root.rglob("*.yaml"))
    }


def copy_shipped_config(name: str, folder: Path) -> Path:
    """Write a shipped config into `folder`, unless a file of that name is there."""
    shipped = shipped_configs()
    name = name.removesuffix(".yaml")
    if name not in shipped:
        raise InputError(f"There is no shipped config named '{name}'. {suggest(name, shipped)}")
    target = folder / shipped[name].name
    try:
        with target.open("xb") as file:
            file.write(shipped[name].read_bytes())
    except FileExistsError:
        raise InputError(f"{target} exists already. Move it away first.") from None
    return target


def _read_file(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    path = path.expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no config file {path.absolute()}. Check the path, "
            "or write a config to start from with: thinkrl init grpo"
        )
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, by way of {children[-1]}. Remove one 'extends'.")
    if len(children) >= limits.MAX_EXTENDS:
        raise InputError(
            f"{children[0]}: its chain of 'extends' is past the limit of {limits.MAX_EXTENDS} "
            "files. Merge some of them."
        )
    with open_text(path) as file:
        text = file.read(limits.MAX_CONFIG_SIZE + 1)
    values = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold sections such as 'model:' and 'algorithm:'.")
    return _extend(as_read_from(path, values), path.parent, (*children, path.resolve()))


def _extend(values: dict[str, Any], folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    parent = values.pop("extends", None)
    if parent is None:
        return values
    if not isinstance(parent, str | PathLike):
        raise InputError(f"'extends' names one file or shipped config, but is {parent!r}.")
    path = shipped_configs().get(str(parent), folder / Path(parent).expanduser())
    own = values["train"] if isinstance(values.get("train"), Mapping) else {}
    named = [key for key, value in own.items() if value is not None]
    return _with_one_length(_merge(_read_file(path, children), values), named)


def _with_one_length(values: dict[str, Any], latest: Sequence[str]) -> dict[str, Any]:
    """Of `train.steps` and `train.epochs`, the one that was set last replaces the other."""
    if len(replaced := {"steps", "epochs"}.difference(latest)) != 1:
        return values
    return {**values, "train": {k: v for k, v in values["train"].items() if k not in replaced}}


def _merge(base: Any, changes: Any, path: tuple[Any, ...] = ()) -> Any:
    if isinstance(base, str) and (short := _SHORT_FORMS.get(".".join(map(str, path)))):
        base = {short: base}
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _merge(base.get(key), v, (*path, key)) for key, v in changes.items()}}


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise InputError(f"'{override}' is not an override. Write it like train.steps=5.")
    if not text.startswith(("[", "{", "'", '"')) and re.search(r"(^|\s)#|:(\s|$)|\n", text):
        # A sentence, in which YAML would see a comment or a key, or fold a line break away.
        return key, text
    shown = key if any(find_secrets(text, key)) else override
    try:
        return key, parse_yaml(text, f"The override {shown:.80}")
    except InputError as error:
        raise InputError(f"""{error} To give text, quote it twice: {key}="'TEXT'".""") from error


def _with_value(node: Any, path: Sequence[str], value: Any, key: str, parent: str = "") -> Any:
    """Return a copy of `node` in which `path` leads to `value`."""
    if not path:
        return value
    head, *rest = path
    if isinstance(node, list | tuple):
        if not head.isdecimal() or int(head) >= len(node):
            raise InputError(f"{key}: '{parent}' is a list of {len(node)}, numbered from 0.")
        items = list(node)
        items[int(head)] = _with_value(items[int(head)], rest, value, key, head)
        return items
    if node is None:
        node = {}
    elif not isinstance(node, Mapping):
        # A section in its short form, such as `train: rows.jsonl` or `algorithm: grpo`.
        is_patience = parent == "early_stopping"
        short = "patience" if is_patience else "path" if key.startswith("data.") else "name"
        node = {} if isinstance(node, bool) else {short: node}
    return {**node, head: _with_value(node.get(head), rest, value, key, head)}
