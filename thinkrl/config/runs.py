"""What a run folder and a saved model must hold. It needs no torch, as the report uses it too."""

import json
from contextlib import suppress
from functools import reduce
from itertools import islice
from operator import getitem
from pathlib import Path
from typing import Any

from thinkrl.config.files import read_config
from thinkrl.config.run_layout import (
    CHECKPOINTS,
    CONFIG,
    EVAL_SAMPLES,
    LOGS,
    METRICS,
    MODEL,
    SAMPLES,
    SPLIT,
)
from thinkrl.utils.errors import InputError

_MODEL_FILES = ("config.json", "adapter_config.json")
_VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "*.py")
# A run that has logged such a metric has logged its samples before.
_LOGGED_WITH = {SAMPLES: b'"rollout/groups"', EVAL_SAMPLES: b'"eval/length"'}


def is_run(folder: Path) -> bool:
    """Return whether a folder is a run's, by any file that only a run writes."""
    if any((folder / name).is_file() for name in _MODEL_FILES):
        return False
    if any((folder / name).exists() for name in (SPLIT, *LOGS)):
        return True
    if (folder / CONFIG).is_file():
        return "library_versions" in read_config(folder / CONFIG)
    has_model = any((folder / MODEL / name).is_file() for name in _MODEL_FILES)
    return has_model or any((folder / CHECKPOINTS).glob("step-*"))


def run_of_model(name: str | Path) -> Path | None:
    """Return the run that a model's name stands for, or whose saved model it is."""
    path = Path(name).expanduser()
    if path.is_dir() and is_run(path):
        return path
    is_saved = path.is_dir() and (path.name == MODEL or path.name.startswith(f"{MODEL}-step-"))
    return path.parent if is_saved and is_run(path.parent) else None


def stored_config(run: Path) -> dict[str, Any]:
    """Return a run's config as a plain dict, which is empty if the file is missing."""
    return read_config(run / CONFIG) if (run / CONFIG).is_file() else {}


def model_folder(run: Path) -> Path:
    """Return the folder of the model that a run has trained, or say why there is none."""
    folder = run / MODEL
    if folder.is_dir():
        check_saved_model(folder)
        return folder
    if not any((run / CHECKPOINTS).glob("step-*")):
        raise InputError(
            f"{run} has not finished, or has lost files: it has neither {MODEL}/ nor a checkpoint. "
            "Restore them, or train it with: thinkrl train --resume"
        )
    raise InputError(
        f"{run} has not finished, or has lost its {MODEL}/. Write its newest checkpoint as a model "
        f"with `thinkrl export {run} --out DIR`, and name that with --model."
    )


def checkpoint_value(run: Path, file: str, *keys: str) -> Any:
    """Return a nested value from a JSON file of the newest checkpoint that has it, or None."""
    for path in sorted((run / CHECKPOINTS).glob(f"step-*/{file}"), reverse=True):
        # A damaged checkpoint is reported when it is loaded.
        with suppress(OSError, ValueError, KeyError, TypeError):
            return reduce(getitem, keys, json.loads(path.read_bytes()))
    return None


def missing_files(run: Path) -> list[str]:
    """Return the names of the files that the rest of a run folder shows it to have had."""
    expected = [CONFIG]
    if any((run / name).exists() for name in (CHECKPOINTS, MODEL)):
        expected.append(METRICS)
    with suppress(OSError), (run / METRICS).open("rb") as lines:
        start = b"".join(islice(lines, 2))
        expected += [log for log, metric in _LOGGED_WITH.items() if metric in start]
    expected += checkpoint_value(run, "state.json", "state", "records") or ()
    missing = [name for name in expected if not (run / name).is_file()]
    return missing + [f"{MODEL}/{name}" for name in missing_from_model(run / MODEL)]


def missing_from_model(folder: Path) -> list[str]:
    """Return what a saved model or adapter lacks in order to load. Nothing, if there is none."""
    if not folder.is_dir():
        return []
    prefix = "adapter_" if any(folder.glob("adapter_*")) else ""
    weights = {f"{prefix}model.safetensors"}
    with suppress(OSError, ValueError, KeyError):
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        weights = set(index["weight_map"].values())
    expected = [f"{prefix}config.json", *sorted(weights), "tokenizer_config.json"]
    # Without its files, a tokenizer may load all the same, with other tokens or none.
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        expected.append(_VOCABULARY_FILES[0])
    return [name for name in expected if not (folder / name).is_file()]


def check_saved_model(folder: Path) -> None:
    """Raise an `InputError` if a run's saved model lacks a file that it needs."""
    if missing := missing_from_model(folder):
        raise InputError(
            f"{folder} lacks its {', '.join(missing)}. Restore that, or write the model again "
            f"with: thinkrl export {folder.parent / CHECKPOINTS / 'step-N'} --out DIR"
        )
