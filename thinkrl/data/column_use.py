"""Saying which of a row's columns reach the model, and as what."""

from typing import Any

from thinkrl.data.config import DataConfig, DataSource
from thinkrl.data.readers.layouts import SOURCES, plain_name
from thinkrl.data.readers.sources import read_rows, with_own_columns
from thinkrl.data.rendering import Renderer
from thinkrl.utils.errors import InputError

_NUM_ROWS = 100


def describe_columns(config: DataConfig, renderer: Renderer[Any]) -> str:
    """Return, for the first rows of `data.train`, which columns became what, and which nothing."""
    described = ((own.name, _describe(own, config, renderer)) for own in config.train_sources)
    return "\n".join(f"{name}: {text}" if name else text for name, text in described)


def _describe(source: DataSource, config: DataConfig, renderer: Renderer[Any]) -> str:
    source = source.model_copy(update={"limit": min(_NUM_ROWS, source.limit or _NUM_ROWS)})
    renames = {**source.columns, **config.columns}
    own: dict[str, None] = {}
    parts: dict[str, dict[str, None]] = {}
    for row in read_rows(
        source, "train", streaming=config.streaming, as_saved=True, on_broken=lambda _: None
    ):
        try:
            columns = renderer.renamed(with_own_columns(row, source)).columns
            found = renderer.sources(columns)
        except InputError:
            continue
        own |= dict.fromkeys(row.columns)
        for part, names in found.items():
            saved = (s for name in names for s in _as_saved(renames.get(name) or name, row.columns))
            parts[part] = parts.get(part, {}) | dict.fromkeys(saved)
    used = {name for names in parts.values() for name in names}
    lines = [f"The {part} comes from {_listed(names)}." for part, names in parts.items() if names]
    if unused := [name for name in own if name not in used]:
        rest = "Unused columns" if "completion" in parts else "Columns that only rewards can use"
        lines.append(f"{rest}: {_listed(unused)}.")
    return " ".join(lines)


def _as_saved(name: str, saved: Any) -> list[str]:
    """Return the row's own columns from which the one with a usual name was made."""
    if own := [key for key in saved if name in (key, plain_name(str(key)))]:
        logged = [key for key in ("choices", "response") if isinstance(saved.get(key), dict | list)]
        return own[:1] + logged * (name == "messages")
    return [key for key in SOURCES.get(name, ()) if key in saved]


def _listed(names: Any) -> str:
    return ", ".join(map(repr, names))
