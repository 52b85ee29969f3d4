"""A strategy that would not be in force, or a DeepSpeed config that would not hold, stops a run."""

import json
import re
from pathlib import Path

import pytest
import torch

import thinkrl
from tests import tiny
from thinkrl import InputError
from thinkrl.engine.config import OptimizerConfig
from thinkrl.engine.zero_config import deepspeed_settings
from thinkrl.training.job import _deepspeed_request

TWO = {"WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "overrides", "message"),
    [
        *(({}, {"train.distributed": s}, "only one process") for s in ("ddp", "fsdp", "deepspeed")),
        ({"ACCELERATE_USE_FSDP": "true"}, {}, "fsdp was asked for, but there is only one"),
        ({**TWO, "ACCELERATE_USE_FSDP": "true"}, {"train.distributed": "ddp"}, "Make them agree"),
        ({**TWO, "ACCELERATE_USE_MEGATRON_LM": "true"}, {}, "Megatron"),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, {}, "bfloat16, but the model computes in float32"),
        (TWO, {"model.device": "cuda:0"}, "a device of its own"),
        ({}, {"train.zero_stage": 3}, "no effect unless distributed is deepspeed"),
        ({}, {"train.tensor_parallel": 2}, "a multiple of 2 processes, but the job has 1"),
        (TWO, {"train.context_parallel": 2, "train.replicas": 2}, "a multiple of 4 processes"),
        ({}, {"train.distributed": "ddp", "train.replicas": 2}, "unless distributed is fsdp"),
        ({}, {"train.expert_parallel": 2, "train.tensor_parallel": 4}, "must be a multiple"),
        ({}, {"rollout.max_staleness": 1}, "no effect unless sampler is vllm"),
        (
            {},
            {
                "rollout.sampler": "vllm",
                "rollout.max_staleness": 1,
                "rollout.repetition_penalty": 2,
            },
            "does not report the log-probs",
        ),
        ({}, {"rollout.sampler": "vllm", "peft.method": "p_tuning"}, "virtual tokens"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_a_request_that_cannot_be_met_is_refused(
    config, monkeypatch, variables, overrides, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        "thinkrl.training.building.check_server", lambda *_: pytest.fail("a server was called")
    )
    with pytest.raises(InputError, match=message):
        thinkrl.train(config, overrides)
    assert not Path(config["train"]["output_dir"]).exists()


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("llama", {"train.tensor_parallel": 4}, "the 2 of llama's query or KV heads.*: 1, 2"),
        ("llama", {"train.context_parallel": 3}, "the 4 of llama's attention heads"),
        ("llama", {"train.context_parallel": 4, "train.tensor_parallel": 2}, "is 8, which"),
        ("llama", {"train.expert_parallel": 2}, "it has no experts"),
        ("gpt2", {"train.tensor_parallel": 2}, "has no plan"),
        ("mixtral", {"train.expert_parallel": 3}, "the 4 of mixtral's experts"),
        ("mixtral", {"train.expert_parallel": 2, "peft.method": "lora"}, "with an adapter"),
        ("llama", {"train.tensor_parallel": 2, "peft.method": "dora"}, "a dora adapter"),
        ("llama", {"train.context_parallel": 2, "model.fast_path": False}, "needs the fast path"),
        ("llama", {"train.context_parallel": 2, "peft.method": "p_tuning"}, "needs the fast path"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_a_layout_that_does_not_suit_the_model_is_refused(
    config, tmp_path, architecture, overrides, message
):
    config["model"]["name"] = str(tiny.save_model(tmp_path / "model", architecture))
    (fault,) = thinkrl.check(config, overrides).faults
    assert re.search(message, fault.text)


def test_a_server_turns_the_correction_on_unless_the_user_chooses(config):
    def correction(*overrides):
        return thinkrl.load_config(config, overrides).algorithm.mismatch_correction

    assert correction() is None
    assert correction("rollout.sampler=vllm", "algorithm.mismatch_max=3") == "token_truncate"
    assert correction("rollout.sampler=vllm", "algorithm.mismatch_correction=null") is None
    assert correction("rollout.sampler=vllm", "rollout.repetition_penalty=1.1") is None


def settings_of(own, stage=None):
    return deepspeed_settings(own, stage, OptimizerConfig(), torch.bfloat16)


def test_a_config_written_for_the_transformers_trainer_is_accepted(tmp_path, caplog):
    zero = {"stage": 3, "overlap_comm": True, "stage3_prefetch_bucket_size": "auto"}
    own = {
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "gradient_clipping": 1.0,
        "gradient_accumulation_steps": "auto",
        "steps_per_print": 50,
        "zero_optimization": zero,
    }
    (tmp_path / "own.json").write_text(json.dumps(own))

    settings = settings_of(tmp_path / "own.json")

    assert settings["steps_per_print"] == 50
    assert settings["zero_optimization"].items() >= {"stage": 3, "overlap_comm": True}.items()
    assert "auto" not in json.dumps(settings)
    assert "optimizer" not in settings
    assert "optimizer (see algorithm.learning_rate)" in caplog.text


@pytest.mark.parametrize(
    ("own", "stage", "message"),
    [
        (Path("absent.json"), None, r"cannot read absent\.json"),
        ({"zero_optimization": {"stage": 1}}, None, "Use 2 or 3"),
        ({"zero_optimization": {"stage": 2}}, 3, "3 was asked for"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, 3, "NVMe"),
        ({"zero_optimization": True}, 3, "must be a JSON object"),
        ({"fp16": {"enabled": True}}, None, "computes in bfloat16"),
        ({"bf16": {"enabled": False}}, None, "computes in bfloat16"),
        ({"gradient_clipping": 5}, None, r"algorithm\.max_grad_norm is 1"),
        ({"tensor_parallel": {"autotp_size": 2}}, None, "data-parallel only"),
    ],
)
def test_a_deepspeed_config_that_would_not_hold_is_refused(own, stage, message):
    with pytest.raises(InputError, match=message):
        settings_of(own, stage)


def test_the_launchers_deepspeed_flags_are_honoured(config, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "none")
    offload = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    assert _deepspeed_request(thinkrl.load_config(config)) == (offload, 3)
    other = thinkrl.load_config(config, ["train.distributed=deepspeed", "train.zero_stage=2"])
    with pytest.raises(InputError, match="Use one"):
        _deepspeed_request(other)
