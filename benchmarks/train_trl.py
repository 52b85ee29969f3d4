"""Run one job on TRL. Usage: train_trl.py JOB.json RESULT.json (in TRL's own environment)."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import cycle, islice
from typing import Any
from unittest.mock import patch

import torch
import trl
from datasets import Dataset
from transformers import Trainer, TrainerCallback
from workloads import AGENT_OBSERVED, OBSERVATION, Job, has_gained, peak_memory, write_result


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


class HeldOutReward(TrainerCallback):
    """Evaluates greedily after each step, and stops the run once it reaches the target reward."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self._job, self._model, self._tokenizer = job, trainer.model, trainer.processing_class
        self.rewards = [self._measure()] if job.held_out else []

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Evaluate. The timer comes first among the callbacks, and has stopped."""
        if self._job.held_out:
            self.rewards.append(self._measure())
            control.should_training_stop |= has_gained(self.rewards)

    @torch.no_grad()
    def _measure(self) -> float:
        job, tokenizer = self._job, self._tokenizer
        chats = [row["prompt"] for row in job.held_out]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        rows = self._model.eval().generate(
            **inputs,
            do_sample=False,
            max_new_tokens=job.max_new_tokens,
            use_cache=True,
            pad_token_id=job.stop_token,
        )
        self._model.train()
        # A finished completion is padded with its stop token, so it still ends with that.
        answers = rows[:, inputs["input_ids"].shape[1] :].tolist()
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        golds = [row["answer"] for row in job.held_out]
        return statistics.mean(job.right_answer([[{"content": t}] for t in texts], answers, golds))


def look_up() -> str:
    """Return the same items each time."""
    return OBSERVATION


def as_a_call(tokenizer: Any, token_ids: list[int], **_: Any) -> dict[str, Any]:
    """Read any turn as a call of the tool, which SmolLM2 has not learnt to write."""
    call = {"type": "function", "function": {"name": "look_up", "arguments": {}}}
    text = tokenizer.decode(token_ids, skip_special_tokens=True)
    return {"role": "assistant", "content": text, "tool_calls": [call]}


def with_a_schema(tokenizer: Any) -> Any:
    """Make TRL parse each turn."""
    tokenizer.response_schema = {}
    return tokenizer


def generate_within(job: Job, stop_token: int, generate: Callable[..., Any], **inputs: Any) -> Any:
    """Impose the job's `turn_lengths`."""
    num_rows, width = inputs["input_ids"].shape
    ends = width + torch.tensor(list(islice(cycle(job.turn_lengths), num_rows)))

    def stop_at_limits(token_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[ends == token_ids.shape[1] + 1, stop_token] = 1e4
        return scores

    return generate(**inputs, logits_processor=[stop_at_limits])


def make_trainer(job: Job, output_dir: str) -> Trainer:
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
        "lr_scheduler_type": job.lr_schedule,
        "seed": job.seed,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        **job.trl,
    }
    rows = Dataset.from_list(job.rows)
    if job.algorithm == "dpo":
        pairs = trl.DPOConfig(max_length=2048, **settings)
        return trl.DPOTrainer(model=job.model, args=pairs, train_dataset=rows)
    if job.algorithm == "distill":
        # It samples one completion a row, so each prompt is there once for each of its samples.
        rows = Dataset.from_list([row for row in job.rows for _ in range(job.samples_per_prompt)])
        distilling = trl.DistillationConfig(
            max_completion_length=job.max_new_tokens,
            teacher_model_init_kwargs={"dtype": "float32"},
            shuffle_dataset=False,
            **settings,
        )
        return trl.DistillationTrainer(job.model, job.teacher, args=distilling, train_dataset=rows)
    if job.turns > 1:
        settings["max_tool_calling_iterations"] = job.turns - 1
        settings["generation_kwargs"] = {"max_new_tokens": max(job.turn_lengths)}
    groups = trl.GRPOConfig(
        num_generations=job.samples_per_prompt,
        max_completion_length=job.max_new_tokens + (job.turns - 1) * AGENT_OBSERVED,
        loss_type="grpo",
        beta=0.0,
        shuffle_dataset=False,
        **settings,
    )
    tools = [look_up] if job.turns > 1 else None
    trainer = trl.GRPOTrainer(job.model, job.reward, groups, train_dataset=rows, tools=tools)
    if job.turn_lengths:
        model, stop_token = trainer.model, trainer.processing_class.eos_token_id
        model.generate = partial(generate_within, job, stop_token, model.generate)
    return trainer


def main(job_path: str, result_path: str) -> None:
    """Train and write the result."""
    job, timer = Job.load(job_path), StepTimer()
    calling = patch.multiple(
        "trl.trainer.grpo_trainer",
        supports_tool_calling=lambda _: True,
        add_response_schema=with_a_schema,
        parse_response=as_a_call,
    )
    with tempfile.TemporaryDirectory() as output_dir, calling if job.turns > 1 else nullcontext():
        trainer = make_trainer(job, output_dir)
        trainer.add_callback(timer)
        trainer.add_callback(held_out := HeldOutReward(job, trainer))
        if job.algorithm != "dpo":
            trainer._generate = timer.timing(trainer._generate)
        trainer.train()
    for step, logged in zip(timer.steps, trainer.state.log_history, strict=False):
        step["length"] = logged.get("completions/mean_length", 0.0)
    peak = peak_memory(job.device)
    write_result(result_path, f"TRL {trl.__version__}", timer.steps, peak, held_out.rewards)


if __name__ == "__main__":
    main(*sys.argv[1:])
