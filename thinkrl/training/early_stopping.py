"""Ending a run whose held-out figure has stopped improving."""

from collections.abc import Mapping
from typing import Any

from thinkrl.config.train import EarlyStoppingConfig
from thinkrl.training.saving.checkpoints import SIGNS
from thinkrl.utils.errors import InputError, suggest


class EarlyStopping:
    """Counts the evaluations since the last one that improved. The first is that of step 0."""

    def __init__(self, config: EarlyStoppingConfig) -> None:
        self._config = config
        self._metric, self._best, self._best_step, self._num_since = config.metric, None, 0, 0

    @property
    def is_due(self) -> bool:
        """Whether the patience has run out."""
        return self._num_since >= self._config.patience

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Take in an evaluation."""
        config = self._config
        self._metric = name = config.metric or next(filter(metrics.__contains__, SIGNS), "")
        if name not in metrics:
            raise InputError(
                f"train.early_stopping.metric: an evaluation has no '{name}'. "
                + suggest(name, metrics)
            )
        is_lower_better = config.mode == "min" if config.mode else name.endswith(("loss", "kl"))
        value: Any = -metrics[name] if is_lower_better else metrics[name]
        # A NaN, as when no row has a score, is no improvement.
        if value > (-float("inf") if self._best is None else self._best + config.min_delta):
            self._best, self._best_step, self._num_since = value, step, 0
        else:
            self._num_since += 1

    def reason(self) -> str:
        """Say why the run ends."""
        count = f"{self._num_since} evaluation{'s' * (self._num_since > 1)}"
        return (
            f"{self._metric} has not improved in {count}, since step {self._best_step}. To go on, "
            "resume with a higher train.early_stopping.patience"
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the count, and what it is of."""
        best = {"best": self._best, "best_step": self._best_step}
        return {"metric": self._metric, **best, "num_since": self._num_since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned, unless it is of another metric."""
        if state and self._config.metric in (None, state["metric"]):
            self._metric, self._num_since = state["metric"], state["num_since"]
            self._best, self._best_step = state["best"], state["best_step"]
