"""All that the page shows of each run."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkrl.config.files import read_config
from thinkrl.config.run_layout import CONFIG, LOGS, METRICS, MODEL
from thinkrl.diagnostics.diagnosis import Diagnosis
from thinkrl.diagnostics.report.gain import Scores, held_out_gain, oriented, paired_change
from thinkrl.diagnostics.report.history import History
from thinkrl.diagnostics.report.logs import Log
from thinkrl.diagnostics.report.samples import choose_samples
from thinkrl.diagnostics.report.truncation import fit
from thinkrl.utils.errors import InputError
from thinkrl.utils.secrets import hide_secrets

_MAX_RUNS = 24
# Bytes of the page, which the runs share.
_CURVES, _SAMPLES, _EVAL_SAMPLES, _SETTINGS = 3_000_000, 3_500_000, 1_800_000, 600_000
_SECRET = re.compile(
    r"((api|access|secret|private)[_-]?keys?|secret|password|authorization"
    r"|(\.|(access|auth|api|hf|bearer)[_-]?)token)$",
    re.IGNORECASE,
)


def describe_runs(folders: Sequence[Path]) -> list[dict[str, Any]]:
    """Return the page's data. Later runs are compared with the first, if they are scored alike."""
    if not 1 <= len(folders) <= _MAX_RUNS:
        raise InputError(f"A report shows 1 to {_MAX_RUNS} runs, and {len(folders)} were given.")
    for folder in folders:
        _check_is_run(folder)
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    runs: list[dict[str, Any]] = []
    baseline: tuple[Any, Scores] | None = None
    for path, name in zip(paths, _names(paths), strict=True):
        run, rewards, scores = _describe(path, len(paths))
        if baseline is None:
            baseline = rewards, scores
        elif rewards == baseline[0]:
            metric = (run["gain"] or {}).get("metric", "")
            run["against_first"] = oriented(paired_change(baseline[1], scores), metric)
        runs.append({"name": name, **run})
    return runs


def _describe(folder: Path, num_runs: int) -> tuple[dict[str, Any], Any, Scores]:
    notes = []
    try:
        config = read_config(folder / CONFIG)
    except InputError:
        config = {}
        notes.append(f"{CONFIG} is missing or cannot be read.")
    # The metrics are opened first: a live run logs a step's samples before them.
    logs = [Log(folder / name) for name in LOGS]
    metrics, samples, eval_samples = logs
    history = History(metrics)
    findings = Diagnosis(config, history.read()).findings
    curves, stride = history.curves(_CURVES // num_runs)
    gain, scores = held_out_gain(history.evaluations, Log(eval_samples.path))
    settings = fit([list(pair) for pair in _flatten(hide_secrets(config))], _SETTINGS // num_runs)
    run: dict[str, Any] = {
        "last_step": history.last_step,
        "has_model": (folder / MODEL).is_dir(),
        "gain": gain,
        "findings": [
            {"name": found.name, "step": found.step, "message": fit(found.message, 2000)}
            for found in findings
        ],
        "curves": curves,
        "stride": stride,
        "seconds": history.seconds(),
        "settings": [pair for pair in settings if isinstance(pair, list)],
        "samples": choose_samples(samples, _SAMPLES // num_runs, [f.step for f in findings]),
        "eval_samples": choose_samples(eval_samples, _EVAL_SAMPLES // num_runs),
    }
    if run["settings"] != settings:
        notes.append(f"Some settings are left out for their size. They are in {CONFIG}.")
    if history.is_missing_metrics:
        notes.append(f"Some metrics are left out for lack of room. They are in {METRICS}.")
    notes += [
        f"Damaged lines of {log.path.name} were skipped: {log.num_damaged:,}."
        for log in logs
        if log.num_damaged
    ]
    return run | {"notes": notes}, config.get("rewards") or config.get("teacher"), scores


def _check_is_run(folder: Path) -> None:
    if (folder / METRICS).is_file():
        return
    if (folder / CONFIG).is_file() and "library_versions" in read_config(folder / CONFIG):
        return
    cause = f"it has no {METRICS}" if folder.is_dir() else "there is no such folder"
    near = [*sorted(folder.glob(f"*/{METRICS}")), *folder.parent.glob(METRICS)]
    fix = f"Did you mean {near[0].parent}?" if near else "Name the train.output_dir of a run."
    raise InputError(f"{folder} is not a training run: {cause}. {fix}")


def _names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest ends of the paths that tell them apart."""
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(paths):
        length += 1
    return [str(Path(*path.parts[-length:])) for path in paths]


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the settings by their dotted keys. A report is passed around, so it holds no secret."""
    if value is not None and _SECRET.search(key):
        value = "[hidden]"
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and (value or not key):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, str):
        yield key, value
    else:
        yield key, json.dumps(value, ensure_ascii=False, default=str)
