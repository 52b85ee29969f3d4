from functools import cache
from itertools import count

import pytest

import thinkrl
from tests import published, tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny checkpoint of a kind, which no test may change."""
    return cache(lambda kind: published.save_checkpoint(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def rows(tmp_path):
    answers = [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(4)]
    pairs = [{**row, "chosen": row["completion"], "rejected": "no"} for row in answers]
    return str(tiny.write_jsonl(tmp_path / "rows.jsonl", pairs))


@pytest.fixture
def describe(rows, tmp_path):
    """Gives a short run's config. Its weight decay would show on any weight that it trains."""
    numbers = count()

    def make(model, algorithm="sft", **sections):
        config = {
            "model": {"name": str(model), "device": "cpu"},
            "algorithm": {"name": algorithm, "learning_rate": 1e-2, "weight_decay": 0.1},
            "data": {"train": rows, "eval": None},
            "train": {"steps": 1, "output_dir": str(tmp_path / f"run{next(numbers)}")},
            **sections,
        }
        if algorithm not in ("grpo", "ppo"):
            return config | {"train": {**config["train"], "batch_size": 2}}
        rollout = {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 4}
        return config | {"rollout": rollout, "rewards": ["tests.tiny:share_of_digits"]}

    return make


@pytest.fixture
def train(describe):
    """Trains that config, and gives the run's folder."""

    def run(model, algorithm="sft", overrides=(), **sections):
        config = describe(model, algorithm, **sections)
        return thinkrl.train(config, overrides, progress=False).output_dir

    return run
