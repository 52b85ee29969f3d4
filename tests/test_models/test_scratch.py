"""Starting a run from random weights."""

import json
import string

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinkrl
from tests import published, tiny

SIZES = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture
def config(config):
    config["model"] |= {"name": "builtin:characters", "from_scratch": SIZES}
    config["train"]["steps"] = 1
    return config


def test_the_result_loads_in_transformers_and_follows_the_seed(config, tmp_path):
    weights = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        thinkrl.train(config, {"train.output_dir": tmp_path / name, "train.seed": seed})
        model = AutoModelForCausalLM.from_pretrained(tmp_path / name / "model")
        weights.append(tiny.flat_weights(model))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "a" / "model")

    assert torch.equal(weights[0], weights[1])
    assert (weights[0] - weights[2]).abs().max() > 0.02
    assert (model.config.hidden_size, model.config.vocab_size) == (16, len(tokenizer))
    assert tokenizer.decode(tokenizer.encode(string.printable)) == string.printable


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.from_scratch.model_type": "lama"}, "'lama' is not known.*llama"),
        ({"model.from_scratch.hiden_size": 8}, "not a setting of llama.*hidden_size"),
        ({"model.from_scratch.hidden_size": "wide"}, "model.from_scratch: .*hidden_size"),
        ({"model.from_scratch.n_layers": 1}, "n_layers is not a setting of llama"),
        (
            {"model.from_scratch": {"model_type": "gemma3", "text_config": {"hiden_size": 8}}},
            "text_config.hiden_size is not a setting of gemma3_text",
        ),
        ({"model.from_scratch": None}, "only a tokenizer"),
        ({"peft.method": "lora"}, "Remove any peft section"),
    ],
)
def test_faults_are_named(config, changes, message):
    with pytest.raises(thinkrl.InputError, match=message):
        thinkrl.train(config, changes)


def trained_from(config, sizes):
    config["model"]["from_scratch"] = sizes
    return published.load_as_published(thinkrl.train(config).model_dir)


def test_keys_that_a_config_takes_without_listing_them_are_used(config):
    sizes = {"model_type": "gemma3_text", **published.SIZES, "vocab_size": 128}
    saved = trained_from(config, {**sizes, "rope_theta": 500.0, "sliding_window_pattern": 2}).config
    assert saved.rope_parameters["full_attention"]["rope_theta"] == 500
    assert saved.layer_types == ["sliding_attention", "full_attention"]


@pytest.mark.parametrize("kind", ["gpt_oss", "granitemoehybrid", "gemma4"])
def test_a_saved_config_trains_with_all_that_it_holds(config, kind):
    saved = json.loads(published.make_config(kind).to_json_string(use_diff=False))
    saved |= {"quantization_config": {"quant_method": "mxfp4"}, "transformers.js_config": {}}
    assert trained_from(config, saved).config.model_type == kind


@pytest.mark.parametrize(
    ("kind", "text_kind"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")]
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_without_a_towers_sizes_only_the_language_model_is_made(config, kind, text_kind, is_nested):
    sizes = {key: value for key, value in SIZES.items() if key != "model_type"}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    sizes = {"model_type": kind, **({"text_config": sizes} if is_nested else sizes)}
    saved = trained_from(config, sizes).config
    assert (saved.model_type, saved.hidden_size, saved.vocab_size) == (text_kind, 16, 105)


def test_trained_weights_are_never_discarded(config, model_dir):
    with pytest.raises(thinkrl.InputError, match="would discard the weights"):
        thinkrl.train(config, {"model.name": str(model_dir)})
