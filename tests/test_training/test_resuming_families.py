"""Weights that an algorithm adds outlive a resume, and an export from a checkpoint."""

import pytest
import torch
from safetensors.torch import load_file

import thinkrl
from tests import tiny
from tests.test_models.test_diffusion.helpers import make_model
from tests.test_models.test_looped import ouro
from thinkrl.algorithms.sft import SFTConfig

OFFLINE = {"rewards": None, "rollout": None}


def demonstrations(folder):
    rows = [{"prompt": f"{a}=", "completion": f"x = f({a}, [{a} + 1])"} for a in range(12)]
    return {"train": tiny.write_jsonl(folder / "code.jsonl", rows), "eval": None}


@pytest.mark.parametrize("name", ["rltt", "looped_sft"])
def test_a_looped_run_resumes_exactly(name, config, tmp_path):
    config["model"]["name"] = str(ouro.save_model(tmp_path / "start", initializer_range=0.1))
    config["algorithm"]["name"], config["data"]["eval"] = name, None
    if name == "rltt":
        config["algorithm"] |= {"loop_weights": "learned", "loop_learning_rate": 0.1}
    else:
        config |= {**OFFLINE, "data": demonstrations(tmp_path)}
    whole = thinkrl.train(config, {"train.output_dir": tmp_path / "whole"}, progress=False)

    thinkrl.train(config, {"train.steps": 2}, progress=False)
    resumed = thinkrl.train(config, resume=True, progress=False)

    assert len({line["loop_1/weight"] for line in whole.metrics}) == 4
    assert tiny.without_times(resumed.metrics) == tiny.without_times(whole.metrics)
    last = "checkpoints/step-000004/tensors-00001-of-00001.safetensors"
    assert (resumed.output_dir / last).read_bytes() == (whole.output_dir / last).read_bytes()


@pytest.mark.parametrize("stage", ["alone", "joint"])
def test_a_checkpoint_is_exported_with_its_rank_head(stage, config, tmp_path, monkeypatch):
    pytest.importorskip("tree_sitter")
    for part in (make_model("Dream", initializer_range=0.05), tiny.make_tokenizer()):
        part.save_pretrained(tmp_path / "start")
    config["model"]["name"] = str(tmp_path / "start")
    config["algorithm"] |= {"name": "sft", "masking": {"rank_head": stage}}
    config |= {**OFFLINE, "data": demonstrations(tmp_path)}
    result = thinkrl.train(config, {"train.steps": 2}, progress=False)
    checkpoint = result.output_dir / "checkpoints/step-000002"

    thinkrl.export(checkpoint, tmp_path / "out")

    trained, exported = (
        load_file(f / "model.safetensors") for f in (result.model_dir, tmp_path / "out")
    )
    assert any(weight.any() for name, weight in trained.items() if "rank_head" in name)
    torch.testing.assert_close(exported, trained, atol=0, rtol=0)
    monkeypatch.setattr(SFTConfig, "extend_policy", lambda *_: None)
    with pytest.raises(thinkrl.InputError, match="does not fit"):
        thinkrl.export(checkpoint, tmp_path / "headless")
