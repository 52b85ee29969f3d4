"""Two processes balance a mixture's routers, and adapt its experts, as one process does."""

import os

import pytest

from tests import tiny
from tests.test_engine import jobs
from tests.test_engine.cases import make_run, train_alone
from tests.test_models.test_experts.mixtures import ASKING, save_mixture

pytestmark = [pytest.mark.integration, pytest.mark.slow]

# One rank has no row with a gradient in the first, and nor has the other in its later steps.
CASES = ("grpo_idle_rank", "ppo_lora")
STRATEGIES = list(jobs.STRATEGIES) if os.environ.get("THINKRL_TEST_ALL") else ["ddp", "fsdp"]


@pytest.mark.exhaustive
def test_two_processes_make_the_run_of_one(tmp_path, subtests):
    save_mixture(tmp_path / "model", "mixtral", **ASKING)
    prompts = [{"prompt": f"{'so ' * (i % 3) * (i > 1)}{i // 4}+{i % 4}="} for i in range(12)]
    tiny.write_jsonl(tmp_path / "prompts.jsonl", prompts)
    shared = {"train.steps": 2, "train.save_every": None, "train.activation_checkpointing": True}
    runs = {
        f"{case}-{name}": make_run(
            tmp_path, case, tmp_path / f"{case}-{name}", **shared, **strategy
        )
        for name, strategy in jobs.STRATEGIES.items()
        if name in STRATEGIES
        for case in CASES
    }

    ranks = jobs.run_plan(tmp_path, runs)

    for case in CASES:
        train_alone(make_run(tmp_path, case, tmp_path / case, **shared))
        assert tiny.read_jsonl(tmp_path / case / "metrics.jsonl")[-1]["aux_loss"] > 0
    for name in runs:
        with subtests.test(name):
            assert [facts[name].get("error") for facts in ranks] == [None, None]
            jobs.assert_same_run(tmp_path / name, tmp_path / name.partition("-")[0])
