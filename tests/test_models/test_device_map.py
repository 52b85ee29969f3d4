import gc
import tempfile

import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.devices import only_on_cuda
from tests.test_models.cases import few
from tests.test_rewards.episodes import make_episode
from thinkrl import InputError, generate, train
from thinkrl.data import Batch
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.peft.adapters import load_for_inference
from thinkrl.rewards.reward_model import RewardModelReward

MODULES = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm"]
MAPS = [
    ["cpu", "cpu", "disk", "cpu", "cpu"],
    ["disk", "cpu", "cpu", "disk", "disk"],
    ["disk"] * 5,
    pytest.param([0, 0, "cpu", "disk", 0], marks=[pytest.mark.gpu, only_on_cuda]),
]


def make_map(places, head="lm_head"):
    device_map = dict(zip([*MODULES, head], places, strict=True))
    return {**device_map, "model.rotary_emb": places[1]}


def load(folder, **settings):
    return load_for_inference(ModelSource.open(ModelConfig(name=str(folder), **settings)))


@pytest.mark.parametrize("places", MAPS, ids=str)
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_an_offloaded_model_answers_as_a_whole_one(architecture, places, tmp_path, caplog):
    folder = str(tiny.save_model(tmp_path, architecture))

    def answer(**settings):
        model = {"name": folder, "dtype": "float32", **settings}
        episodes = generate(
            {"model": model, "rollout": {"max_new_tokens": 5}}, prompts=["1+1=", "a"], samples=2
        )
        return Batch.from_traces([episode.traces[0] for episode in episodes])

    actual, expected = answer(device_map=make_map(places)), answer(device="cpu")

    assert caplog.text.count("a device map has spread its layers") == 1
    torch.testing.assert_close(dict(actual), dict(expected), atol=2e-4, rtol=0)


def test_a_model_that_fits_on_one_device_keeps_the_fast_path(model_dir, caplog):
    model = {"name": str(model_dir), "device_map": "sequential"}
    assert generate({"model": model, "rollout": {"max_new_tokens": 2}}, prompts=["a"])
    assert "plain path" not in caplog.text


@pytest.mark.parametrize("places", MAPS, ids=str)
@pytest.mark.parametrize("num_labels", few([1, 3], 1))
def test_an_offloaded_reward_model_scores_as_a_whole_one(num_labels, places, tmp_path):
    tiny.save_model(tmp_path, auto_class=AutoModelForSequenceClassification, num_labels=num_labels)
    episodes = [make_episode(answer) for answer in ("12", "a longer answer")]
    options = {"model": str(tmp_path), "class_index": num_labels - 1}
    spread = RewardModelReward(**options, device_map=make_map(places, "score"))

    expected = RewardModelReward(**options, device="cpu").score(episodes)

    # On a GPU, a reward model runs in half precision.
    assert spread.score(episodes) == pytest.approx(expected, abs=0.1 if 0 in places else 1e-4)
    assert any(weight.is_meta for weight in spread._scorer.model.parameters())


def test_the_offload_folder_lasts_as_long_as_the_model(model_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = load(model_dir, device_map=make_map(MAPS[0]))
    assert list(tmp_path.glob("thinkrl-offload-*"))
    del model
    gc.collect()
    assert not list(tmp_path.glob("thinkrl-offload-*"))


def test_training_is_refused_before_the_model_loads(config, no_model_loading):
    config["model"] = {"name": config["model"]["name"], "device_map": "auto"}
    with pytest.raises(InputError, match=r"inference only.*train\.distributed=fsdp"):
        train(config)


def test_faults_are_named(model_dir, tmp_path):
    offloading = make_map(MAPS[0])
    with pytest.raises(InputError, match="'device' has no effect beside device_map"):
        ModelConfig.parse({"name": "any", "device": "cpu", "device_map": "auto"})
    with pytest.raises(InputError, match="device_map: 'abacus' cannot be used"):
        load(model_dir, device_map={"": "abacus"})
    with pytest.raises(InputError, match=r"device_map.*model\.norm"):
        load(model_dir, device_map={"model.layers": "disk", "model.embed_tokens": "cpu"})
    with pytest.raises(InputError, match="cannot grow"):
        load(model_dir, device_map=offloading, special_tokens=["<think>"])
    adapter = peft.LoraConfig(task_type="CAUSAL_LM")
    peft.get_peft_model(load(model_dir, device="cpu"), adapter).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="thinkrl export"):
        load(tmp_path, device_map=offloading)
