"""Starting a run from random weights."""

import string

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinkrl
from tests import tiny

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
        ({"model.from_scratch": None}, "only a tokenizer"),
        ({"peft.method": "lora"}, "Remove any peft section"),
    ],
)
def test_faults_are_named(config, changes, message):
    with pytest.raises(thinkrl.InputError, match=message):
        thinkrl.train(config, changes)


def test_trained_weights_are_never_discarded(config, model_dir):
    with pytest.raises(thinkrl.InputError, match="would discard the weights"):
        thinkrl.train(config, {"model.name": str(model_dir)})
