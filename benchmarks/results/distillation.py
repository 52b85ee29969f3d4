"""On-policy distillation against SFT on the teacher's samples, in the same time.

Both students are measured by the reverse KL to the teacher on their own held-out completions.

python benchmarks/results/distillation.py --data gsm8k_train.jsonl
"""

import argparse
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from scipy import stats

import thinkrl
from thinkrl.data import Batch
from thinkrl.registry import ALGORITHM_REGISTRY

Samples = list[dict[str, Any]]


class OnlyEvaluate(thinkrl.Callback):
    """Ends a run at its first evaluation."""

    def on_start(self, run: thinkrl.RunState) -> None:
        run.stop()


@ALGORITHM_REGISTRY.register("open_sft")
class WithoutEndOfTurn(ALGORITHM_REGISTRY["sft"]):
    """Most samples are truncated, and an end after each would teach the student to break off."""

    def annotate(self, batch: Batch) -> Batch:
        """Leave each row's last trained token out."""
        mask = batch["loss_mask"]
        is_last = mask.cumsum(1) == mask.sum(1, keepdim=True)
        return super().annotate(batch.with_columns(loss_mask=mask & ~is_last))


def teacher_samples(config: thinkrl.Config, prompts: list[str], seconds: float) -> Samples:
    """Sample the teacher as the student was sampled, until the time is up."""
    rows, start = [], time.monotonic()
    settings = {"rollout.max_new_tokens": config.rollout.max_new_tokens}
    while time.monotonic() - start < seconds:
        batch = prompts[len(rows) : len(rows) + 32]
        episodes = thinkrl.generate(None, settings, model=config.teacher.name, prompts=batch)
        rows += [
            {"prompt": p, "completion": e.completion} for p, e in zip(batch, episodes, strict=True)
        ]
    return rows


def kl_of(samples: Samples) -> np.ndarray:
    """Return the KL per token of each held-out completion."""
    return np.array([sample["notes"]["teacher_kl"] for sample in samples])


def interval(values: np.ndarray) -> str:
    """Return a mean with its 95% interval."""
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{values.mean():.3f} [{low:.3f}, {high:.3f}]"


def main() -> None:
    """Train both students, and compare them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="GSM8K's training rows, as JSON Lines.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/distillation"))
    flags = parser.parse_args()

    def settings(name: str) -> dict[str, Any]:
        train = {"seed": flags.seed, "output_dir": flags.out / name}
        return {"extends": "distill", "data": {"train": flags.data}, "train": train}

    start, config = time.monotonic(), thinkrl.load_config(settings("on_policy"))
    distilled = thinkrl.train(config)
    print(f"The distillation took {time.monotonic() - start:.0f} s with its evaluations.")
    budget = sum(line.get("time/step", 0) for line in distilled.metrics)

    held_out = {sample["prompt"] for sample in distilled.samples_before}
    questions = datasets.Dataset.from_json(flags.data).shuffle(flags.seed)["question"]
    start = time.monotonic()
    # Training on a sample costs about as much as having the larger model write it.
    rows = teacher_samples(config, [q for q in questions if q not in held_out], budget / 2)
    schedule = config.train.model_dump(include={"seed", "warmup_steps", "lr_schedule"})
    sft = thinkrl.train(
        {
            "model": config.model.name,
            "algorithm": {
                "name": "open_sft",
                "learning_rate": config.algorithm.learning_rate,
            },
            "data": {"train": rows, "eval": None},
            "train": {**schedule, "epochs": 1, "output_dir": flags.out / "sft"},
        }
    )
    print(f"Training took {budget:.0f} s, and SFT on {len(rows)} samples", end=" ")
    print(f"{time.monotonic() - start:.0f} s with its sampling.")
    measured = thinkrl.train(
        settings("sft_evaluated"), {"model.name": sft.model_dir}, callbacks=[OnlyEvaluate()]
    )

    before, after = kl_of(distilled.samples_before), kl_of(distilled.samples_after)
    control = kl_of(measured.samples_before)
    for name, own in (("Before", before), ("Distilled", after), ("SFT", control)):
        print(f"{name:10} KL {interval(own)}, change {interval(own - before)}")
    print(f"Distilled minus SFT: {interval(after - control)}")


if __name__ == "__main__":
    main()
