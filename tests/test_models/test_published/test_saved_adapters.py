"""Adapters that peft alone made are applied in full or refused, and every adapter exports."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import thinkrl
from tests import published, tiny
from tests.published import load_as_published, logits_of
from thinkrl.models import ModelConfig, ModelSource
from thinkrl.peft import load_for_inference

WEIGHTS = "adapter_model.safetensors"


def save_adapter(folder, model, config):
    """Return the logits that it gives."""
    torch.manual_seed(0)
    before, adapted = logits_of(model), peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    assert (logits_of(adapted) - before).abs().max() > 0.05
    return logits_of(adapted)


def lora(**options):
    options = {"target_modules": ["q_proj", "up_proj"], **options}
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options)


def rewrite(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def loaded(folder):
    return load_for_inference(ModelSource.open(ModelConfig(name=str(folder), device="cpu")))


def assert_is_applied(folder, expected):
    thinkrl.export(folder, merged := folder.with_name("merged"))
    for model in (loaded(folder), load_as_published(merged)):
        torch.testing.assert_close(logits_of(model), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "auto_class", "config"),
    [
        ("qwen3_5", hf.AutoModelForImageTextToText, lora(target_modules="all-linear")),
        ("qwen3_5", hf.AutoModelForCausalLM, lora(modules_to_save=["lm_head", "model.norm"])),
        ("qwen3_5", hf.AutoModelForCausalLM, lora(modules_to_save=["norm"])),
        ("qwen3_5", hf.AutoModelForCausalLM, lora(target_modules=r"model\.layers\.1\..*_proj")),
        ("qwen3_5", hf.AutoModelForCausalLM, lora(alpha_pattern={"^model.layers.0.*": 64})),
        ("qwen3_5_moe", hf.AutoModelForCausalLM, lora(target_parameters=["experts.down_proj"])),
        ("llama4", hf.AutoModelForCausalLM, lora(target_modules=["q_proj", "lm_head"])),
    ],
)
def test_an_adapter_of_either_class_is_applied(checkpoint, tmp_path, kind, auto_class, config):
    model = auto_class.from_pretrained(checkpoint(kind))
    assert_is_applied(tmp_path / "a", save_adapter(tmp_path / "a", model, config))


def test_an_adapter_from_before_transformers_moved_the_decoder_is_applied(checkpoint, tmp_path):
    config = lora(exclude_modules=".*vision_tower.*")
    expected = save_adapter(tmp_path / "a", load_as_published(checkpoint("gemma3")), config)
    moved = ("model.model.language_model.", "model.language_model.model.")
    rewrite(tmp_path / "a", lambda tensors: {k.replace(*moved): v for k, v in tensors.items()})
    assert_is_applied(tmp_path / "a", expected)


def test_a_text_classs_adapter_is_trained_further_for_the_checkpoints_own(
    checkpoint, train, tmp_path
):
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3_5"))
    expected = save_adapter(tmp_path / "a", model, lora())
    run = train(tmp_path / "a", overrides={"algorithm.learning_rate": 1e-6})
    further = peft.PeftModel.from_pretrained(
        load_as_published(checkpoint("qwen3_5")), run / "model", strict_adapter_check="error"
    )
    assert 0 < (logits_of(further) - expected).abs().max() < 1e-2


FAULTS = {
    "no name matches": lambda t: {k.replace("layers", "blocks"): v for k, v in t.items()},
    "a layer is missing": lambda t: {k: v for k, v in t.items() if "1.mlp" not in k},
    "a layer too many": lambda t: t | {k.replace(".1.", ".2."): v.clone() for k, v in t.items()},
    "a whole module is missing": lambda t: {k: v for k, v in t.items() if "norm" not in k},
    "another size": lambda t: {k: v[..., :-1].contiguous() for k, v in t.items()},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_adapter_that_does_not_fit_is_refused_wherever_it_is_named(
    checkpoint, train, tmp_path, fault
):
    folder, config = tmp_path / "a", lora(modules_to_save=["model.norm"])
    save_adapter(folder, load_as_published(checkpoint("llama")), config)
    rewrite(folder, FAULTS[fault])
    short = {"max_new_tokens": 1}
    for use in (
        lambda: thinkrl.export(folder, tmp_path / "merged"),
        lambda: thinkrl.generate({"model": str(folder), "rollout": short}, prompts=["1"]),
        lambda: train(folder),
    ):
        with pytest.raises(thinkrl.InputError, match="does not fit LlamaForCausalLM"):
            use()
    assert not (tmp_path / "merged").exists()


def test_an_activated_lora_is_refused(checkpoint, tmp_path):
    save_adapter(tmp_path, load_as_published(checkpoint("llama")), lora())
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    config["alora_invocation_tokens"] = [5, 6]
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(thinkrl.InputError, match="only after certain tokens"):
        loaded(tmp_path)


def test_an_adapter_in_the_folder_of_its_base_is_refused(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("llama"), tmp_path / "base")
    save_adapter(base, load_as_published(base), lora())
    with pytest.raises(thinkrl.InputError, match="folder of its own"):
        loaded(base)


def test_base_weights_in_an_adapter_are_applied_and_never_lost(checkpoint, train, tmp_path):
    model = load_as_published(checkpoint("llama"))
    model.lm_head.weight.data *= 2
    expected = save_adapter(tmp_path / "a", model, lora(target_modules=["lm_head"]))
    assert_is_applied(tmp_path / "a", expected)
    with pytest.raises(thinkrl.InputError, match="also replaces weights of its base"):
        train(tmp_path / "a")


@pytest.mark.parametrize(
    ("kind", "target"), [("llama", "lm_head"), ("llama", "embed_tokens"), ("gemma3", "lm_head")]
)
def test_an_adapter_on_tied_weights_exports_untied(train, tmp_path, kind, target):
    base = published.save_checkpoint(tmp_path / "base", kind, tie_word_embeddings=True)
    run = train(base, peft={"r": 2, "target_modules": [target]})
    expected = logits_of(peft.PeftModel.from_pretrained(load_as_published(base), run / "model"))
    assert (expected - logits_of(load_as_published(base))).abs().max() > 0.01
    assert_is_applied(run / "model", expected)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [5, 6]},
    ],
)
def test_pefts_other_ways_to_train_tied_weights_export(tmp_path, options):
    base = load_as_published(tiny.save_model(tmp_path / "base"))
    assert_is_applied(tmp_path / "a", save_adapter(tmp_path / "a", base, lora(**options)))


def test_a_target_that_cannot_be_merged_is_refused_before_training(checkpoint, train):
    """peft adapts a depthwise convolution if the rank is a multiple of its channels."""
    with pytest.raises(thinkrl.InputError, match="conv1d could not be exported"):
        train(checkpoint("qwen3_5_text"), peft={"r": 48, "target_modules": ["conv1d"]})


_MAMBA = {"n_groups": 1, "num_heads": 4, "head_dim": 16, "state_size": 4, "chunk_size": 8}
_ZAMBA = {
    "num_hidden_layers": 4,
    "layers_block_type": ["mamba", "hybrid"] * 2,
    "num_attention_heads": 4,
    "n_mamba_heads": 4,
    "mamba_d_state": 4,
    "chunk_size": 8,
}


@pytest.mark.parametrize(
    ("kind", "changes", "adapter"),
    [
        ("mamba2", _MAMBA, {"r": 2}),
        ("zamba2", _ZAMBA, {"r": 2}),
        ("deepseek_v3", {}, {"r": 2, "target_modules": ["o_proj", "up_proj"]}),
        ("gpt_oss", {}, {"method": "ia3"}),
        ("qwen3_5_text", {}, {"method": "ia3"}),
    ],
)
def test_a_new_adapter_finds_layers_that_train_and_export(train, tmp_path, kind, changes, adapter):
    base = tiny.save_model(tmp_path / "base", kind, **changes)
    thinkrl.export(train(base, peft=adapter), tmp_path / "out")
    before, after = (logits_of(load_as_published(path)) for path in (base, tmp_path / "out"))
    assert (after - before).abs().max() > 1e-3


def test_an_adapter_of_some_tokens_is_trained_further(train, tmp_path):
    base = tiny.save_model(tmp_path / "base", "gemma3_text")
    config = lora(trainable_token_indices=[31, 32])
    before = save_adapter(tmp_path / "a", load_as_published(base), config)
    assert not torch.allclose(logits_of(loaded(train(tmp_path / "a", "dpo") / "model")), before)
