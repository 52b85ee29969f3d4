"""The recipe that teaches SmolVLM to count, against the same run with a coin as the reward.

python -m benchmarks.results.vision
"""

import random
from pathlib import Path
from typing import Any

from benchmarks.results.runs import differences, train
from benchmarks.results.seeds import Figures, over_seeds, parser_for


def measure(seed: int, folder: Path) -> Figures:
    """Return the greedy accuracy on held-out pictures."""
    rng, recipe = random.Random(seed), {"extends": "recipes/vision_cpu"}

    def coin(completion: str, **row: Any) -> float:
        return float(rng.random() < 0.5)

    result = train(recipe, seed, folder / "recipe")
    control = train(
        recipe, seed, folder / "coin", {"rewards": [{"name": "math", "weight": 0}, coin]}
    )
    figures = {
        "before": result.eval_before["eval/reward"],
        "recipe": result.eval_after["eval/reward"],
        "coin": control.eval_after["eval/reward/math/mean"],
    }
    return figures | differences(figures, ["recipe"], "coin")


if __name__ == "__main__":
    over_seeds(measure, parser_for(__doc__, "vision").parse_args())
