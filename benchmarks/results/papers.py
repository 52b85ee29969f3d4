"""DAPO's parts against plain GRPO, and VAPO against PPO, on long completions with a sparse reward.

Each run ends once it has sampled the same number of groups, which dynamic sampling spends faster.

python -m benchmarks.results.papers
"""

from pathlib import Path
from typing import Any

import numpy as np

import thinkrl
from benchmarks.results.runs import differences, train
from benchmarks.results.seeds import Figures, over_seeds, parser_for
from benchmarks.results.worksheets import warm_up

LINES, GROUPS = range(10, 17), 480
# The clip acts only from a step's second update on.
SHARED = {"learning_rate": 1e-4, "kl_coef": 0.0, "minibatches": 4}
CRITIC = {"critic_learning_rate": 1e-3}
METHODS: dict[str, dict[str, Any]] = {
    "GRPO": {"name": "grpo"},
    "clip-higher": {"name": "grpo", "clip_high": 0.28},
    "token mean": {"name": "grpo", "aggregation": "token_mean"},
    "dynamic sampling": {"name": "grpo", "dynamic_sampling": True},
    "DAPO": {"name": "dapo"},
    "PPO": {"name": "ppo", **CRITIC},
    # The paper's alpha is for thousands of tokens.
    "VAPO": {"name": "vapo", "gae_alpha": 1.0, "critic_warmup_steps": 5, **CRITIC},
}


class WithinBudget(thinkrl.Callback):
    """Ends a run once it has sampled `GROUPS`."""

    groups = 0.0

    def on_step(self, run: thinkrl.RunState, metrics: dict[str, float]) -> None:
        self.groups += metrics["rollout/groups"]
        if self.groups >= GROUPS:
            run.stop()


def measure(seed: int, folder: Path) -> Figures:
    """Return each method's greedy accuracy on held-out sheets."""
    config = warm_up(LINES, 0.005, seed, folder / "warm_up")
    config["rewards"] = [{"name": "math", "require_finished": True}]
    changes = {"rollout.prompts_per_step": 16, "train.steps": GROUPS // 16}
    figures = {}
    for name, method in METHODS.items():
        own = config | {"algorithm": SHARED | method}
        result = train(own, seed, folder / name, changes, callbacks=[WithinBudget()])
        figures["warm-up"] = result.eval_before["eval/reward"]
        figures.setdefault(
            "first rewards", np.mean([m["reward/mean"] for m in result.metrics[1:4]])
        )
        figures[name] = result.eval_after["eval/reward"]
    parts = ["clip-higher", "token mean", "dynamic sampling", "DAPO"]
    return figures | differences(figures, parts, "GRPO") | differences(figures, ["VAPO"], "PPO")


if __name__ == "__main__":
    over_seeds(measure, parser_for(__doc__, "papers").parse_args())
