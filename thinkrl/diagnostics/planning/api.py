"""Starting the simulation, in a process of its own."""

import inspect
import json
import os
import subprocess  # nosec B404
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter

from thinkrl.config.components import ComponentConfig
from thinkrl.config.settings import Settings
from thinkrl.diagnostics.planning.result import Hardware, Plan, Usage
from thinkrl.training.schema import Config, find_algorithm
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.host_memory import total_host_memory

_SECTIONS = {"model", "algorithm", "optimizer", "peft", "rollout", "teacher", "train"}
_LAUNCHERS_VARIABLES = ("ACCELERATE_", "WORLD_SIZE", "RANK", "LOCAL_RANK")


class _Options(Settings):
    gpus: NonNegativeInt
    gpu_memory: PositiveFloat | None
    prompt_length: PositiveInt | None


def make_plan(config: Config, **options: Any) -> Plan:
    """Do the work of `thinkrl.plan`."""
    asked = _Options.parse(options)
    if bool(asked.gpus) != (asked.gpu_memory is not None):
        raise InputError(
            "Give the size of each card, such as --gpu-memory 80. For a run on this machine's CPU, "
            "give --gpus 0 and no size."
        )
    memory = int(asked.gpu_memory * 2**30) if asked.gpu_memory else total_host_memory()
    hardware = Hardware(asked.gpus, memory)
    request = {"config": _what_takes_memory(config), "hardware": hardware}
    reply = _simulate({**request, "prompt_length": asked.prompt_length})
    usage, *alternatives = TypeAdapter(list[Usage]).validate_python(reply)
    return Plan(hardware.gpus, hardware.available, usage, tuple(alternatives))


def _simulate(request: dict[str, Any]) -> list[dict[str, Any]]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHERS_VARIABLES)}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    with TemporaryDirectory() as folder:
        path = Path(folder, "reply.json")
        done = subprocess.run(  # nosec B603
            [sys.executable, "-m", "thinkrl.diagnostics.planning.worker", path],
            input=json.dumps(request),
            env=environment,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if not path.exists():
            last_lines = "\n".join(done.stderr.splitlines()[-12:])
            advice = "On a card, thinkrl check measures its memory."
            raise ThinkRLError(f"This run could not be simulated. {advice}\n{last_lines}")
        reply: str | list[dict[str, Any]] = json.loads(path.read_bytes())
    if isinstance(reply, str):
        raise InputError(reply)
    return reply


def _what_takes_memory(config: Config) -> dict[str, Any]:
    """Return the config as JSON, without the data, and without code that only this process has."""
    values = config.model_dump(mode="json", include=_SECTIONS, exclude_unset=True, fallback=repr)
    values["algorithm"]["name"] = _importable_name(config.algorithm.name)
    for key in ("trackers", "epochs"):
        values.get("train", {}).pop(key, None)
    values["data"] = {"eval": None} if config.data.eval is None else {}
    for key in ("environment", "agent", "method", "max_turns", "deterministic"):
        values.get("rollout", {}).pop(key, None)
    if config.is_online:
        values["rewards"] = [_described(reward, "math") for reward in config.rewards]
    if config.step_scorer is not None:
        values["step_scorer"] = _described(config.step_scorer, "prm")
    return values


def _described(scorer: ComponentConfig, stand_in: str) -> Any:
    """Keep a scorer that loads a model here. Any other is never built, as it may do anything."""
    options = scorer.model_extra or {}
    is_local = "model" in options and not options.get("url")
    is_built_in = isinstance(scorer.name, str) and ":" not in scorer.name
    if is_local and is_built_in:
        return scorer.model_dump(mode="json", exclude_unset=True, fallback=repr)
    return stand_in


def _importable_name(name: str) -> str:
    """An algorithm that a script has registered is unknown to another process by that name."""
    kind = find_algorithm(name)
    if ":" in name or kind.__module__.startswith("thinkrl."):
        return name
    if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        raise InputError(
            f"plan runs in another process, which cannot find {name}. Put the class into a file of "
            "its own, and name it as FILE.py:CLASS."
        )
    return f"{inspect.getfile(kind)}:{kind.__qualname__}"
