"""The model card of an export. It names no folder of this machine, and holds no row."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, constants

from thinkrl.config.run_layout import INPUTS, MODEL
from thinkrl.data.config import BUILTIN_PREFIX, DataSource
from thinkrl.training.exporting.history import RunHistory
from thinkrl.utils.secrets import without_keys

_FIGURE = re.compile(
    r"eval/((sources/[^/]+/)?(reward|teacher_kl|loss|accuracy|truncated)|reward/.+/mean)"
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def model_card(
    history: RunHistory, name: str, precision: str, *, is_language: bool, has_defaults: bool
) -> str:
    """Return the text of `README.md`.

    Args:
        history: The run.
        name: The model's hub id, or its folder's name.
        precision: A sentence on the weights' dtype, and what rounding to it has cost.
        is_language: Whether it generates text.
        has_defaults: Whether its chat template holds the run's system message and the like.
    """
    config, base = history.config, history.base
    sources = history.data.train_sources
    algorithm = _short(config["algorithm"]["name"])
    header = ModelCardData(
        base_model=base if base and _is_on_the_hub(base) else None,
        datasets=[source.path for source in sources if _is_on_the_hub(source.path)] or None,
        library_name="transformers",
        pipeline_tag="text-generation" if is_language else "text-classification",
        tags=["thinkrl", algorithm],
    )
    start = _code(_short(base)) if base else "A model from random weights"
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_code(name)}",
        f"{start}, trained with {_code(algorithm)} by ThinkRL for {history.step:,} steps.",
        "## Training",
        _table(("Setting", "Value"), list(_settings(history))),
        *_figures(history),
        "## Weights",
        precision,
        *(_usage(history, name, has_defaults) if is_language else ()),
    ]
    return without_keys("\n\n".join(parts) + "\n")


def _settings(history: RunHistory) -> Iterator[tuple[str, str]]:
    config = history.config
    start = Path(str(config["model"]["name"]))
    if str(start) != history.base and not config["model"].get("from_scratch"):
        yield (
            "Started from",
            _code(start.parent.name if start.name == MODEL else _short(str(start))),
        )
    yield "Data", ", ".join(map(_source, history.data.train_sources))
    if rewards := config.get("rewards"):
        yield (
            "Rewards",
            ", ".join(
                f"{_code(r.get('label') or _short(r['name']))} x {r['weight']:g}" for r in rewards
            ),
        )
    if teacher := config.get("teacher"):
        unnamed = "on a server" if teacher["server"] else "itself, with a hint"
        yield "Teacher", _code(_short(teacher["name"])) if teacher["name"] else unnamed
    if peft := config.get("peft"):
        yield "Adapter", f"{peft['method']}, merged"
    yield "Learning rate", f"{config['algorithm']['learning_rate']:g}"
    if rollout := config.get("rollout"):
        sizes = (
            f"{rollout['prompts_per_step']} prompts x {rollout['samples_per_prompt']} completions"
        )
        yield "A step", f"{sizes}, at temperature {rollout['temperature']:g}"
    yield "Seed", str(config["train"]["seed"])
    yield "Versions", ", ".join(f"{k} {v}" for k, v in config.get("library_versions", {}).items())


def _figures(history: RunHistory) -> list[str]:
    before, after = history.metrics_at(0), history.metrics_at(history.step)
    rows = [
        (_code(name.removeprefix("eval/")), _figure(before, name), _figure(after, name))
        for name in after
        if _FIGURE.fullmatch(name)
    ]
    if not rows:
        return ["## Held-out figures", "These weights were not evaluated."]
    on_rows = f", on {count:,} prompts" if (count := history.num_held_out) else ""
    note = f"They were measured in the run{on_rows}, before any rounding of the weights."
    if "eval/reward" in after:
        note += " A reward is that of greedy completions. After ± is a standard error."
    return ["## Held-out figures", _table(("Metric", "Before", "After"), rows), note]


def _usage(history: RunHistory, name: str, has_defaults: bool) -> Iterator[str]:
    data, rollout = history.data, history.config.get("rollout", {})
    yield "## How to prompt it"
    is_text = data.chat is False
    yield (
        "It continues plain text, so use no chat template."
        if is_text
        else "Send the question as a user's message."
    )
    added = "The chat template adds" if has_defaults else "Also send"
    if history.system_prompt:
        yield from (
            f"{added} this system message, if there is no other:",
            _block(history.system_prompt),
        )
    if data.examples:
        shown = json.dumps(
            [shot.model_dump() for shot in data.examples], indent=2, ensure_ascii=False
        )
        yield from (f"{added} these examples:", _block(shown))
    if data.chat_template_options:
        yield f"{added} the options {_code(json.dumps(data.chat_template_options))}."
    if data.prompt_template:
        yield from ("Write the question in this form:", _block(data.prompt_template))
    if stop := rollout.get("stop"):
        yield f"Pass the stop strings {_code(json.dumps(stop))}."
    if rollout.get("environment") or rollout.get("agent"):
        yield "It was trained over several turns, so give it the same tools and replies."
    if history.is_greedy:
        yield "It was evaluated greedily, so ask a server for a temperature of 0."
    question = '"..."' if is_text else '[{"role": "user", "content": "..."}]'
    yield _block(
        "from transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", {json.dumps(name)})\n'
        f"print(generate({question}))",
        "python",
    )


def _source(source: DataSource) -> str:
    if _is_on_the_hub(source.path) or not (source.name or INPUTS in Path(source.path).parts):
        label = _code(_short(source.path))
    else:
        label = _code(source.name) if source.name else "rows passed from Python"
    return label + (f" x {source.weight:g}" if source.weight else "")


def _is_on_the_hub(name: str) -> bool:
    """A folder's name may look like a hub id, so it must also have been downloaded."""
    cached = (f"{kind}--{name.replace('/', '--')}" for kind in ("models", "datasets"))
    is_id = _HUB_ID.fullmatch(name) and not Path(name).exists()
    return bool(is_id) and any(Path(constants.HF_HUB_CACHE, own).is_dir() for own in cached)


def _short(name: str) -> str:
    """Leave out the folders of a path, and the module of an import path."""
    if _is_on_the_hub(name) or name.startswith(BUILTIN_PREFIX):
        return name
    return Path(name.rpartition(":")[2]).name


def _figure(metrics: dict[str, Any], name: str) -> str:
    value, error = metrics.get(name), metrics.get(f"{name}_stderr")
    return "" if value is None else f"{value:.3f}" + ("" if error is None else f" ± {error:.3f}")


def _table(heads: tuple[str, ...], rows: list[Any]) -> str:
    cells = [
        [cell.replace("|", r"\|") for cell in row] for row in (heads, ["---"] * len(heads), *rows)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    """Users' text is only ever code in the card, so it cannot be taken for markup."""
    text, fence = " ".join(text.split()), _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(text: str, language: str = "text") -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
