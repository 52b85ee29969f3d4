"""Running totals: a task with many steps that a model of characters learns from random weights.

The prompt is a worksheet, with lines such as `+7=??`, and the completion is that sheet filled in.
Only the last total is graded. The demonstrations often drop a carry, so the model's errors are
systematic, and greedy decoding or a vote does not remove them.
"""

import math
import random
from collections import deque
from pathlib import Path
from typing import Any

import thinkrl
from benchmarks.results.runs import Settings, train

LINE = len("+7=??\n")
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "initializer_range": 0.05,
}


def fill_in(terms: list[int], rng: random.Random) -> str:
    """Return a demonstration, which drops a carry with a chance that grows with the term."""
    total, lines = 0, []
    for term in terms:
        is_dropped = total % 10 + term >= 10 and rng.random() < term / 15
        total += term - 10 * is_dropped
        lines.append(f"+{term}={total:02}")
    return "\n".join(lines)


def make_rows(lines: range, count: int) -> list[dict[str, Any]]:
    """Return distinct sheets, with a number of lines from the range and a total of two digits."""
    rng, rows = random.Random(0), {}
    while len(rows) < count:
        terms = rng.choices(range(1, 10), k=rng.choice(lines))
        if 10 <= sum(terms) <= 99:
            # Padded, so that each line is as far from its copy as in any other sheet.
            prompt = "".join(f"+{term}=??\n" for term in terms).ljust(LINE * lines[-1], ".") + ">"
            completion = fill_in(terms, rng)
            rows[prompt] = {"prompt": prompt, "completion": completion, "answer": str(sum(terms))}
    return list(rows.values())


def warm_up(lines: range, chance: float, seed: int, folder: Path) -> Settings:
    """Train by SFT, and return a config for that model with other rows to train and evaluate on.

    SFT ends once a sample would equal its demonstration with about this `chance`. A fixed number
    of steps would leave the seeds far apart.
    """
    rows, recent = make_rows(lines, 16_000), deque[float](maxlen=10)
    loss = -math.log(chance) / (LINE * (lines[0] + lines[-1]) / 2)

    def stop_in_time(run: thinkrl.RunState, metrics: dict[str, float]) -> None:
        recent.append(metrics["loss"])
        if sum(recent) / len(recent) < loss:
            run.stop()

    config = {
        "model": {"name": "builtin:characters", "from_scratch": MODEL},
        "algorithm": {"name": "sft", "learning_rate": 3e-3, "adam_betas": [0.9, 0.98]},
        "data": {"train": rows[8000:], "eval": None, "chat": False},
        "train": {"steps": 3000, "batch_size": 16, "warmup_steps": 20},
    }
    model = train(config, seed, folder, callbacks=[stop_in_time]).model_dir
    questions = [{"prompt": row["prompt"], "answer": row["answer"]} for row in rows]
    return {
        "model": {"name": model},
        "data": {
            "train": questions[500:8000],
            "eval": questions[:500],
            "eval_rows": 500,
            "chat": False,
        },
        "rollout": {
            "max_new_tokens": LINE * (lines[-1] + 1),
            "step_separator": "\n",
            "max_concurrent": 256,
        },
    }
