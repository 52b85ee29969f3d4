"""Run one job on ThinkRL. Usage: train_thinkrl.py JOB.json RESULT.json."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from least_work import least_flops
from workloads import Job, has_gained, peak_memory, write_result

import thinkrl
from thinkrl.training.progress import ProgressTracker


class GainedError(Exception):
    """Ends a run that has reached its goal."""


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
    with tempfile.TemporaryDirectory() as folder, watching, suppress(GainedError):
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
