import copy

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests import tiny
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import load_for_training
from thinkrl.peft.config import PeftConfig
from thinkrl.peft.merging import merged_tensors
from thinkrl.utils.errors import InputError

TOKENS = torch.arange(4, 24)[None]


def adapted(folder, method, architecture="llama", **options):
    tiny.save_model(folder, architecture, hidden_size=64)
    source = ModelSource.open(ModelConfig(name=str(folder), device="cpu"))
    return moved(
        load_for_training(source, "language", PeftConfig(method=method, **options), num_updates=10)
    )


@torch.no_grad()
def moved(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def assert_computes_the_same(model, tensors, folder):
    plain = AutoModelForCausalLM.from_pretrained(folder)
    twin, report = type(plain).from_pretrained(
        None, config=plain.config, state_dict=tensors, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    expected = model(TOKENS).logits
    assert (plain(TOKENS).logits - expected).abs().max() > 0.1
    torch.testing.assert_close(twin(TOKENS).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "phi", "mixtral", "gpt_oss"])
def test_the_tensors_are_the_checkpoints_and_a_tied_head(tmp_path, architecture):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, architecture))
    expected = load_file(tmp_path / "model.safetensors")
    expected.setdefault("lm_head.weight", model.get_input_embeddings().weight)
    tensors = list(merged_tensors(model))
    assert len(tensors) == len(expected)
    torch.testing.assert_close(dict(tensors), expected, atol=0, rtol=0)


def test_a_buffer_is_sent_if_the_checkpoint_holds_it():
    model = tiny.make_model()
    model.model.layers[0].mlp.register_buffer("router_bias", torch.ones(2))
    assert dict(merged_tensors(model)).keys() == model.state_dict().keys()


@pytest.mark.parametrize(
    ("method", "architecture"),
    [
        *((method, "phi") for method in ("lora", "dora", "ia3", "adalora")),
        *((method, "gpt2") for method in ("lora", "dora", "ia3")),
        ("qlora", "llama"),
        ("lora", "mixtral"),
    ],
)
def test_an_adapter_is_merged_and_the_model_is_untouched(tmp_path, method, architecture):
    model = adapted(tmp_path, method, architecture)
    before = copy.deepcopy(model.state_dict())
    list(merged_tensors(model))
    assert_computes_the_same(model, dict(merged_tensors(model)), tmp_path)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_embeddings_and_whole_modules_that_peft_trains_are_merged(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, "qwen2"))
    config = peft.LoraConfig(target_modules=["embed_tokens"], modules_to_save=["lm_head"])
    model = moved(peft.get_peft_model(model, config))
    assert_computes_the_same(model, dict(merged_tensors(model)), tmp_path)


def test_an_update_below_bfloat16s_resolution_is_kept():
    config = peft.LoraConfig(r=1, lora_alpha=1, target_modules=["q_proj"])
    model = peft.get_peft_model(tiny.make_model().bfloat16(), config)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    torch.nn.init.ones_(layer.base_layer.weight)
    torch.nn.init.ones_(layer.lora_A["default"].weight)
    torch.nn.init.constant_(layer.lora_B["default"].weight, 2**-12)
    merged = dict(merged_tensors(model))["model.layers.0.self_attn.q_proj.weight"]
    assert merged.unique().tolist() == [1 + 2**-12]


@pytest.mark.parametrize("method", ["lora", "dora", "ia3", "adalora"])
def test_sharded_parameters_are_gathered_a_layer_at_a_time(tmp_path, method):
    model = adapted(tmp_path, method)
    expected = {name: tensor.clone() for name, tensor in merged_tensors(model)}
    names, full, gathered = {id(w): name for name, w in model.named_parameters()}, {}, []
    for weight in model.parameters():
        full[id(weight)], weight.data = weight.data, torch.empty(0)

    def whole(weight):
        gathered.append(names[id(weight)])
        return full[id(weight)]

    tensors = {}
    for name, tensor in merged_tensors(model, whole=whole):
        tensors[name] = tensor
        assert "layers.0." not in name or not any("layers.1.mlp" in seen for seen in gathered)
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("prefix_tuning", {}, "virtual tokens"),
        ("p_tuning", {}, "virtual tokens"),
        ("lora", {"target_modules": ["lm_head"]}, "ties the two"),
    ],
)
def test_an_adapter_that_is_no_change_of_weights_is_refused(tmp_path, method, options, message):
    with pytest.raises(InputError, match=message):
        next(merged_tensors(adapted(tmp_path, method, **options)))
