"""What an export takes from the run that trained its model."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from thinkrl.config.run_layout import CHECKPOINTS, EVAL_SAMPLES, METRICS, SAMPLES, SYSTEM_MESSAGE
from thinkrl.config.runs import is_run, run_of_model, stored_config
from thinkrl.data.config import DataConfig
from thinkrl.models.loading.fingerprint import local_folder
from thinkrl.models.loading.pretrained_config import ADAPTER_CONFIG, read_adapter_config
from thinkrl.utils.jsonl import Line, read_jsonl

_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class RunHistory:
    """A run, up to the step of the weights that are exported.

    Attributes:
        folder: The run folder.
        config: Its stored config, as a plain dict. Its code need not be at hand.
        named_step: The step in the name of the checkpoint or the earlier model, if it is one.
    """

    folder: Path
    config: dict[str, Any]
    named_step: int | None

    @classmethod
    def of(cls, weights: Path) -> "RunHistory | None":
        """Return that of a saved model or a checkpoint, if it lies in its run folder."""
        weights = weights.resolve()
        is_checkpoint = weights.parent.name == CHECKPOINTS and is_run(weights.parents[1])
        run = weights.parents[1] if is_checkpoint else run_of_model(weights)
        if run is None or "algorithm" not in (config := stored_config(run)):
            return None
        step = re.search(r"step-(\d+)", weights.name)
        return cls(run, config, int(step[1]) if step else None)

    @cached_property
    def data(self) -> DataConfig:
        """How its rows became prompts."""
        return DataConfig.parse(self.config.get("data", {}), "data")

    @cached_property
    def step(self) -> int:
        """The steps that the weights have had."""
        return self.named_step or max((line["step"] for line in self._read(METRICS)), default=0)

    def metrics_at(self, step: int) -> Line:
        """Return all that was logged for a step."""
        return {
            k: v for line in self._read(METRICS) if line["step"] == step for k, v in line.items()
        }

    @property
    def num_held_out(self) -> int:
        """The completions of its evaluation, of which an offline run has none."""
        return sum(line["step"] == self.step for line in self._read(EVAL_SAMPLES))

    def samples(self, count: int) -> list[Line]:
        """Return held-out samples of the latest evaluation, or else the first trained ones."""
        last = max(
            (line["step"] for line in self._read(EVAL_SAMPLES) if line["step"] <= self.step),
            default=None,
        )
        held_out = (line for line in self._read(EVAL_SAMPLES) if line["step"] == last)
        return list(islice(self._read(SAMPLES) if last is None else held_out, count))

    @cached_property
    def system_prompt(self) -> str | None:
        """The system message that the training rows shared, or else the config's."""
        path = self.folder / SYSTEM_MESSAGE
        return path.read_bytes().decode() if path.is_file() else self.data.system_prompt

    @property
    def is_greedy(self) -> bool:
        """Whether its held-out figures are those of greedy completions."""
        return bool(self.config.get("rollout") and self.config.get("rewards"))

    @cached_property
    def base(self) -> str | None:
        """The model that it all began with, through any earlier runs. None for random weights."""
        model = self.config["model"]
        for _ in range(_LONGEST_CHAIN):
            name = str(model["name"])
            if model.get("from_scratch") is not None:
                return None
            if ((folder := Path(name).expanduser()) / ADAPTER_CONFIG).is_file():
                model = {"name": read_adapter_config(folder).get("base_model_name_or_path") or name}
            elif (run := run_of_model(name)) is not None:
                model = stored_config(run).get("model", model)
        return name

    @property
    def base_precision(self) -> str | None:
        """The dtype that the base's config states, if that is at hand."""
        if self.base is None:
            return "float32"
        if (folder := local_folder(self.base, self.config["model"].get("revision"))) is None:
            return None
        try:
            config = json.loads((folder / "config.json").read_bytes())
        except (OSError, ValueError):
            return None
        own = (config, config.get("text_config") or {})
        return next((c[k] for c in own for k in ("dtype", "torch_dtype") if c.get(k)), "float32")

    def _read(self, log: str) -> Iterator[Line]:
        if (self.folder / log).is_file():
            yield from filter(None, read_jsonl(self.folder / log))
