"""What a callback is told, and what it can do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

from thinkrl.data.records import Episode
from thinkrl.utils.errors import InputError


@dataclass
class RunState:
    """A run as a callback sees it.

    Attributes:
        config: The resolved config, as a plain dict.
        output_dir: The run folder.
        model: The transformers or peft model that is trained. Under FSDP or ZeRO-3 it is sharded.
        tokenizer: Its tokenizer.
        is_main: Whether this is the first process. Callbacks run in all of them.
        step: The number of steps that are done.
        epoch: The passes over the training rows so far, or None for a stream.
    """

    config: Mapping[str, Any] = field(repr=False)
    output_dir: Path
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    is_main: bool = True
    step: int = 0
    epoch: float | None = None
    _logged: dict[str, float] = field(default_factory=dict, init=False, repr=False)
    _requests: set[str] = field(default_factory=set, init=False, repr=False)

    def log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add metrics to this step's. Those of the first process count."""
        for name, value in metrics.items():
            try:
                number = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"The metric '{name}' is {value!r:.40}. Log a number.") from None
            if name == "step":
                raise InputError("A metric cannot be named 'step'. Choose another name.")
            self._logged[str(name)] = number

    def stop(self) -> None:
        """Make this step the last. It is evaluated and saved, and the model is written."""
        self._requests.add("stop")

    def evaluate(self) -> None:
        """From `on_episodes` or `on_step`, have this step evaluated."""
        self._requests.add("evaluate")

    def save(self) -> None:
        """Have this step saved as a checkpoint."""
        self._requests.add("save")

    def take_changes(self) -> tuple[dict[str, float], set[str]]:
        """Return what has been logged and asked for since the last call.

        :meta private:
        """
        changes = self._logged, self._requests
        self._logged, self._requests = {}, set()
        return changes


class Callback:
    """Watches a run. Override the methods that you need; they are listed in the order of a run.

    A checkpoint holds what a `state_dict()` method returns, if there is one, as JSON. A resume
    gives that to `load_state_dict(state)`.
    """

    def on_start(self, run: RunState) -> None:
        """The models are loaded, and any checkpoint is restored."""

    def on_step_start(self, run: RunState) -> None:
        """The step after `run.step` is about to begin."""

    def on_episodes(self, run: RunState, groups: Sequence[Sequence[Episode]]) -> None:
        """A step has learnt from these scored episodes, in a group for each prompt."""

    def on_step(self, run: RunState, metrics: Mapping[str, float]) -> None:
        """A step is done, and is not yet logged."""

    def on_evaluation(
        self, run: RunState, metrics: Mapping[str, float], episodes: Sequence[Episode]
    ) -> None:
        """The held-out rows have been evaluated. That also happens before the first step."""

    def on_save(self, run: RunState, checkpoint: Path) -> None:
        """A checkpoint is whole on the disk. If this is overridden, the run waits for each one."""

    def on_end(self, run: RunState) -> None:
        """The run has finished, and its model is written. After an error, this is not called."""
