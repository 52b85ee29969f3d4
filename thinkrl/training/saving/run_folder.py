"""The folder that a run writes: its config, its logs, its checkpoints and its model."""

import json
import math
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from thinkrl.config.run_layout import (
    CHECKPOINTS,
    CONFIG,
    FINGERPRINTS,
    LOGS,
    METRICS,
    MODEL,
    SPLIT,
    SYSTEM_MESSAGE,
    TEMPLATE,
)
from thinkrl.config.runs import missing_from_model
from thinkrl.config.stored import without_idle_correction
from thinkrl.config.yaml_text import dump_yaml
from thinkrl.data.records import Episode
from thinkrl.data.split_record import SplitRecord
from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.training.saving.checkpoints import Checkpoints
from thinkrl.training.saving.resuming import check_changes, detach_from_original
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError
from thinkrl.utils.files import explaining_writes, write_atomically
from thinkrl.utils.jsonl import Line, append_jsonl, read_jsonl, truncate_jsonl
from thinkrl.utils.logging import logger
from thinkrl.utils.output import LOCK, claim_output
from thinkrl.utils.secrets import hide_secrets, without_keys
from thinkrl.utils.version import __version__

_RESULTS = (CHECKPOINTS, MODEL, "critic")
_RECORDS = (CONFIG, FINGERPRINTS, TEMPLATE, SYSTEM_MESSAGE, SPLIT, *LOGS)
_LONGEST_COLUMN = 1000


