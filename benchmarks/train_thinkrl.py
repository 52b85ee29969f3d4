"""Run one job on ThinkRL, with default settings. Usage: train_thinkrl.py JOB.json RESULT.json."""

import json
import sys
import tempfile
from pathlib import Path

from workloads import Job, length_reward, write_result

import thinkrl


def main(job_path: str, result_path: str) -> None:
    """Train and write the result."""
    job = Job.load(job_path)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "prompts.json")
        data.write_text(json.dumps(job.rows()))
        config = {
            "model": {"name": job.model, "dtype": "float32", "device": "cpu"},
            "algorithm": {"name": "grpo", "learning_rate": job.learning_rate, "kl_coef": 0.0},
            "data": {"train": data, "eval": None, "shuffle": False},
            "rewards": [length_reward],
            "rollout": {
                "prompts_per_step": job.prompts_per_step,
                "samples_per_prompt": job.samples_per_prompt,
                "max_new_tokens": job.max_new_tokens,
            },
            "train": {"steps": job.steps, "output_dir": Path(folder, "run"), "save_every": None},
        }
        steps = thinkrl.train(config).metrics
    if any(step["reward/flat_groups"] for step in steps):
        sys.exit("A group was flat, so ThinkRL skipped work that TRL does. The timing is void.")
    seconds, lengths = ([step[key] for step in steps] for key in ("time/step", "rollout/length"))
    write_result(result_path, f"ThinkRL {thinkrl.__version__}", seconds, lengths)


if __name__ == "__main__":
    main(*sys.argv[1:])
