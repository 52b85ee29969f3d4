import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests import tiny
from thinkrl import InputError
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.devices import choose_dtype
from thinkrl.models.loading.source import ModelSource
from thinkrl.utils.accelerator import accelerator_of


def open_model(name, **settings):
    return ModelSource.open(ModelConfig(name=str(name), **{"device": "cpu", **settings}))


def test_half_precision_weights_are_trained_in_float32(tmp_path):
    tiny.make_model().bfloat16().save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    assert open_model(tmp_path).compute_dtype == torch.float32
    assert open_model(tmp_path, dtype="bfloat16").load(trainable=True).dtype == torch.float32
    assert open_model(tmp_path, dtype="bfloat16").load(trainable=False).dtype == torch.bfloat16


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_gpu_computes_in_bfloat16_only_if_it_has_it(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8 if native else 7, 5))
    assert choose_dtype("auto", torch.device("cuda:0")) == expected


def test_added_tokens_grow_the_embeddings_and_keep_the_old_rows(model_dir):
    source = open_model(model_dir, special_tokens=["<think>", "</think>"])
    model = source.load(trainable=True)
    assert source.tokenizer.encode("<think>", add_special_tokens=False) == [tiny.VOCAB_SIZE]
    assert model.lm_head.weight.shape[0] == tiny.VOCAB_SIZE + 2
    original = open_model(model_dir).load(trainable=True).lm_head.weight
    assert torch.equal(model.lm_head.weight[:-2], original)


def test_the_model_learns_of_its_end_of_turn_token(model_dir):
    model = open_model(model_dir).load(trainable=True)
    assert model.generation_config.eos_token_id == [tiny.EOS, tiny.END_OF_TURN]


def test_pickled_weights_are_refused(tmp_path):
    tiny.save_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(tiny.make_model().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        open_model(tmp_path).load(trainable=True)


def test_missing_tensors_are_not_filled_with_noise(tmp_path):
    tiny.save_model(tmp_path, "qwen2", auto_class=AutoModelForSequenceClassification)
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        open_model(tmp_path).load(trainable=True)


def test_faults_name_their_key(tmp_path, model_dir):
    with pytest.raises(InputError, match=r"model\.name: there is no folder"):
        open_model(tmp_path / "absent")
    with pytest.raises(InputError, match=r"model\.name: could not load 'nobody/nothing'"):
        open_model("nobody/nothing")
    with pytest.raises(InputError, match=r"model\.device"):
        open_model(model_dir, device="abacus")
    tiny.make_model("gpt2").save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"Did you mean .*model\?"):
        open_model(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        open_model(tmp_path / "model")


def test_no_kernels_are_fetched_from_the_hub(model_dir):
    source = ModelSource.open(ModelConfig(name=str(model_dir), device_map={"": "cpu"}))
    assert not source.load(trainable=False).use_kernels


def test_torchs_newer_tf32_switch_is_read():
    card = accelerator_of(torch.device("cuda:0"))
    assert not card.uses_tf32
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert card.uses_tf32
    finally:
        matmul.fp32_precision = before
