"""Checkpoints whose weights are published in MXFP4, FP8 or NF4."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import thinkrl
from tests import tiny
from tests.published import load_as_published, logits_of, tensors_of
from tests.test_integration.servers import KEY, settings
from tests.test_integration.stand_in import StandIn

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def mxfp4(name, weight):
    """Return random experts as stored, two to a byte under a power of two, and their value."""
    if not name.endswith(("gate_up_proj", "down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    value = torch.cat([E2M1, -E2M1])[codes] * 2.0 ** exponents[..., None]
    stored = {
        f"{name}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).byte(),
        f"{name}_scales": (exponents + 127).byte(),
    }
    return stored, value.flatten(2).mT


def fp8(name, weight):
    """Return a projection as stored, with a scale for each block of 16 by 16, and its value."""
    if "language_model" not in name or not name.endswith("_proj.weight"):
        return {name: weight}, weight
    scales = 2.0 ** torch.randint(-6, -3, (weight.shape[0] // 16, weight.shape[1] // 16))
    spread = torch.kron(scales, torch.ones(16, 16))
    rounded = (weight / spread).to(torch.float8_e4m3fn)
    return {name: rounded, f"{name}_scale_inv": scales}, rounded.float() * spread


METHODS = {
    "mxfp4": ("gpt_oss", mxfp4, {}),
    "fp8": ("mistral3", fp8, {"weight_block_size": [16, 16]}),
    "awq": ("llama", lambda name, weight: ({name: weight}, weight), {}),
}


@pytest.fixture
def quantized(checkpoint, tmp_path):
    """Gives such a checkpoint, and the values of its weights."""

    def make(method):
        kind, quantize, options = METHODS[method]
        folder, stored, values = shutil.copytree(checkpoint(kind), tmp_path / method), {}, {}
        torch.manual_seed(0)
        for name, weight in tensors_of(folder).items():
            tensors, values[name] = quantize(name, weight)
            stored |= tensors
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {"quant_method": method, **options}
        (folder / "config.json").write_text(json.dumps(config))
        return folder, values

    return make


@pytest.mark.parametrize("adapter", [None, {"target_modules": ["q_proj"]}])
@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_it_trains_dequantized(quantized, train, tmp_path, monkeypatch, method, adapter):
    # Left to itself, transformers dequantises only on a machine that lacks the kernels.
    for quantizer in ("mxfp4.Mxfp4HfQuantizer", "finegrained_fp8.FineGrainedFP8HfQuantizer"):
        check = f"transformers.quantizers.quantizer_{quantizer}.validate_environment"
        monkeypatch.setattr(check, lambda *_, **__: None)
    folder, values = quantized(method)
    run = train(folder, overrides={"algorithm.learning_rate": 1e-5}, peft=adapter)
    thinkrl.export(run, tmp_path / "plain")
    assert not hasattr(load_as_published(tmp_path / "plain").config, "quantization_config")
    trained = tensors_of(tmp_path / "plain")
    torch.testing.assert_close(trained, values, atol=1e-4, rtol=0)
    assert not all(torch.equal(trained[name], values[name]) for name in values)


@pytest.mark.parametrize("adapter", [None, {}])
def test_a_checkpoint_in_nf4_trains_and_exports(checkpoint, train, tmp_path, adapter):
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained(checkpoint("llama"), quantization_config=nf4)
    model.save_pretrained(tmp_path / "nf4")
    tiny.make_tokenizer().save_pretrained(tmp_path / "nf4")
    run = train(tmp_path / "nf4", overrides={"algorithm.learning_rate": 1e-5}, peft=adapter)
    thinkrl.export(run, tmp_path / "plain")
    gap = logits_of(load_as_published(tmp_path / "plain")) - logits_of(
        model.dequantize(torch.float32)
    )
    assert 0 < gap.abs().max() < 0.02


@pytest.mark.parametrize(
    ("method", "adapter", "message"),
    [
        ("awq", None, "quantised by awq.*Name the unquantised model"),
        ("awq", {}, "quantised by awq"),
        ("mxfp4", {"method": "qlora"}, "Set peft.method=lora"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_what_cannot_be_dequantized_is_refused(quantized, train, method, adapter, message):
    with pytest.raises(thinkrl.InputError, match=message):
        train(quantized(method)[0], peft=adapter)


@pytest.mark.usefixtures("no_model_loading")
def test_a_server_of_the_quantized_checkpoint_is_refused(quantized, checkpoint, train, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    with StandIn(checkpoint("gpt_oss"), key=KEY, quantization="mxfp4") as server:
        rollout = {"rollout.sampler": "vllm", "rollout.vllm": settings(server).model_dump()}
        with pytest.raises(thinkrl.InputError, match="would be sent dequantised weights"):
            train(quantized("mxfp4")[0], "grpo", rollout)
