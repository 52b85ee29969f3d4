"""Whole runs: what an adapter reaches and saves, earlier runs, and what a saved config may hold."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import thinkrl
from tests import tiny
from tests.test_models.cases import few
from tests.test_models.test_experts.mixtures import ASKING, MIXTURES, padded_logprobs, save_mixture
from thinkrl.models import CausalPolicy, ModelConfig, ModelSource
from thinkrl.peft import PeftConfig, load_for_training, merged_tensors
from thinkrl.peft.expert_targets import ExpertTargets

ROWS = tiny.grouped_rows(num_groups=1, group_size=2)
LORA = {"peft": {"method": "lora", "r": 2}}
ODD_SETTINGS = {
    **ASKING,
    "output_hidden_states": True,
    "output_attentions": True,
    "return_dict": False,
    "use_cache": False,
}


def run_of(model, folder, algorithm="sft", steps=1):
    rows = [
        {"prompt": f"{n}+1=", "completion": "so", "chosen": "1", "rejected": "a"} for n in range(6)
    ]
    config = {
        "model": {"name": str(model), "device": "cpu"},
        "algorithm": {"name": algorithm, "learning_rate": 0.01},
        "data": {"train": str(tiny.write_jsonl(folder.with_suffix(".jsonl"), rows)), "eval": None},
        "train": {"steps": steps, "output_dir": str(folder), "save_every": 1},
    }
    if algorithm in ("grpo", "ppo"):
        config["rewards"] = ["tests.tiny:share_of_digits"]
        config["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 3, "max_new_tokens": 4}
    else:
        config["train"]["batch_size"] = 2
    return config


def load(folder, head="language", **section):
    source = ModelSource.open(ModelConfig(name=str(folder), device="cpu"))
    return load_for_training(source, head, PeftConfig(r=2, **section) if section else None)


def adapted(model):
    """What the adapter wraps in the last layer."""
    tuner = model.base_model
    names = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    return {name.partition("layers.1.")[2] for name in names if "layers.1." in name}


def edit_config(folder, settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("name", MIXTURES)
def test_default_lora_trains_every_matrix_and_its_result_can_be_used(name, tmp_path):
    folder = save_mixture(tmp_path / "model", name)
    result = thinkrl.train(run_of(folder, tmp_path / "run") | LORA, progress=False)
    thinkrl.export(tmp_path / "run", tmp_path / "merged")

    base, merged = map(AutoModelForCausalLM.from_pretrained, (folder, tmp_path / "merged"))
    unchanged = [
        key
        for key, weight in base.named_parameters()
        if weight.ndim > 1
        and not any(part in key for part in ("embed_tokens", "lm_head", "conv.w", "conv1d", "bias"))
        if torch.equal(weight, merged.get_parameter(key))
    ]
    assert unchanged == []
    expected, ours = padded_logprobs(merged, ROWS), load(result.model_dir)
    theirs = peft.PeftModel.from_pretrained(base, result.model_dir)
    for actual in (padded_logprobs(theirs, ROWS), CausalPolicy(ours).score(ROWS).logprobs):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    served = dict(merged_tensors(ours, with_tied_head=False))
    torch.testing.assert_close(served, load_file(tmp_path / "merged/model.safetensors"))


FUSED = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


@pytest.mark.parametrize("name", few(["qwen3_moe", "gpt_oss"], "qwen3_moe"))
@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["q_proj"], {"self_attn.q_proj"}),
        (["q_proj", "experts"], {"self_attn.q_proj", *FUSED}),
        (["gate_proj", "up_proj", "down_proj"], FUSED),
        (["layers.1.mlp.experts.gate_up_proj"], {"mlp.experts.gate_up_proj"}),
        (["q_proj", "layers.0.mlp.experts"], {"self_attn.q_proj"}),
    ],
)
def test_target_modules_can_name_the_experts(name, targets, expected, tmp_path):
    assert adapted(load(save_mixture(tmp_path, name), target_modules=targets)) == expected


def test_a_name_covers_shared_and_routed_experts_also_under_a_scalar_head(tmp_path):
    folder = save_mixture(tmp_path, "deepseek_v3")
    model = load(folder, "scalar", target_modules=["down_proj", "gate"])
    routed = {"mlp.experts.down_proj", "mlp.gate.weight"}
    assert adapted(model) == {"mlp.shared_experts.down_proj", *routed}


@pytest.mark.parametrize(
    "section",
    [
        {"method": "dora"},
        {"method": "dora", "target_modules": ["down_proj"]},
        {"method": "adalora"},
        {"method": "ia3", "target_modules": ["down_proj"]},
        {"method": "qlora"},
    ],
    ids=str,
)
def test_other_methods_adapt_what_they_can(section, tmp_path):
    if section["method"] == "qlora":
        pytest.importorskip("bitsandbytes")
    folder = save_mixture(tmp_path / "model", "deepseek_v3")
    config = run_of(folder, tmp_path / "run", steps=2) | {"peft": section}
    result = thinkrl.train(config, progress=False)

    saved = " ".join(load_file(result.model_dir / "adapter_model.safetensors"))
    assert "shared_experts.down_proj" in saved
    assert (".experts." in saved) == (section["method"] == "qlora")
    assert thinkrl.export(tmp_path / "run", tmp_path / "merged").from_base > 0


@pytest.mark.parametrize(("name", "is_warned"), [("qwen3_moe", True), ("qwen3", False)])
def test_qlora_says_that_it_leaves_experts_unquantised(name, is_warned, tmp_path, caplog):
    load(tiny.save_model(tmp_path, name), method="qlora")
    assert ("cannot quantise its stacked experts" in caplog.text) == is_warned


def test_a_method_that_cannot_reach_named_experts_says_so(tmp_path):
    with pytest.raises(thinkrl.InputError, match=r"'experts' names routed.*peft\.method=lora"):
        load(save_mixture(tmp_path, "gpt_oss"), method="dora", target_modules=["q_proj", "experts"])


@pytest.mark.parametrize(
    ("name", "targets", "was_pefts_choice"),
    [
        ("gpt_oss", None, True),
        ("gpt_oss", None, False),
        ("qwen3_moe", None, True),
        ("qwen3_moe", ["gate_up_proj", "down_proj"], True),
    ],
)
def test_a_run_goes_on_with_the_adapter_that_it_began_with(
    name, targets, was_pefts_choice, tmp_path, monkeypatch
):
    folder, section = save_mixture(tmp_path / "model", name), {"r": 2, "target_modules": targets}
    with monkeypatch.context() as earlier_release:
        if was_pefts_choice:
            earlier_release.setattr(ExpertTargets, "apply", lambda *_: None)
        config = run_of(folder, tmp_path / "whole", steps=2) | {"peft": section}
        whole = thinkrl.train(config, progress=False)
    cut = shutil.ignore_patterns("model", "*0002")
    shutil.copytree(tmp_path / "whole", tmp_path / "cut", ignore=cut)

    assert thinkrl.export(tmp_path / "cut", tmp_path / "merged").from_base > 0
    there = {"train.output_dir": str(tmp_path / "cut")}
    resumed = thinkrl.train(config, there, resume=True, progress=False)

    weights = [load_file(r.model_dir / "adapter_model.safetensors") for r in (resumed, whole)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_weight_of_the_balancing_loss_shapes_a_run_from_scratch(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 8}
    losses = []
    for coef in (1e-6, 5.0):
        scratch = {"model_type": "mixtral", **sizes, **ASKING, "router_aux_loss_coef": coef}
        del scratch["aux_loss_coef"]
        config = run_of("builtin:characters", tmp_path / f"run{len(losses)}", steps=8)
        result = thinkrl.train(config, {"model.from_scratch": scratch}, progress=False)
        losses.append(result.metrics[-1]["aux_loss"])

    assert losses[1] < losses[0]


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize(
    "algorithm", few(["sft", "grpo", "reward_model", "ppo"], "grpo", "reward_model")
)
def test_settings_for_other_outputs_change_nothing(algorithm, fast_path, tmp_path):
    metrics = []
    for label, settings in (("usual", ASKING), ("odd", ODD_SETTINGS)):
        edit_config(folder := save_mixture(tmp_path / label, "mixtral"), settings)
        config = run_of(folder, tmp_path / f"{label}_run", algorithm)
        result = thinkrl.train(config, {"model.fast_path": fast_path}, progress=False)
        metrics.append(tiny.without_times(result.metrics)[-1])

    assert metrics[1] == pytest.approx(metrics[0], rel=1e-3, abs=1e-5)
    assert metrics[1]["aux_loss"] > 0
    assert json.loads((result.model_dir / "config.json").read_text())["output_router_logits"]


@pytest.mark.parametrize("name", ["gpt_oss", "llama"])
def test_such_settings_pass_the_check_and_the_export(name, tmp_path):
    folder = (tiny.save_model if name == "llama" else save_mixture)(tmp_path / "model", name)
    edit_config(folder, ODD_SETTINGS)
    config = run_of(folder, tmp_path / "run", "grpo") | LORA
    config["algorithm"]["learning_rate"] = 1e-3

    assert [item for item in thinkrl.check(config).items if item.status == "fault"] == []
    thinkrl.train(config, progress=False)
    assert thinkrl.export(tmp_path / "run", tmp_path / "merged").from_base > 0
