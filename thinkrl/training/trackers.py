"""Where a run's metrics go, besides its log: TensorBoard, W&B, MLflow, or a user's own."""

import inspect
import json
import math
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from thinkrl.config.run_layout import MLFLOW_ID, WANDB_ID
from thinkrl.registry import TRACKER_REGISTRY
from thinkrl.utils.errors import InputError, blaming
from thinkrl.utils.imports import construct, require_extra


class Tracker(Protocol):
    """Receives each step's metrics, in the first process.

    A class that `train.trackers` names is given those of these arguments that it takes: the run's
    `output_dir`, its `config` as a dict, and the `first_step`, which is above 0 on a resume.
    """

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record one step. Step 0 has only the first evaluation."""

    def close(self) -> None:
        """Flush and release."""


def find_tracker(entry: Any) -> Any:
    """Return the class or the object of an entry of `train.trackers`, if it can be used."""
    with blaming("train.trackers"):
        found = TRACKER_REGISTRY[entry] if isinstance(entry, str) else entry
        if not callable(getattr(found, "log", None)):
            raise InputError(f"{entry!r:.60} has no method log(step, metrics). Add one.")
    if found in (TensorBoardTracker, WandbTracker, MLflowTracker):
        require_extra(found.package, extra=found.package)
    return found


def open_tracker(entry: Any, **offered: Any) -> Any:
    """Return the tracker of such an entry. A class gets those of `offered` that it takes."""
    if not inspect.isclass(found := find_tracker(entry)):
        return found
    taken = inspect.signature(found).parameters
    with blaming(f"train.trackers: {found.__name__}"):
        return construct(found, {name: offered[name] for name in offered.keys() & taken})


def log_to_all(trackers: Sequence[Tracker], step: int, metrics: Mapping[str, float]) -> None:
    """Give one step to each tracker."""
    for tracker in trackers:
        tracker.log(step, metrics)


class TensorBoardTracker:
    """Writes event files to the run's `tensorboard/`."""

    package = "tensorboard"

    def __init__(self, output_dir: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides the steps that an interrupted run logged after its last checkpoint.
        purge_step = first_step + 1 if first_step else 0
        self._writer = SummaryWriter(str(output_dir / "tensorboard"), purge_step=purge_step)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WandbTracker:
    """Logs to Weights & Biases, which its own `WANDB_*` environment variables configure."""

    package = "wandb"

    def __init__(self, output_dir: Path, config: dict[str, Any]) -> None:
        import wandb

        id_file = output_dir / WANDB_ID
        if not id_file.is_file():
            id_file.write_text(uuid.uuid4().hex)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "thinkrl"),
            name=os.environ.get("WANDB_NAME", output_dir.name),
            id=id_file.read_text(),
            resume="allow",
            dir=output_dir,
            config=config,
        )
        # wandb drops a step lower than one it has seen, as a resumed run's can be.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()


class MLflowTracker:
    """Logs to MLflow, which its own `MLFLOW_*` environment variables configure."""

    package = "mlflow"

    def __init__(self, output_dir: Path, config: dict[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow
        from mlflow.entities import Param

        self._client = client = mlflow.MlflowClient()
        if (id_file := output_dir / MLFLOW_ID).is_file():
            self._id = id_file.read_text()
            client.update_run(self._id, status="RUNNING")
            return
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "thinkrl")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        self._id = client.create_run(experiment, run_name=output_dir.name).info.run_id
        id_file.write_text(self._id)
        # Parameters cannot change, so a resume leaves them as they were.
        params = [Param(_mlflow_name(key), text) for key, text in _flattened(config)]
        client.log_batch(self._id, params=params)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now, finite = int(time.time() * 1000), (m for m in metrics.items() if math.isfinite(m[1]))
        self._client.log_batch(self._id, [Metric(_mlflow_name(k), v, now, step) for k, v in finite])

    def close(self) -> None:
        self._client.set_terminated(self._id)


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)[:250]


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, (value if isinstance(value, str) else json.dumps(value))[:500]
