"""Every algorithm and adapter makes the same run on a GPU as on the CPU."""

import pytest

from tests import tiny
from tests.devices import GPU
from tests.test_engine import jobs
from tests.test_engine.cases import CASES, cut_back_to_first_step, make_run, train_alone
from tests.test_models.cases import few
from thinkrl.registry import ALGORITHM_REGISTRY

pytestmark = pytest.mark.gpu

ON_THE_GPU = {"model.device": GPU}
ADAPTERS = ("ppo_lora", "grpo_qlora", "grpo_adalora", "grpo_prefix", "dpo_dora", "sft_ia3")
OTHERS = ("grpo_tree", "ppo_steps", "grpo_plain_path", "grpo_mamba2")


@pytest.mark.parametrize("case", few(CASES, *ALGORITHM_REGISTRY, *ADAPTERS, *OTHERS))
def test_a_run_in_float32_is_that_of_the_cpu(case, inputs, alone, tmp_path):
    train_alone(make_run(inputs, case, tmp_path, **ON_THE_GPU, **{"model.dtype": "float32"}))
    jobs.assert_same_run(tmp_path, alone(case))


@pytest.mark.parametrize("dtype", ["auto", "float16"])
@pytest.mark.parametrize("case", few(["sft", "dpo_dora", "reward_model"], "sft"))
def test_a_run_in_half_precision_stays_near_that_of_the_cpu(case, dtype, inputs, alone, tmp_path):
    train_alone(make_run(inputs, case, tmp_path, **ON_THE_GPU, **{"model.dtype": dtype}))

    actual, expected = (tiny.read_jsonl(run / "metrics.jsonl") for run in (tmp_path, alone(case)))
    for name in ("loss", "grad_norm"):
        figures = [[line[name] for line in log if name in line] for log in (actual, expected)]
        assert len(figures[0]) == 3
        assert figures[0] == pytest.approx(figures[1], rel=0.05)


@pytest.mark.parametrize("case", few(["grpo_kl", "ppo_lora", "grpo_qlora"], "grpo_qlora"))
def test_the_default_precision_trains_what_it_samples_and_resumes(case, inputs, tmp_path, caplog):
    caplog.set_level("INFO", "thinkrl")
    train_alone(make_run(inputs, case, tmp_path / "whole", **ON_THE_GPU))
    assert caplog.text.count("attention runs on") == 1
    assert "masked attention" not in caplog.text
    gaps = [
        line.get("mismatch_gap", 0) for line in tiny.read_jsonl(tmp_path / "whole/metrics.jsonl")
    ]
    assert 0 < max(gaps) < 0.1

    resumed = cut_back_to_first_step(tmp_path / "whole", tmp_path / "resumed")
    train_alone(make_run(inputs, case, resumed, resume=True, **ON_THE_GPU))
    # Some of CUDA's backward kernels add in no fixed order.
    jobs.assert_same_run(resumed, tmp_path / "whole", tolerance=2e-4)


@pytest.mark.parametrize(
    "optimizer", ["muon", "adamw_8bit", {"name": "adamw_8bit", "weights": "bfloat16"}], ids=str
)
def test_each_optimiser_makes_the_run_of_the_cpu(optimizer, inputs, tmp_path):
    for device in ("cpu", GPU):
        changes = {"model.device": device, "model.dtype": "float32", "optimizer": optimizer}
        train_alone(make_run(inputs, "sft", tmp_path / device, **changes))
    logs = [tiny.read_jsonl(tmp_path / device / "metrics.jsonl") for device in ("cpu", GPU)]
    assert logs[1][-1]["eval/loss"] == pytest.approx(logs[0][-1]["eval/loss"], rel=2e-3)
    assert logs[1][-1]["eval/loss"] < logs[1][0]["eval/loss"] - 0.05
