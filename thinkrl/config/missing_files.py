"""Finding the files that a run folder has lost. It needs no torch, as the report uses it too."""

import json
from contextlib import suppress
from itertools import islice
from pathlib import Path

from thinkrl.config.run_layout import (
    CHECKPOINTS,
    CONFIG,
    EVAL_SAMPLES,
    METRICS,
    MODEL,
    SAMPLES,
)

# A run that has logged such a metric has logged its samples before.
_LOGGED_WITH = {SAMPLES: b'"rollout/groups"', EVAL_SAMPLES: b'"eval/reward"'}


def missing_files(run: Path) -> list[str]:
    """Return the names of the files that the rest of a run folder shows it to have had."""
    expected = [CONFIG]
    if any((run / name).exists() for name in (CHECKPOINTS, MODEL)):
        expected.append(METRICS)
    with suppress(OSError), (run / METRICS).open("rb") as lines:
        start = b"".join(islice(lines, 2))
        expected += [log for log, metric in _LOGGED_WITH.items() if metric in start]
    if states := sorted((run / CHECKPOINTS).glob("step-*/state.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            expected += json.loads(states[-1].read_bytes())["state"]["records"]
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
    return [name for name in expected if not (folder / name).is_file()]
