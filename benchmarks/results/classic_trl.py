"""TRL's side of classic.py, which gives it a job as JSON. Usage: classic_trl.py FOLDER."""

import json
import sys
from typing import Any

import trl
from datasets import Dataset


def train(job: dict[str, Any], folder: str) -> None:
    """Run DPO if the rows are pairs, and otherwise GRPO, with ThinkRL's objective and sizes."""
    settings = {
        "output_dir": folder,
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "disable_dropout": True,
        "max_steps": job["steps"],
        "learning_rate": job["learning_rate"],
        "lr_scheduler_type": "constant",
        "seed": job["seed"],
        "save_steps": job["save_every"],
        "save_only_model": True,
        "report_to": "none",
    }
    rows = Dataset.from_list(job["rows"])
    if "chosen" in rows.column_names:
        size = job["pairs_per_step"]
        pairs = trl.DPOConfig(beta=job["beta"], per_device_train_batch_size=size, **settings)
        trl.DPOTrainer(model=job["model"], args=pairs, train_dataset=rows).train()
        return
    groups = trl.GRPOConfig(
        per_device_train_batch_size=job["prompts"] * job["samples"],
        num_generations=job["samples"],
        max_completion_length=job["new_tokens"],
        loss_type="grpo",
        beta=job["kl_coef"],
        **settings,
    )
    trl.GRPOTrainer(job["model"], job["reward_model"], groups, train_dataset=rows).train()


if __name__ == "__main__":
    train(json.load(sys.stdin), sys.argv[1])
