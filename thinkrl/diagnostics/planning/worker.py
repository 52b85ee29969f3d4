"""The process in which a plan is simulated. It reads a request, and writes the answer to a file."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from thinkrl.config.files import read_config
from thinkrl.diagnostics.planning.alternatives import Overrides, find_alternatives
from thinkrl.diagnostics.planning.rehearsal import rehearse
from thinkrl.diagnostics.planning.result import Hardware, Usage
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError, ThinkRLError


def answer(request: dict[str, Any]) -> list[Usage]:
    """Return what the config needs, and then any alternatives."""
    hardware, prompt_length = Hardware(*request["hardware"]), request["prompt_length"]
    config = Config.from_mapping(request["config"])

    def attempt(overrides: Overrides) -> Usage | None:
        try:
            changed = Config.from_mapping(read_config(request["config"], overrides))
            usage = rehearse(changed, hardware, prompt_length, overrides)
        except InputError:
            return None
        return usage if usage.fits else None

    usage = rehearse(config, hardware, prompt_length)
    return [usage, *(() if usage.fits else find_alternatives(config, hardware.gpus, attempt))]


if __name__ == "__main__":
    # The few real values are small, and threads would only wait for each other.
    torch.set_num_threads(1)
    try:
        reply: Any = [asdict(usage) for usage in answer(json.load(sys.stdin))]
    except ThinkRLError as error:
        reply = str(error)
    Path(sys.argv[1]).write_text(json.dumps(reply), encoding="utf-8")
