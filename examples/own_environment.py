"""An environment of your own, in which the answer can be found only by calling a tool.

The model must be able to call tools before training: one that never does gets no reward.

Usage: python own_environment.py [KEY=VALUE]...
"""

import random
import re
import sys
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import thinkrl
from thinkrl.data import Message
from thinkrl.environments import Step, ToolEnvironment
from thinkrl.registry import TASK_REGISTRY

ITEMS = ["bolts", "brushes", "hinges", "hooks", "locks", "nails", "pipes", "ropes", "screws"]


@TASK_REGISTRY.register("warehouse")
def questions(split: str) -> list[dict[str, Any]]:
    """Return the rows of `builtin:warehouse`. Every fourth one is held out."""
    return [
        {"prompt": f"How many {a} and {b} are in stock in all?", "items": [a, b]}
        for index, (a, b) in enumerate(combinations(ITEMS, 2))
        if (index % 4 == 0) == (split == "eval")
    ]


class Warehouse(ToolEnvironment):
    """One episode's stock, which is drawn afresh so that it cannot be learnt by heart."""

    def __init__(self) -> None:
        super().__init__(tools=[self.count])

    def reset(self, row: Mapping[str, Any], seed: int) -> None:
        """Draw the stock. A group's episodes share the seed, and so face the same problem."""
        rng = random.Random(seed)
        self.stock = {item: rng.randint(10, 99) for item in ITEMS}
        self.total = sum(self.stock[item] for item in row["items"])

    # The model is shown this signature and docstring, and reads any error that is raised.
    def count(self, item: str) -> int:
        """Look up how many of an item are in stock.

        Args:
            item: Its name, in the plural.
        """
        if item not in self.stock:
            raise ValueError(f"the items are {', '.join(ITEMS)}")
        return self.stock[item]

    def step(self, message: Message) -> Step:
        """Run the model's calls. A message without any is the last, and ends the episode."""
        if message.get("tool_calls"):
            return super().step(message)
        numbers = re.findall(r"\d+", message["content"])
        return Step(reward=float(numbers[-1:] == [str(self.total)]))


CONFIG = {
    "model": {"name": "Qwen/Qwen2.5-0.5B-Instruct"},
    "algorithm": {"name": "grpo", "learning_rate": 1e-4, "kl_coef": 0.0},
    "peft": {"method": "lora", "r": 16},
    "data": {"train": "builtin:warehouse"},
    "rewards": ["environment"],
    "rollout": {"environment": {"name": Warehouse}, "max_turns": 3, "max_new_tokens": 128},
    "train": {"steps": 16, "output_dir": "runs/own_environment"},
}

if __name__ == "__main__":
    result = thinkrl.train(CONFIG, sys.argv[1:])
    before, after = result.eval_before["eval/reward"], result.eval_after["eval/reward"]
    print(f"Held-out reward: {before:.3f} before, {after:.3f} after")
    print(f"The conversations are in {result.report}")
