"""From a command's `--config`, `--model`, `--data` and overrides to one plain config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from thinkrl.config.files import ConfigSource, Overrides, read_config, with_overrides
from thinkrl.config.run_layout import CHECKPOINTS, CONFIG
from thinkrl.config.runs import is_run, run_of_model, stored_config
from thinkrl.utils.errors import InputError


def read_inputs(
    config: "ConfigSource | None",
    overrides: Overrides,
    *,
    model: Any = None,
    data: Any = None,
    train_data: Any = None,
) -> tuple[dict[str, Any], Any]:
    """Read a config or a run folder, which stands for the model that it trained and for its split.

    Args:
        config: As for `train`, or a run folder.
        overrides: As for `train`. They come after the flags.
        model: In place of the config's model.
        data: In place of `data.eval`.
        train_data: In place of `data.train`.

    Returns:
        The config, and the `model` section that it had before any flag or override.
    """
    values, run = _read_config_or_run(config)
    start = values.get("model")
    if run is not None:
        values["run"] = str(run)
    # A run's config names the model that it started from, and not the one that it made.
    if name := model or run:
        own = dict(name) if isinstance(name, Mapping) else {"name": name}
        values = _with_model(values, _as_text(own.pop("name", None)))
        values["model"] |= own
    flags = {"data.eval": _as_text(data), "data.train": _as_text(train_data)}
    flagged = with_overrides(
        values, {key: value for key, value in flags.items() if value is not None}
    )
    result = with_overrides(flagged, overrides)
    if flags["data.eval"] is not None or _eval_path(result) not in ("auto", _eval_path(values)):
        # The config's limit was meant for its own rows.
        if isinstance(section := flagged.get("data"), Mapping):
            flagged["data"] = {k: v for k, v in section.items() if k != "eval_rows"}
        result = with_overrides(flagged, overrides)
    return result, start


def read_for_training(
    config: "ConfigSource | None", overrides: Overrides, resume: bool | str | Path
) -> dict[str, Any]:
    """Read the config of `train`. A run folder, in its place or as `resume`, stands for its own."""
    run = None if isinstance(resume, bool) else Path(resume).expanduser()
    if run is not None and run.parent.name == CHECKPOINTS:
        raise InputError(f"A run resumes from its newest checkpoint, so name {run.parents[1]}.")
    if run is not None and not (run.is_dir() and is_run(run)):
        raise InputError(f"There is no run to resume in {run}. Name the train.output_dir of one.")
    if config is None and run is None:
        raise InputError("Name a config with --config, or a run to go on with: --resume RUN.")
    values, _ = _read_config_or_run(run if config is None else config)
    return with_overrides(
        with_overrides(values, {"train.output_dir": str(run)} if run else {}), overrides
    )


def _read_config_or_run(config: "ConfigSource | None") -> tuple[dict[str, Any], Path | None]:
    if not isinstance(config, str | Path):
        return read_config(config or {}), None
    path = Path(config).expanduser()
    file = path / CONFIG if path.is_dir() else path
    if path.is_dir() and is_run(path) and not file.is_file():
        raise InputError(
            f"The run {path} lacks its {CONFIG}. Restore that, or name the config that it was "
            f"trained with, and add --model {path}."
        )
    values = read_config(file)
    return values, file.parent if "library_versions" in values and is_run(file.parent) else None


def _as_text(value: Any) -> Any:
    """Return a path as text, and an object as it is."""
    return str(value) or None if isinstance(value, str | Path) else value


def _with_model(values: dict[str, Any], name: Any) -> dict[str, Any]:
    section = values.get("model")
    is_same = isinstance(section, Mapping) and str(section.get("name")) == name
    changed = with_overrides(values, {"model.name": name})
    changed["model"].pop("from_scratch", None)  # It describes where training started.
    if not is_same:
        # A revision is of one model. That of a run is the one that its adapter needs as a base.
        changed["model"].pop("tokenizer", None)
        run = run_of_model(name) if isinstance(name, str) else None
        changed["model"]["revision"] = run and stored_config(run).get("model", {}).get("revision")
    return changed


def _eval_path(values: Mapping[str, Any]) -> Any:
    data = values.get("data")
    source = data.get("eval", "auto") if isinstance(data, Mapping) else "auto"
    path = source.get("path") if isinstance(source, Mapping) else source
    return path if isinstance(path, str | Path | None) else id(path)
