"""On-policy distillation against SFT on as many of the teacher's samples.

Both students are measured by the reverse KL to the teacher on their own held-out completions.

python -m benchmarks.results.distillation --data gsm8k_train.jsonl
"""

from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets

import thinkrl
from benchmarks.results.runs import differences, train
from benchmarks.results.seeds import Figures, over_seeds, parser_for
from thinkrl.data import Batch
from thinkrl.registry import ALGORITHM_REGISTRY

SCHEDULE = {"steps": 10, "warmup_steps": 1, "lr_schedule": "linear"}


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


def kl_of(samples: list[dict[str, Any]]) -> float:
    """Return the held-out completions' mean KL per token."""
    return fmean(sample["notes"]["teacher_kl"] for sample in samples)


def measure(data: str, seed: int, folder: Path) -> Figures:
    """Return the KL before training, and after each method."""
    settings = {"extends": "distill", "data": {"train": data, "eval_rows": 24}, "train": SCHEDULE}
    config, distilled = thinkrl.load_config(settings), train(settings, seed, folder / "on_policy")

    size, held_out = (
        config.rollout.prompts_per_step,
        {s["prompt"] for s in distilled.samples_before},
    )
    questions = datasets.Dataset.from_json(data).shuffle(seed)["question"]
    prompts = [text for text in questions if text not in held_out][: size * SCHEDULE["steps"]]
    sampling = {"rollout.max_new_tokens": config.rollout.max_new_tokens, "train.seed": seed}
    episodes = thinkrl.generate(None, sampling, model=config.teacher.name, prompts=prompts)
    rows = [
        {"prompt": p, "completion": e.completion} for p, e in zip(prompts, episodes, strict=True)
    ]
    control = {
        "model": {"name": config.model.name},
        "algorithm": {"name": "open_sft", "learning_rate": config.algorithm.learning_rate},
        "data": {"train": rows, "eval": None},
        "train": SCHEDULE | {"batch_size": size},
    }
    tuned = {"model.name": train(control, seed, folder / "sft").model_dir}
    measured = train(settings, seed, folder / "sft_eval", tuned, callbacks=[OnlyEvaluate()])

    figures = {
        "before": kl_of(distilled.samples_before),
        "distilled": kl_of(distilled.samples_after),
        "SFT": kl_of(measured.samples_before),
    }
    changes = differences(figures, ["distilled", "SFT"], "before")
    return figures | changes | differences(figures, ["distilled"], "SFT")


if __name__ == "__main__":
    parser = parser_for(__doc__, "distillation")
    parser.add_argument("--data", required=True, help="GSM8K's training rows, as JSON Lines.")
    flags = parser.parse_args()
    over_seeds(partial(measure, flags.data), flags)
