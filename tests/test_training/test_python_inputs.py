"""Loaded models, rows and peft's configs give the run that their files would."""

import shutil

import datasets
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import thinkrl
from tests import tiny
from thinkrl import InputError

ROWS = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(8) for b in range(8)]
TOKENS = torch.tensor([[4, 9, 5, 11, 7]])


def logits_of(model):
    return model.eval()(input_ids=TOKENS).logits.detach()


def rewards_of(result):
    return [(line.get("reward/mean"), line.get("eval/reward")) for line in result.metrics]


@pytest.mark.parametrize(
    "given",
    [
        list,
        iter,
        datasets.Dataset.from_list,
        lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
        lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
        lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
    ],
    ids=["list", "iterator", "Dataset", "DatasetDict", "formatted", "DataFrame"],
)
def test_rows_train_as_their_file_does(given, config, tmp_path):
    config["train"]["steps"] = 2
    from_file = thinkrl.train(config, {"train.output_dir": tmp_path / "file"})
    assert rewards_of(thinkrl.train(config, {"data.train": given(ROWS)})) == rewards_of(from_file)


def test_a_run_of_objects_goes_on_from_the_command_line_after_a_move(config, cli, tmp_path):
    config |= {"model": tiny.make_model(seed=3), "peft": peft.LoraConfig(r=2)}
    config["data"] = {"train": ROWS[8:], "eval": datasets.Dataset.from_list(ROWS[:8])}
    with pytest.raises(InputError, match="does not say where its tokenizer is"):
        thinkrl.train(config)
    assert not (tmp_path / "run").exists()
    config["model"] = {"name": config["model"], "tokenizer": tiny.make_tokenizer()}
    shutil.move(thinkrl.train(config).output_dir, tmp_path / "moved")

    for command in (
        ("train", "--resume", "moved", "train.steps=5"),
        ("eval", "--config", "moved", "--out", "eval"),
        ("export", "moved", "--out", "exported"),
    ):
        status, _, errors = cli(*command)
        assert status == 0, errors
    assert tiny.read_jsonl(tmp_path / "moved/metrics.jsonl")[-1]["step"] == 5


def test_a_stream_must_be_passed_again(config, cli):
    config["data"] = {"train": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}
    run = thinkrl.train(config).output_dir
    status, _, errors = cli("train", "--resume", run, "train.steps=5")
    assert status == 2
    assert "data.train is a stream" in errors
    assert thinkrl.train(config, {"train.steps": 5}, resume=True).metrics[-1]["step"] == 5


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_loaded_model_is_trained_as_it_is_and_gets_the_result(is_edited, config, model_dir):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    if is_edited:
        model.model.norm.weight.data.mul_(3)
    start = logits_of(model)

    result = thinkrl.train(config | {"model": model}, {"algorithm.learning_rate": 1e-5})

    assert (result.output_dir / "inputs").exists() == is_edited
    saved = logits_of(AutoModelForCausalLM.from_pretrained(result.model_dir))
    assert torch.equal(logits_of(model), saved)
    assert 0 < (saved - start).abs().max() < 0.05


def test_a_model_in_bfloat16_keeps_a_small_update_on_average(config):
    model = tiny.make_model(hidden_size=128).bfloat16()
    start = tiny.flat_weights(model).float()
    config["model"] = {"name": model, "tokenizer": tiny.make_tokenizer()}
    result = thinkrl.train(config, {"algorithm.learning_rate": 2e-5, "train.steps": 1})
    update = tiny.flat_weights(AutoModelForCausalLM.from_pretrained(result.model_dir)) - start
    kept = (tiny.flat_weights(model) - start) @ update / (update @ update)
    assert kept == pytest.approx(1, abs=0.1)


def test_frozen_layers_are_not_trained_unasked(config):
    (model := tiny.make_model()).model.norm.requires_grad_(False)
    with pytest.raises(InputError, match=r"model\.norm\.weight is frozen"):
        thinkrl.train(config | {"model": model})


def test_a_peft_model_is_trained_further_and_gets_the_result(config, model_dir):
    settings = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir), settings)
    start = logits_of(model)

    result = thinkrl.train(config | {"model": model}, {"algorithm.learning_rate": 1e-5})

    base = AutoModelForCausalLM.from_pretrained(model_dir)
    plain = logits_of(base)
    saved = logits_of(peft.PeftModel.from_pretrained(base, result.model_dir))
    torch.testing.assert_close(logits_of(model), saved)
    assert 0 < (saved - start).abs().max() < 0.1 * (start - plain).abs().max()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"r": 4, "lora_alpha": 32, "target_modules": "all-linear", "use_rslora": True},
        {"target_modules": r".*\.1\.mlp\.up_proj", "modules_to_save": ["norm"], "use_dora": True},
        {"target_modules": ["q_proj"], "layers_to_transform": [1], "rank_pattern": {"q_proj": 3}},
    ],
)
def test_pefts_config_makes_the_adapter_that_peft_would(settings, config, model_dir):
    def described(model):
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        return shapes, [layer.scaling for layer in model.modules() if hasattr(layer, "lora_A")]

    seen, base = [], AutoModelForCausalLM.from_pretrained(model_dir)
    config |= {"peft": peft.LoraConfig(**settings), "callbacks": lambda run, _: seen.append(run)}
    thinkrl.train(config, {"train.steps": 1, "data.eval": None})
    expected = peft.get_peft_model(base, peft.LoraConfig(**settings))
    assert described(seen[0].model) == described(expected)


def test_the_other_functions_take_objects_and_leave_none_behind(model_dir, tmp_path):
    model, out = AutoModelForCausalLM.from_pretrained(model_dir), tmp_path / "out"
    out.mkdir()
    short = {"rollout.max_new_tokens": 4, "rollout.temperature": 0}
    episodes = thinkrl.generate(None, short, model=model, data=ROWS[:3])
    named = thinkrl.generate(None, short, model=model_dir, prompts=[r["prompt"] for r in ROWS[:3]])
    assert [e.completion for e in episodes] == [e.completion for e in named]

    config = {"rewards": [tiny.share_of_digits]}
    assert thinkrl.evaluate(config, short, model=model, data=ROWS[:5], out=out / "e")["rows"] == 5
    rows = [{"prompt": "?", "completion": "123"}]
    assert thinkrl.score(rows, tiny.share_of_digits, out=out / "s.jsonl")[0]["reward"] == 0.5
    assert sorted(path.name for path in out.iterdir()) == ["e", "s.jsonl"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": []}, "one or more|no rows"),
        ({"data.train": iter(["a", "b"])}, "a row is a dict"),
        ({"data.train": [{"prompt": "a", "check": len}]}, "the column 'check' cannot be stored"),
        ({"model": torch.nn.Linear(1, 1)}, "must be a transformers model"),
        ({"data.train": {"prompt": ["a"]}}, "Dataset.from_dict"),
        ({"peft": peft.LoraConfig}, "is a class"),
        ({"peft": peft.LoHaConfig()}, "LoHaConfig is not supported"),
        ({"train.steps": datasets.Dataset.from_list(ROWS)}, "a Dataset"),
    ],
)
def test_an_object_that_cannot_be_used_is_named_briefly(overrides, message, config, tmp_path):
    with pytest.raises(InputError, match=message) as raised:
        thinkrl.train(config, overrides)
    assert len(str(raised.value)) < 400
    assert not (tmp_path / "run").exists()
