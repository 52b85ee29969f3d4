"""Run one job on ThinkRL. Usage: train_thinkrl.py JOB.json RESULT.json."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from least_work import least_flops
from workloads import Job, length_reward, write_result

import thinkrl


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
    if job.algorithm == "dpo":
        config["train"] |= {"batch_size": job.rows_per_step, "max_length": 2048}
        return config
    config["algorithm"]["kl_coef"] = 0.0
    rollout = {
        "prompts_per_step": job.rows_per_step,
        "samples_per_prompt": job.samples_per_prompt,
        "max_new_tokens": job.max_new_tokens,
    }
    return {**config, "rewards": [length_reward], "rollout": rollout}


def main(job_path: str, result_path: str) -> None:
    """Train and write the result."""
    job = Job.load(job_path)
    with tempfile.TemporaryDirectory() as folder:
        metrics = thinkrl.train(make_config(job, Path(folder)), job.thinkrl).metrics
    if any(step.get("reward/flat_groups") for step in metrics):
        sys.exit("A group was flat, so ThinkRL skipped work that TRL does. The timing is void.")
    names = {"seconds": "time/step", "sampling": "time/sample", "length": "rollout/length"}
    steps = [{name: step.get(key, 0.0) for name, key in names.items()} for step in metrics]
    for step, flops in zip(steps, least_flops(job, [s["length"] for s in steps]), strict=True):
        step["flops"] = flops
    write_result(result_path, job, f"ThinkRL {thinkrl.__version__}", steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
