"""Run one job on ThinkRL. Usage: train_thinkrl.py JOB.json RESULT.json."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

from least_work import least_flops
from workloads import OBSERVATION, Job, has_gained, peak_memory, write_result

import thinkrl
from thinkrl.environments import Environment, Step
from thinkrl.sampling.token_sampler import SequenceState
from thinkrl.training.progress import ProgressTracker


class GainedError(Exception):
    """Ends a run that has reached its goal."""


class Lookups(Environment):
    """Answers every turn but the last, whatever it says."""

    def __init__(self, turns: int) -> None:
        self._left = turns

    def reset(self, row: Any, seed: int) -> None:
        """Leave the prompt as it is."""

    def step(self, message: Any) -> Step:
        """Return the observation, or end the episode."""
        self._left -= 1
        return Step(OBSERVATION) if self._left else Step()


@contextmanager
def ending_turns(job: Job) -> Iterator[None]:
    """Impose the job's `turn_lengths` behind the sampler's back, so that it cannot plan by them."""
    lengths, start, append = cycle(job.turn_lengths), SequenceState.__init__, SequenceState.append

    def started(seq: Any, *arguments: Any) -> None:
        start(seq, *arguments)
        seq.limit = next(lengths, None)

    def appended(seq: Any, token: int, logprob: float) -> None:
        is_last = len(seq.tokens) + 1 == seq.limit
        append(seq, max(seq._stop_tokens) if is_last else token, logprob)

    with patch.multiple(SequenceState, __init__=started, append=appended):
        yield


def make_config(job: Job, folder: Path) -> dict[str, Any]:
    """Return the job as a config. All that it leaves out has its default."""
    (folder / "rows.json").write_text(json.dumps(job.rows))
    dtype = "float32" if job.device == "cpu" else "bfloat16"
    config: dict[str, Any] = {
        "model": {"name": job.model, "dtype": dtype, "device": job.device},
        "algorithm": {"name": job.algorithm, "learning_rate": job.learning_rate},
        "data": {"train": folder / "rows.json", "eval": None, "shuffle": False},
        "train": {"steps": job.steps, "output_dir": folder / "run", "save_every": None},
    }
    config["train"] |= {"seed": job.seed, "lr_schedule": job.lr_schedule}
    if job.held_out:
        (folder / "held_out.json").write_text(json.dumps(job.held_out))
        config["data"] |= {"eval": folder / "held_out.json", "eval_rows": len(job.held_out)}
        config["train"]["eval_every"] = 1
    if job.algorithm == "dpo":
        config["train"] |= {"batch_size": job.rows_per_step, "max_length": 2048}
        return config
    rollout = {
        "prompts_per_step": job.rows_per_step,
        "samples_per_prompt": job.samples_per_prompt,
        "max_new_tokens": job.max_new_tokens,
    }
    if job.turns > 1:
        rollout |= {"environment": {"name": Lookups, "turns": job.turns}, "max_turns": job.turns}
    if job.algorithm == "distill":
        return {**config, "teacher": job.teacher, "rollout": rollout}
    config["algorithm"]["kl_coef"] = 0.0
    return {**config, "rewards": [job.reward], "rollout": rollout}


def train(job: Job) -> tuple[list[dict[str, float]], list[float]]:
    """Return each step's metrics, and the held-out rewards from step 0 on."""
    logged: list[dict[str, float]] = []
    rewards: list[float] = []

    def log(_: ProgressTracker, step: int, metrics: dict[str, float]) -> None:
        if step:
            logged.append(metrics)
        if job.held_out:
            rewards.append(metrics["eval/reward"])
            if has_gained(rewards):
                raise GainedError

    watching = patch.object(ProgressTracker, "log", log)
    with (
        tempfile.TemporaryDirectory() as folder,
        watching,
        ending_turns(job),
        suppress(GainedError),
    ):
        thinkrl.train(make_config(job, Path(folder)), job.thinkrl)
    return logged, rewards


def main(job_path: str, result_path: str) -> None:
    """Train and write the result."""
    job = Job.load(job_path)
    metrics, rewards = train(job)
    if not job.held_out and any(step.get("reward/flat_groups") for step in metrics):
        sys.exit("A group was flat, so ThinkRL skipped work that TRL does. The timing is void.")
    names = {"seconds": "time/step", "sampling": "time/sample", "length": "rollout/length"}
    steps = [{name: step.get(key, 0.0) for name, key in names.items()} for step in metrics]
    if job.teacher is None:
        for step, flops in zip(steps, least_flops(job, [s["length"] for s in steps]), strict=True):
            step["flops"] = flops
    version = f"ThinkRL {thinkrl.__version__}"
    write_result(result_path, version, steps, peak_memory(job.device), rewards)


if __name__ == "__main__":
    main(*sys.argv[1:])
