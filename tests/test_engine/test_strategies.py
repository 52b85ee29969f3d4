"""Two real processes, under each strategy, make the run that one process makes."""

import json
import os

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.test_engine import jobs
from tests.test_engine.cases import CASES, cut_back_to_first_step, make_run, train_alone

pytestmark = [pytest.mark.integration, pytest.mark.slow]

REFUSED = {
    ("fsdp", "grpo_qlora"): "cannot shard QLoRA",
    ("zero3", "grpo_qlora"): "cannot shard QLoRA",
    ("zero2", "grpo_adalora"): "AdaLoRA prunes",
    ("zero3", "grpo_adalora"): "AdaLoRA prunes",
}
# Which algorithm runs matters little to an engine, so the other cases wait for THINKRL_TEST_ALL.
EVERYWHERE = ("grpo", "grpo_idle_rank", "dpo_one_pair", "vapo_warmup")
BESIDES = {
    "ddp": ("kto",),
    "fsdp": ("grpo_kl", "grpo_adalora", "grpo_qlora", "ppo_lora", "reward_model", "distill_self"),
    "zero2": ("grpo_adalora",),
    "zero3": (
        "grpo_adalora",
        "grpo_checkpointed",
        "ppo_lora",
        "looped_sft",
        "ppo_delta_net",
        "distill_self",
    ),
}
RESUMED = ("vapo_warmup", "dpo_one_pair")


# The job of three ranks in test_launching.py runs DDP and ZeRO-2 too.
@pytest.mark.parametrize(
    "strategy",
    ["fsdp", "zero3", *(pytest.param(s, marks=pytest.mark.exhaustive) for s in ("ddp", "zero2"))],
)
def test_two_processes_make_the_run_of_one(strategy, inputs, alone, tmp_path, cli, subtests):
    settings = jobs.STRATEGIES[strategy]
    wanted = CASES if os.environ.get("THINKRL_TEST_ALL") else EVERYWHERE + BESIDES[strategy]
    runs = {case: make_run(inputs, case, tmp_path / case, **settings) for case in wanted}
    for case in RESUMED:
        folder = cut_back_to_first_step(alone(case), tmp_path / f"{case}_from_one")
        runs[folder.name] = make_run(inputs, case, folder, resume=True, **settings)

    ranks = jobs.run_plan(tmp_path, runs)

    for name in runs:
        with subtests.test(name):
            if (strategy, name) in REFUSED:
                assert all(REFUSED[strategy, name] in facts[name]["error"] for facts in ranks)
                continue
            assert [facts[name].get("error", facts[name].get("processes")) for facts in ranks] == [
                2,
                2,
            ]
            jobs.assert_same_run(tmp_path / name, alone(name.removesuffix("_from_one")))
    for case in RESUMED:
        with subtests.test(f"{case} goes on in one process"):
            folder = cut_back_to_first_step(tmp_path / case, tmp_path / f"{case}_from_two")
            train_alone(make_run(inputs, case, folder, resume=True))
            jobs.assert_same_run(folder, alone(case))
    with subtests.test("the work and the memory are divided"):
        assert_divided(strategy, [facts["grpo"] for facts in ranks], inputs)
    with subtests.test("a checkpoint is sharded, and can be exported"):
        assert_exports(tmp_path / "grpo/checkpoints/step-000003", alone("grpo") / "model", cli)


def assert_divided(strategy, ranks, inputs):
    size = AutoModelForCausalLM.from_pretrained(inputs / "model").num_parameters()
    for facts in ranks:
        held = {"weights": strategy in ("fsdp", "zero3"), "moments": strategy != "ddp"}
        for what, is_sharded in held.items():
            assert facts[what] == pytest.approx(size / 2 if is_sharded else size, rel=0.02)
        assert facts["loaded"] == pytest.approx([0.5 if held["weights"] else 1], rel=0.02)
    # Of three prompts the ranks take one and two: over three steps of three answers, and two
    # evaluations of one. Each has also rehearsed the reward once.
    assert [facts["scored"] for facts in ranks] == [1 + 9 + 2, 1 + 18 + 2]


def assert_exports(checkpoint, expected, cli):
    index = json.loads((checkpoint / "tensors.safetensors.index.json").read_text())
    sizes = [(checkpoint / name).stat().st_size for name in set(index["weight_map"].values())]
    assert sizes == pytest.approx([sum(sizes) / 2] * 2, rel=0.1)
    status, _, errors = cli("export", checkpoint, "--out", "exported")
    assert status == 0, errors
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in ("exported", expected)]
    torch.testing.assert_close(*map(tiny.flat_weights, models), rtol=0, atol=2e-5)
