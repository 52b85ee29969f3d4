"""Run one job on TRL. Usage: train_trl.py JOB.json RESULT.json (in TRL's own environment)."""

import sys
import tempfile
import time
from typing import Any

import trl
from datasets import Dataset
from transformers import TrainerCallback
from workloads import Job, length_reward, write_result

ROWS_PER_MICROBATCH = 8


class StepTimer(TrainerCallback):
    """Times whole steps: generation, rewards, backward passes and the optimiser."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._started = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        """Start the clock."""
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        """Stop the clock."""
        self.seconds.append(time.perf_counter() - self._started)


def main(job_path: str, result_path: str) -> None:
    """Train and write the result."""
    job = Job.load(job_path)
    num_rows = job.prompts_per_step * job.samples_per_prompt
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as output_dir:
        settings = trl.GRPOConfig(
            output_dir=output_dir,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=ROWS_PER_MICROBATCH,
            gradient_accumulation_steps=num_rows // ROWS_PER_MICROBATCH,
            num_generations=job.samples_per_prompt,
            max_completion_length=job.max_new_tokens,
            max_steps=job.steps,
            learning_rate=job.learning_rate,
            lr_scheduler_type="constant",
            loss_type="grpo",
            beta=0.0,
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        trainer = trl.GRPOTrainer(
            model=job.model,
            reward_funcs=length_reward,
            args=settings,
            train_dataset=Dataset.from_list(job.rows()),
            callbacks=[timer],
        )
        trainer.train()
    key = "completions/mean_length"
    lengths = [entry[key] for entry in trainer.state.log_history if key in entry]
    write_result(result_path, f"TRL {trl.__version__}", timer.seconds, lengths)


if __name__ == "__main__":
    main(*sys.argv[1:])
