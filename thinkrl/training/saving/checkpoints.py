"""A run's checkpoints: written in the background, whole or not at all, and pruned."""

import json
import math
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from thinkrl.engine.ranks import ALONE, Ranks
from thinkrl.training.saving.checkpoint_files import (
    DAMAGE,
    Snapshot,
    load_checkpoint,
    verify_checkpoint,
)
from thinkrl.utils.errors import InputError, ThinkRLError, first_line
from thinkrl.utils.files import (
    atomic_folder,
    clear_leftovers,
    explaining_writes,
    flush_to_disk,
    remove_atomically,
    write_atomically,
)
from thinkrl.utils.logging import logger

BEST_FILE = "best.json"
# The first of these that a run has ranks its checkpoints, by the value times the sign.
SIGNS = {"eval/reward": 1, "eval/teacher_kl": -1, "eval/loss": -1}
_PHASE = "writing a checkpoint"


class Best(NamedTuple):
    """The step that did best on held-out data."""

    step: int
    metric: str
    value: float


class Checkpoints:
    """The `checkpoints/` of a run, one `step-N/` each. Every rank must make the same calls.

    One write is under way at most. If it fails, `check`, `wait` and `save` raise its error.

    Args:
        folder: Where they are.
        keep: How many of the newest to keep, besides the best.
        ranks: The processes, which share the folder.

    Attributes:
        best: The step whose checkpoint is kept whatever its age.
        earlier_bests: Steps that were the best by other rewards or rows. They are kept too.
        newest_step: That of the last checkpoint that was loaded, or written to its end.
    """

    def __init__(self, folder: Path, keep: int, ranks: Ranks = ALONE) -> None:
        self._folder = folder
        self._keep = keep
        self._ranks = ranks
        self._writer: threading.Thread | None = None
        self._failure: Exception | None = None
        self._is_abandoned = False
        self.best: Best | None = None
        self.earlier_bests: list[int] = []
        self.newest_step: int | None = None

    def path_of(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        return self._folder / f"step-{step:06d}"

    def rate(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Return whether a step did better on held-out data than any before. If so, save it."""
        metric = next((name for name in SIGNS if name in metrics), None)
        if metric is None or not math.isfinite(metrics[metric]):
            return False
        if self.best is not None and SIGNS[metric] * (metrics[metric] - self.best.value) <= 0:
            return False
        self.best = Best(step, metric, metrics[metric])
        return True

    def save(
        self, step: int, state: Mapping[str, Any], logs: Sequence[Path] = (), *, wait: bool = False
    ) -> None:
        """Start to write a state. Once it is whole, the oldest checkpoints are removed.

        Args:
            step: The steps that are done.
            state: As for `Snapshot`. It may change as soon as this returns.
            logs: Files that must be on the disk before the checkpoint is.
            wait: Return only when it is written, which needs no copy of the state.
        """
        self.wait()
        snapshot = Snapshot({**state, "best": self.best}, self._ranks)
        wait = wait or not snapshot.detach()
        arguments = (step, snapshot, logs, self.best)
        # A daemon, so that a forced stop need not wait for it.
        writer = threading.Thread(None, self._write, "thinkrl-checkpoint", arguments, daemon=True)
        writer.start()
        self._writer = writer
        if wait:
            writer.join()

    def check(self) -> None:
        """Raise, on every rank, the error of a write that has failed."""
        self._ranks.all_gather(self._raise_failure, _PHASE)

    def wait(self) -> None:
        """Wait until nothing is being written. It may be called by one rank alone."""
        if self._writer is not None:
            self._writer.join()
        self._raise_failure()

    def abandon(self) -> None:
        """See that a write that is under way never becomes a checkpoint."""
        self._is_abandoned = True

    def load_latest(self) -> dict[str, Any] | None:
        """Return the state in the newest checkpoint that is sound, or None if there are none."""

        def find() -> Path | None:
            clear_leftovers(self._folder)
            return self.find_latest()

        path = self._ranks.on_main(find, "reading a checkpoint")
        return None if path is None else load_checkpoint(path, is_verified=True)

    def find_latest(self) -> Path | None:
        """Return the folder of that checkpoint."""
        paths = list(self._by_step().values())
        for path in reversed(paths):
            try:
                verify_checkpoint(path)
                return path
            except DAMAGE as error:
                logger.warning(f"The checkpoint {path} is damaged: {first_line(error)}")
        if paths:
            raise InputError(
                f"No checkpoint in {self._folder} can be read. Restore one from a backup, "
                "or start again with another train.output_dir."
            )
        return None

    def go_on_from(self, step: int, best: Best | None) -> None:
        """Make a loaded checkpoint the newest. Those beyond it are damaged, and are set aside."""

        def rewind() -> Best | None:
            kept = best if best is not None and self.path_of(best.step).is_dir() else None
            if best is not None and kept is None:
                logger.warning(f"The best checkpoint, {self.path_of(best.step)}, is missing.")
            with explaining_writes(self._folder):
                for path in (path for saved, path in self._by_step().items() if saved > step):
                    aside = path.with_name(f"damaged-{path.name}")
                    if aside.exists():
                        remove_atomically(aside)
                    logger.warning(f"{path.name} is now {path.rename(aside)}. You may delete it.")
                self._prune(kept)
            return kept

        self.best, self.newest_step = self._ranks.on_main(rewind, "reading a checkpoint"), step

    def _write(
        self, step: int, snapshot: Snapshot, logs: Sequence[Path], best: Best | None
    ) -> None:
        """Runs in a thread of every rank. The folder gets its name once all have written."""
        ranks, path, staging = self._ranks.in_background, self.path_of(step), ExitStack()

        @explaining_writes(path)
        def begin() -> Path:
            return staging.enter_context(atomic_folder(path))

        @explaining_writes(path)
        def write_own() -> str:
            return snapshot.write_own(folder)

        @explaining_writes(path)
        def publish() -> None:
            snapshot.write_shared(folder, checksums)
            for log in logs:
                flush_to_disk(log)
            if self._is_abandoned:
                raise ThinkRLError(f"{path} was not finished.")
            staging.close()

        try:
            with staging:
                folder = ranks.on_main(begin, _PHASE)
                checksums = ranks.all_gather(write_own, _PHASE)
                ranks.on_main(publish, _PHASE)
            self.newest_step = step
            ranks.on_main(explaining_writes(self._folder)(lambda: self._prune(best)), _PHASE)
        except Exception as error:
            self._failure = error

    def _prune(self, best: Best | None) -> None:
        note = self._folder / BEST_FILE
        if best is None:
            note.unlink(missing_ok=True)
        else:
            named = {"checkpoint": self.path_of(best.step).name, **best._asdict()}
            write_atomically(note, json.dumps(named) + "\n")
        for step, path in list(self._by_step().items())[: -self._keep]:
            if (best is None or step != best.step) and step not in self.earlier_bests:
                remove_atomically(path)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _by_step(self) -> dict[int, Path]:
        matches = ((re.fullmatch(r"step-(\d+)", p.name), p) for p in self._folder.glob("step-*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))
