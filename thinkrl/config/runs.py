"""Telling a run folder from a config or a model, also when some of its files are missing."""

from pathlib import Path
from typing import Any

from thinkrl.config.files import read_config
from thinkrl.config.run_layout import CHECKPOINTS, CONFIG, LOGS, MODEL, SPLIT
from thinkrl.utils.errors import InputError

_MODEL_FILES = ("config.json", "adapter_config.json")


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


def check_saved_model(folder: Path) -> None:
    """Raise an `InputError` if a run's saved model lacks a part that every such model has."""
    # Without its files, a tokenizer may load all the same, with other tokens or none.
    parts = {
        _MODEL_FILES[0]: _MODEL_FILES,
        "safetensors weights": ("*.safetensors",),
        "tokenizer_config.json": ("tokenizer_config.json",),
        "tokenizer.json": ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "*.py"),
    }
    for part, patterns in parts.items():
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            raise InputError(
                f"{folder} lacks its {part}. Restore that, or write the model again with: "
                f"thinkrl export {folder.parent / CHECKPOINTS / 'step-N'} --out DIR"
            )
