"""Runs from before a checkpoint with a tower was loaded whole, and its tower was left alone."""

import shutil

import pytest
import torch

import thinkrl
from tests import tiny
from tests.published import is_in_tower, load_as_published, logits_of
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.training.saving.checkpoint_files import load_checkpoint


def as_earlier(patch):
    """Without knowing of towers, ThinkRL takes what `AutoModelForCausalLM` gives, and trains it."""
    for module in ("loading.source", "family", "policies.scalar", "vision.tower"):
        patch.setattr(f"thinkrl.models.{module}.has_tower", lambda _: False)


@pytest.mark.parametrize(
    ("kind", "algorithm", "adapter"),
    [
        pytest.param("qwen3_5", "ppo", None, marks=pytest.mark.exhaustive),
        ("qwen3_5", "sft", {"method": "adalora", "r": 2, "target_modules": ["up_proj"]}),
        ("gemma3", "ppo", None),
        pytest.param("gemma3", "dpo", {"r": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_it_resumes_to_the_same_end_and_exports(
    checkpoint, describe, monkeypatch, tmp_path, kind, algorithm, adapter
):
    config = describe(checkpoint(kind), algorithm, peft=adapter)
    config["train"] |= {"steps": 3, "save_every": 1, "keep_checkpoints": 3}
    with monkeypatch.context() as patch:
        as_earlier(patch)
        whole = thinkrl.train(config, progress=False)
    cut = shutil.copytree(whole.output_dir, tmp_path / "cut")
    for later in ("model", "critic", "checkpoints/step-000002", "checkpoints/step-000003"):
        shutil.rmtree(cut / later, ignore_errors=True)
    names = load_checkpoint(cut / "checkpoints/step-000001")["algorithm"]["engine"]["weights"]
    assert any(map(is_in_tower, names)) or not any("language_model" in name for name in names)

    resumed = thinkrl.train(config, {"train.output_dir": cut}, resume=True, progress=False)

    for lines in zip(*map(tiny.without_times, (resumed.metrics, whole.metrics)), strict=True):
        assert lines[0] == pytest.approx(lines[1], abs=1e-5)
    ends = (cut, whole.output_dir, whole.output_dir / "checkpoints/step-000003")
    logits = []
    for number, end in enumerate(ends):
        thinkrl.export(end, tmp_path / f"export{number}")
        logits.append(logits_of(load_as_published(tmp_path / f"export{number}")))
    torch.testing.assert_close(logits[1:], logits[:1] * 2, atol=1e-4, rtol=0)


def test_a_checkpoint_with_layers_that_the_model_lacks_is_still_refused(checkpoint):
    algorithm = ALGORITHM_REGISTRY["sft"](load_as_published(checkpoint("gemma3")))
    state = algorithm.state_dict()
    weights = state["engine"]["weights"]
    weights |= {name.replace("layers.1.", "layers.2."): w for name, w in weights.items()}
    with pytest.raises(thinkrl.InputError, match="those of another model"):
        algorithm.load_state_dict(state)
