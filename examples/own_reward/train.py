"""Train a LoRA adapter on your own CSV with your own rewards, and merge it into the model.

Usage: python train.py [KEY=VALUE]...
"""

import re
import sys
from pathlib import Path

import thinkrl


def correct(completion: str, answer: str, truncated: bool) -> float:
    """1 if the text ends in time, and its last number is the row's `answer`."""
    return float(not truncated and re.findall(r"\d+", completion)[-1:] == [answer])


def brief(completion: str, limit: int) -> float:
    """From 1 for no words down to 0 at `limit`, which comes from the config."""
    return max(0.0, 1 - len(completion.split()) / limit)


CONFIG = {
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "algorithm": {"name": "grpo", "learning_rate": 2e-4, "kl_coef": 0.0},
    "peft": {"method": "lora", "r": 16},
    # A tenth of the rows are held out, and evaluated before and after training.
    "data": {"train": Path(__file__).with_name("questions.csv")},
    "rewards": [correct, {"name": brief, "weight": 0.2, "limit": 20}],
    "rollout": {"prompts_per_step": 8, "samples_per_prompt": 4, "max_new_tokens": 24},
    "train": {"steps": 16, "lr_schedule": "linear", "output_dir": "runs/own_reward"},
}

if __name__ == "__main__":
    result = thinkrl.train(CONFIG, sys.argv[1:])
    before, after = result.eval_before["eval/reward"], result.eval_after["eval/reward"]
    print(f"Held-out reward: {before:.3f} before, {after:.3f} after")

    merged = result.output_dir / "merged"
    thinkrl.export(result.output_dir, merged)
    print(f"Plain transformers loads the model from {merged}")
