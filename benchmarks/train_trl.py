"""Run one job on TRL. Usage: train_trl.py JOB.json RESULT.json (in TRL's own environment)."""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import Trainer, TrainerCallback
from workloads import Job, length_reward, write_result


def now() -> float:
    """Return the time once a GPU has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class StepTimer(TrainerCallback):
    """Times whole steps: generation, rewards, backward passes and the optimiser."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        """Start the clock."""
        self.steps.append({"seconds": -now(), "sampling": 0.0, "length": 0.0})

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        """Stop the clock."""
        self.steps[-1]["seconds"] += now()

    def timing(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the trainer's generation, to count its time apart."""

        def timed(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), generate(*args, **kwargs)
            self.steps[-1]["sampling"] += now() - start
            return result

        return timed


def make_trainer(job: Job, output_dir: str, reward: Callable[..., Any] = length_reward) -> Trainer:
    """Return TRL's trainer for the job."""
    num_rows = job.rows_per_step * job.samples_per_prompt
    settings = {
        "output_dir": output_dir,
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": job.device == "cpu",
        "bf16": job.device == "cuda",
        "gradient_checkpointing": False,
        "gradient_accumulation_steps": num_rows // job.trl["per_device_train_batch_size"],
        "max_steps": job.steps,
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        **job.trl,
    }
    rows = Dataset.from_list(job.rows)
    if job.algorithm == "dpo":
        pairs = trl.DPOConfig(max_length=2048, **settings)
        return trl.DPOTrainer(model=job.model, args=pairs, train_dataset=rows)
    groups = trl.GRPOConfig(
        num_generations=job.samples_per_prompt,
        max_completion_length=job.max_new_tokens,
        loss_type="grpo",
        beta=0.0,
        shuffle_dataset=False,
        **settings,
    )
    return trl.GRPOTrainer(model=job.model, reward_funcs=reward, args=groups, train_dataset=rows)


def main(job_path: str, result_path: str) -> None:
    """Train and write the result."""
    job, timer = Job.load(job_path), StepTimer()
    with tempfile.TemporaryDirectory() as output_dir:
        trainer = make_trainer(job, output_dir)
        trainer.add_callback(timer)
        if job.algorithm == "grpo":
            trainer._generate = timer.timing(trainer._generate)
        trainer.train()
    for step, logged in zip(timer.steps, trainer.state.log_history, strict=False):
        step["length"] = logged.get("completions/mean_length", 0.0)
    write_result(result_path, job, f"TRL {trl.__version__}", timer.steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
