"""TRL's side of classic.py, which gives it a job as JSON. Usage: classic_trl.py FOLDER."""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def reward_of(folder: str) -> Callable[..., list[float]]:
    """Score a text at the end token that the model was trained on, which TRL would leave out."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)

    @torch.no_grad()
    def score(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        texts = [p + c + tokenizer.eos_token for p, c in zip(prompts, completions, strict=True)]
        return [model(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]

    return score


def skip_padding(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """TRL pads on the left and gives no positions, so GPT-2's would differ from sampling's."""
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return args, inputs


def train(job: dict[str, Any], folder: str) -> None:
    """Run DPO if the rows are pairs, and otherwise GRPO, with ThinkRL's settings and sizes."""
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
        # The paper's KL term, which is ThinkRL's default. TRL's own is `k3_times_ratio`.
        use_bias_correction_kl=False,
        **settings,
    )
    trainer = trl.GRPOTrainer(job["model"], reward_of(job["reward_model"]), groups, rows)
    for model in (trainer.model, trainer.ref_model):
        model.transformer.register_forward_pre_hook(skip_padding, with_kwargs=True)
    trainer.train()


if __name__ == "__main__":
    train(json.load(sys.stdin), sys.argv[1])
