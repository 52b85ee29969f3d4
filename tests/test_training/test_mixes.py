"""Epochs, lists of sources and the curriculum."""

import json
from collections import Counter
from statistics import fmean

import pytest

import thinkrl
from tests import tiny
from thinkrl import InputError

GREEDY = ["rollout.temperature=0"]


def rows(sign, count, column="prompt"):
    return [{column: f"{n}{sign}1="} for n in range(count)]


def prompts_of(result):
    """One for each group."""
    samples = tiny.read_jsonl(result.output_dir / "samples.jsonl")
    return list({(s["step"], s["group"]): s["prompt"] for s in samples}.values())


@pytest.fixture
def mixed(config, tmp_path):
    def file(name, content):
        return str(tiny.write_jsonl(tmp_path / f"{name}.jsonl", content))

    config["data"] = {
        "train": [
            {"path": file("sums", rows("+", 4)), "weight": 3},
            {"path": file("b", rows("-", 8, "q")), "name": "minus", "columns": {"prompt": "q"}},
        ],
        "eval": [file("near", rows("?", 2)), file("far", rows(":", 3))],
    }
    config["rollout"]["prompts_per_step"] = 4
    return config


def test_each_row_is_seen_once_in_each_epoch(config):
    config["data"] = {"train": rows("+", 6), "eval": None}
    result = thinkrl.train(config, {"train.epochs": 2, "train.lr_schedule": "linear"})
    assert [line["epoch"] for line in result.metrics] == [0.5, 1, 1.5, 2]
    assert result.metrics[-1]["learning_rate"] == pytest.approx(3e-3 / 4)
    assert set(Counter(prompts_of(result)).values()) == {2}
    assert thinkrl.train(config, {"train.epochs": 3}, resume=True).metrics[-1]["step"] == 6


def test_a_mix_keeps_its_weights_and_reports_each_source(mixed, tmp_path):
    result = thinkrl.train(mixed)

    assert Counter(prompt[1] for prompt in prompts_of(result)) == {"+": 12, "-": 4}
    last, samples = result.metrics[-1], tiny.read_jsonl(result.output_dir / "samples.jsonl")
    own = [s["reward"] for s in samples if s["step"] == 4 and "-" in s["prompt"]]
    assert last["sources/minus/reward"] == pytest.approx(fmean(own))
    assert (last["sources/sums/epoch"], last["sources/minus/epoch"]) == (3, 0.5)
    far = fmean(s["reward"] for s in result.samples_after if ":" in s["prompt"])
    assert last["eval/sources/far/reward"] == pytest.approx(far)
    summary = thinkrl.evaluate(result.output_dir, GREEDY, out=tmp_path / "eval")["sources"]
    assert {name: own["rows"] for name, own in summary.items()} == {"near": 2, "far": 3}
    assert summary["far"]["figures"]["reward"]["mean"] == pytest.approx(far)
    assert thinkrl.check(mixed, {"train.output_dir": tmp_path / "other"}).items


def test_a_run_says_how_often_it_will_pass_over_each_source(mixed, cli, tmp_path):
    (tmp_path / "mix.yaml").write_text(json.dumps(mixed))
    assert "sums 2.2, minus 0.38" in cli("train", "-c", "mix.yaml", "train.epochs=1")[2]


def test_without_weights_an_epoch_has_each_row_of_each_source_once(config):
    config["data"] = {"train": [rows("+", 20), rows("-", 30)]}
    result = thinkrl.train(config, {"train.epochs": 1})
    trained, held_out = prompts_of(result), [s["prompt"] for s in result.samples_after]
    assert Counter(prompt[-3] for prompt in held_out) == {"+": 2, "-": 3}
    assert sorted(trained + held_out) == sorted(r["prompt"] for r in rows("+", 20) + rows("-", 30))


def test_a_column_of_the_users_own_is_not_taken_for_a_mix(config):
    config["data"]["train"] = [row | {"source_name": "acme"} for row in rows("+", 20)]
    assert "acme" not in str(thinkrl.train(config, {"train.steps": 1}).metrics)


def test_an_offline_run_has_a_loss_for_each_held_out_set(config):
    del config["rollout"], config["rewards"]
    first, second = ([r | {"completion": text} for r in rows("+", 4)] for text in ("1", "abc"))
    config["data"] = {"train": [first, second], "eval": [first, second]}
    after = thinkrl.train(config, {"algorithm.name": "sft", "train.epochs": 1}).eval_after
    # With the end of the turn, the completions have 2 and 4 tokens.
    own = [after[f"eval/sources/rows_{n}/loss"] for n in (0, 1)]
    assert min(own) < after["eval/loss"] < max(own)


def is_a_sum(completion, prompt):
    return 1.0 if "+" in str(prompt) else tiny.share_of_digits(completion) / 2


def test_a_curriculum_passes_over_solved_prompts_and_resumes_exactly(mixed, tmp_path):
    mixed["rewards"], mixed["data"]["curriculum"] = [is_a_sum], {"retry": 1e-6}
    whole = thinkrl.train(mixed, {"train.output_dir": tmp_path / "whole"})
    assert sum("+" in prompt for prompt in prompts_of(whole)[8:]) == 0
    assert whole.metrics[-1]["data/solved"] == 4

    thinkrl.train(mixed, callbacks=[lambda run, _: run.step == 1 and run.stop()])
    resumed = thinkrl.train(mixed, resume=True)
    assert prompts_of(resumed) == prompts_of(whole)
    weights = (r.model_dir / "model.safetensors" for r in (whole, resumed))
    assert len({path.read_bytes() for path in weights}) == 1


def test_varied_scores_on_a_wider_scale_are_not_solved(config):
    config["rewards"] = [lambda completion: 3 + sum(map(ord, completion))]
    assert thinkrl.train(config, {"data.curriculum": True}).metrics[-1]["data/solved"] == 0


def test_a_curriculum_goes_on_when_every_prompt_is_solved(config):
    config |= {"rewards": [is_a_sum], "data": {"train": rows("+", 3), "eval": None}}
    assert len(prompts_of(thinkrl.train(config, {"data.curriculum": {"retry": 1e-9}}))) == 12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train.1.name": "sums"}, "two sources are named 'sums'"),
        ({"data.train.0.weight": 0}, r"data\.train\.0\.weight"),
        ({"data.eval.0.weight": 2}, "no effect on held-out rows"),
        ({"data.train.1.columns.prompt": "qq"}, "Did you mean 'q'"),
        ({"data.streaming": True, "train.epochs": 1}, "stream"),
        ({"data.eval": None, "train.early_stopping": 2}, "early_stopping"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(overrides, message, mixed, no_model_loading):
    with pytest.raises(InputError, match=message):
        thinkrl.train(mixed, overrides)
