"""The folder that a run writes: its config, its logs, its checkpoints and its model."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from thinkrl import __version__
from thinkrl.data.records import Episode
from thinkrl.training.checkpoints import Checkpoints
from thinkrl.training.config import Config
from thinkrl.training.config_files import read_config
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import flush_to_disk, write_atomically
from thinkrl.utils.logging import logger
from thinkrl.utils.ranks import ALONE, Ranks

METRICS, SAMPLES, EVAL_SAMPLES = "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"
_CONFIG, _LOCK = "config.yaml", ".lock"
_RESULTS = ("checkpoints", "model", "critic")
_RECORDS = (_CONFIG, METRICS, SAMPLES, EVAL_SAMPLES)

# A resumed run may change anything else, and is told what it changed. These decide what the saved
# weights, the reference and the position in the data mean.
_FIXED_ON_RESUME = (
    "model.name",
    "model.revision",
    "model.special_tokens",
    "peft",
    "algorithm.name",
    "algorithm.critic_model",
    "algorithm.share_trunk",
    "data.train",
    "data.shuffle",
    "data.streaming",
    "train.seed",
)


class RunFolder:
    """One run's files. `claim` is the way to get one. Only the main rank writes the logs."""

    def __init__(self, config: Config, ranks: Ranks = ALONE) -> None:
        self.ranks = ranks
        self.path = config.train.output_dir.expanduser()
        self.model_dir = self.path / "model"
        keep = config.train.keep_checkpoints
        self.checkpoints = Checkpoints(self.path / "checkpoints", keep, ranks)
        unread = None if config.is_online else {"rewards", "rollout", "step_scorer"}
        self.settings = config.model_dump(mode="json", exclude=unread, fallback=repr)
        libraries = {name: version(name) for name in ("torch", "transformers")}
        self.settings["library_versions"] = {"thinkrl": __version__, **libraries}

    @classmethod
    @contextmanager
    def claim(cls, config: Config, ranks: Ranks, *, resume: bool) -> Iterator["RunFolder"]:
        """Lock the folder for the block. A new run that fails before its first step leaves nothing.

        Raises:
            InputError: The folder holds another run, or none to resume, or is in use.
        """
        run, phase = cls(config, ranks), "opening the run folder"
        with ExitStack() as lock:
            ranks.on_main(lambda: lock.enter_context(run._locked(resume)), phase)
            if not all(ranks.on_each((run.path / _LOCK).exists, phase)):
                raise InputError(
                    f"train.output_dir: not every rank sees {run.path}, where each writes a part "
                    "of every checkpoint. Name a folder on a file system that the nodes share."
                )
            yield run

    def write_config(self) -> None:
        """Store the resolved config, which can be passed to `--config` as it is."""
        text = yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True)
        if self.ranks.is_main:
            write_atomically(self.path / _CONFIG, text)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append one line. JSON has no NaN, so a value that is not finite becomes null."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append(METRICS, [{"step": step, **finite}])

    def log_samples(self, log: str, step: int, groups: Sequence[Sequence[Episode]]) -> None:
        """Append a line for each episode to `SAMPLES` or `EVAL_SAMPLES`."""
        lines = (
            {
                "step": step,
                "group": group_id,
                "prompt": episode.task.row.columns["prompt"],
                "completion": episode.completion,
                "reward": episode.reward,
                "status": episode.status,
                "rewards": episode.rewards,
                **{k: v for k in ("outcomes", "notes", "failures") if (v := getattr(episode, k))},
                **({"turns": episode.turns} if len(episode.turns) > 1 else {}),
            }
            for group_id, group in enumerate(groups)
            for episode in group
        )
        self._append(log, lines)

    def read(self, log: str) -> Iterator[dict[str, Any]]:
        """Yield the whole lines of a log."""
        if (self.path / log).is_file():
            with (self.path / log).open("rb") as lines:
                yield from (json.loads(line) for line in lines if line.endswith(b"\n"))

    def log_sizes(self) -> dict[str, int]:
        """Make the logs durable, and return their lengths for a checkpoint."""
        for path in self._logs():
            flush_to_disk(path)
        return {path.name: path.stat().st_size for path in self._logs()}

    def rewind_logs(self, sizes: Mapping[str, int]) -> None:
        """Drop what was logged after a checkpoint, as those steps will run again."""
        for path in self._logs():
            os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))

    @contextmanager
    def _locked(self, resume: bool) -> Iterator[None]:
        if resume:
            self._check_resumable()
        existed = self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _LOCK)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it, or set train.output_dir."
            ) from None
        except OSError as error:
            raise InputError(
                f"train.output_dir: cannot write to {self.path} ({first_line(error)})."
            ) from error
        taken = [name for name in (*_RECORDS, *_RESULTS) if (self.path / name).exists()]
        try:
            if taken and not resume:
                raise InputError(
                    f"{self.path} has a {taken[0]}, and an earlier run is never overwritten. "
                    "Continue it with --resume, or start another with train.output_dir=FOLDER."
                )
            yield
        finally:
            is_worthless = not taken and not self._has_trained()
            lock.release()
            if is_worthless:
                for name in (*_RECORDS, _LOCK):
                    (self.path / name).unlink(missing_ok=True)
                if not existed:
                    shutil.rmtree(self.path, ignore_errors=True)

    def _has_trained(self) -> bool:
        has_results = any((self.path / name).exists() for name in _RESULTS)
        return has_results or any(line["step"] for line in self.read(METRICS))

    def _logs(self) -> list[Path]:
        paths = (self.path / name for name in (METRICS, SAMPLES, EVAL_SAMPLES))
        return [path for path in paths if self.ranks.is_main and path.is_file()]

    def _append(self, log: str, lines: Iterable[Mapping[str, Any]]) -> None:
        if not self.ranks.is_main:
            return
        with (self.path / log).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(x, ensure_ascii=False, default=str) + "\n" for x in lines)

    def _check_resumable(self) -> None:
        path = self.path / _CONFIG
        stored = read_config(path) if path.is_file() else {}
        if "library_versions" not in stored:
            raise InputError(
                f"There is no run to resume in {self.path}. "
                "Check train.output_dir, or leave out --resume to start one."
            )
        changes = {
            key: f"{key} was {before!r} and is now {after!r}"
            for key, before, after in _differences(stored, self.settings)
            if key != "train.output_dir"
        }
        if fixed := [text for key, text in changes.items() if key.startswith(_FIXED_ON_RESUME)]:
            raise InputError(
                f"Cannot resume {self.path}: {'; '.join(fixed)}. "
                f"Use --config {path}, or start a new run with train.output_dir=FOLDER."
            )
        if changes:
            logger.warning(f"Resuming with a changed config: {'; '.join(changes.values())}.")


def _differences(before: Any, after: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
        if before != after:
            yield key, before, after
        return
    # A key that only one side has is a setting of another release, unless users choose the keys.
    is_free_form = key in ("data.columns", "data.chat_template_options")
    for name in (
        before.keys() | after.keys() if is_free_form else filter(after.__contains__, before)
    ):
        yield from _differences(before.get(name), after.get(name), f"{key}.{name}".lstrip("."))
