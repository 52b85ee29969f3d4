"""Making a run's adapter the one that its checkpoints hold.

What a `peft` section reaches by default depends on the release that began the run.
"""

import json
from contextlib import suppress
from pathlib import Path

from thinkrl.config.run_layout import CHECKPOINTS
from thinkrl.training.schema import Config


def with_saved_adapter(config: Config, run: Path) -> Config:
    """Return the config with its `peft` section fitted to the checkpoints in a run folder."""
    if config.peft is None:
        return config
    for index in sorted((run / CHECKPOINTS).glob("step-*/*.index.json"), reverse=True):
        # All hold the same tensors. A damaged one is reported when it is loaded.
        with suppress(OSError, ValueError, KeyError):
            tensors = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            own = (name for name in tensors if "/policy." in name)
            return config.model_copy(update={"peft": config.peft.for_checkpoint(own)})
    return config