class RunFolder:
    """One run's files. `claim` is the way to get one. Only the main rank writes the logs.

    Attributes:
        settings: The resolved config, without any key.
        finished_outputs: The folders that a resumed run had written at this very end already.
    """

    def __init__(self, config: Config, ranks: Ranks = ALONE) -> None:
        self.ranks = ranks
        self.path = config.train.output_dir.expanduser()
        self.model_dir = self.path / MODEL
        keep = config.train.keep_checkpoints
        self.checkpoints = Checkpoints(self.path / CHECKPOINTS, keep, ranks)
        unread = None if config.is_online else {"rewards", "rollout", "step_scorer"}
        settings = config.model_dump(mode="json", exclude=unread, fallback=repr)
        self.settings = without_idle_correction(hide_secrets(settings))
        self.finished_outputs: list[str] = []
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
            if not all(ranks.all_gather((run.path / LOCK).exists, phase)):
                raise InputError(
                    f"train.output_dir: not every rank sees {run.path}, where each writes a part "
                    "of every checkpoint. Name a folder on a file system that the nodes share."
                )
            yield run

    def write_records(
        self,
        split: SplitRecord,
        fingerprints: Mapping[str, Any],
        template: str | None,
        system: str | None,
    ) -> None:
        """Store the resolved config, which `--config` takes as it is, and what the run read.

        Args:
            split: Which rows are held out.
            fingerprints: The hashes of the run's inputs.
            template: A chat template that ThinkRL has supplied, for the export of a checkpoint.
            system: A system message that the training rows share, for an export.
        """
        texts = {
            SPLIT: split.to_json(),
            CONFIG: dump_yaml(self.settings),
            FINGERPRINTS: json.dumps(fingerprints, indent=2) + "\n",
            TEMPLATE: template,
            SYSTEM_MESSAGE: system,
        }
        for name, text in texts.items():
            if text is not None:
                self.write(partial(write_atomically, self.path / name, text), name)

    def write(self, work: Callable[[], object], name: str = "") -> None:
        """Have the main rank write the file `name`. A full disk is a `WriteError` on all ranks."""
        path = self.path / name
        self.ranks.on_main(explaining_writes(path)(work), f"writing to {path}")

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
                **({"images": [*map(str, episode.task.images)]} if episode.task.images else {}),
                "completion": episode.completion,
                "reward": episode.reward,
                "status": episode.status,
                **({"out_of_turns": True} if episode.out_of_turns else {}),
                "rewards": episode.rewards,
                **{k: v for k in ("outcomes", "notes") if (v := getattr(episode, k))},
                **({"failures": _masked(episode.failures)} if episode.failures else {}),
                **({"turns": episode.turns} if len(episode.turns) > 1 else {}),
                # The episodes of a group share their row, so only the first holds it.
                **({"columns": own} if episode is group[0] and (own := _columns(episode)) else {}),
            }
            for group_id, group in enumerate(groups)
            for episode in group
        )
        self._append(log, lines)

    def read(self, log: str) -> Iterator[Line]:
        """Yield the lines of a log, without any that are damaged."""
        if (self.path / log).is_file():
            yield from filter(None, read_jsonl(self.path / log))

    def has_trained(self) -> bool:
        """Return whether the folder holds a step, in a log or as weights."""
        has_results = any((self.path / name).exists() for name in _RESULTS)
        return has_results or any(line["step"] for line in self.read(METRICS))

    def logs(self) -> list[Path]:
        """Return the logs that there are so far. Ranks other than the main one have none."""
        paths = (self.path / name for name in LOGS)
        return [path for path in paths if self.ranks.is_main and path.is_file()]

    def log_sizes(self) -> dict[str, int]:
        """Return the lengths of the logs, for a checkpoint."""
        return {path.name: path.stat().st_size for path in self.logs()}

    def records(self) -> list[str]:
        """Return the files that describe the run's inputs, for a checkpoint."""
        return [name for name in (FINGERPRINTS, SPLIT, TEMPLATE) if (self.path / name).is_file()]

    def name_missing(self, records: Iterable[str]) -> None:
        """Warn of each file that was there when a checkpoint was written, and is gone."""
        for path in (self.path / name for name in records if name not in self.records()):
            logger.warning(f"{path} is missing. It is written anew, from the inputs as they are.")

    def rewind_logs(self, sizes: Mapping[str, int]) -> None:
        """Drop what was logged after a checkpoint, as those steps will run again."""

        def rewind() -> None:
            for path in self.logs():
                truncate_jsonl(path, sizes.get(path.name, 0))
            left = self.log_sizes()
            for name in (name for name, size in sizes.items() if left.get(name, 0) != size):
                fault = (
                    "has been cut or edited, and may" if name in left else "is missing, and will"
                )
                logger.warning(f"{self.path / name} {fault} lack steps.")

        self.write(rewind)

    def start_again(self, save_every: int | None) -> None:
        """Empty the logs of a run that has no checkpoint, unless it has finished or lost them."""
        self.refuse_to_repeat(after=0)
        last_step = self.ranks.on_main(self._last_step, "reading the logs")
        # A save waits for the one before, so the first is whole once the second has begun.
        if save_every is not None and last_step > 2 * save_every:
            raise InputError(
                f"{self.path} got to step {last_step}, but has no checkpoint. Restore "
                f"{self.path / CHECKPOINTS}, or start again with another train.output_dir."
            )
        logger.warning(
            f"There is nothing in {self.path / CHECKPOINTS}, as when a run has stopped before its "
            "first checkpoint, so it starts again."
        )
        self.rewind_logs({})

    def refuse_to_repeat(self, after: int) -> None:
        """Raise an `InputError` if the run has finished, and later than this checkpoint's step."""

        def is_later() -> bool:
            return self.model_dir.exists() and (not after or self._last_step() > after)

        if self.ranks.on_main(is_later, "reading the logs"):
            raise InputError(
                f"{self.path} has finished, and has no checkpoint of its last step. Start a "
                f"new run with model.name={self.model_dir} and another train.output_dir."
            )

    def reopen(self, outputs: Collection[str], step: int, last_step: int) -> None:
        """Set the outputs of an earlier end aside, unless they are whole and the run ends there."""

        def find_finished() -> list[str]:
            if lacking := missing_from_model(self.model_dir):
                logger.warning(f"{self.model_dir} lacks {', '.join(lacking)}.")
            is_same_end = step == last_step == self._last_step() and not lacking
            return [name for name in outputs if is_same_end and (self.path / name).exists()]

        self.finished_outputs = self.ranks.on_main(find_finished, "reading the logs")
        self.set_aside([name for name in outputs if name not in self.finished_outputs], step)

    def set_aside(self, outputs: Iterable[str], step: int) -> None:
        """Name the outputs of an earlier end by their step, as `model/` means a finished run."""

        def rename() -> None:
            for path in filter(Path.exists, (self.path / name for name in outputs)):
                stem = f"{path.name}-step-{max(self._last_step(), step):06d}"
                names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
                aside = next(free for free in map(path.with_name, names) if not free.exists())
                logger.info(f"The {path.name} that the run ended with is now {path.rename(aside)}.")

        self.write(rename)

    def _last_step(self) -> int:
        return max((int(line["step"]) for line in self.read(METRICS)), default=0)

    @contextmanager
    def _locked(self, resume: bool) -> Iterator[None]:
        if resume:
            check_changes(self.path, self.settings)
        existed = self.path.exists()
        with claim_output(self.path, may_hold=["*"], key="train.output_dir"):
            taken = [name for name in (*_RECORDS, *_RESULTS) if (self.path / name).exists()]
            if taken and not resume:
                raise InputError(
                    f"{self.path} has a {taken[0]}, and an earlier run is never overwritten. "
                    "Continue it with --resume, or start another with train.output_dir=FOLDER."
                )
            if resume:
                with explaining_writes(self.path):
                    detach_from_original(self.path)
            try:
                yield
            finally:
                if not taken and not self.has_trained():
                    for name in _RECORDS:
                        (self.path / name).unlink(missing_ok=True)
                    if not existed:
                        shutil.rmtree(self.path, ignore_errors=True)

    def _append(self, log: str, lines: Iterable[Mapping[str, Any]]) -> None:
        self.write(partial(append_jsonl, self.path / log, lines, ensure_ascii=False), log)


def _masked(reasons: Mapping[str, str]) -> dict[str, str]:
    return {label: without_keys(reason) for label, reason in reasons.items()}


def _columns(episode: Episode) -> dict[str, Any]:
    """Return the row's other columns. A long one, such as a program's tests, is cut."""
    columns = {}
    for name, value in hide_secrets(dict(episode.task.row.columns)).items():
        if name not in ("prompt", "image", "images"):
            text = value if isinstance(value, str) else repr(value)
            columns[name] = (
                value if len(text) <= _LONGEST_COLUMN else f"{text[:_LONGEST_COLUMN]}..."
            )
    return columns
