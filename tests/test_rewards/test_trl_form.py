"""Functions as people write them for TRL."""

import math

import pytest

import thinkrl
from tests import tiny
from thinkrl import InputError


def sums(completions, task, ground_truth, **kwargs):
    return [
        len(completion[0]["content"]) / 6 + gold if kind == "sum" else None
        for completion, kind, gold in zip(completions, task, ground_truth, strict=True)
    ]


async def words(prompts, completions, **kwargs):
    assert all(prompt[-1]["role"] == "user" for prompt in prompts)
    return [math.nan if word is None else -len(word) for word in kwargs["word"]]


@pytest.fixture
def mixed(config, tmp_path):
    """Each kind of row lacks the other's column."""
    rows = [{"task": "sum", "ground_truth": 10}] * 8 + [{"task": "word", "word": "abc"}] * 8
    rows = [
        {"prompt": [{"role": "user", "content": f"{r['task']}{i}"}], **r}
        for i, r in enumerate(rows)
    ]
    config["data"] = {"train": str(tiny.write_jsonl(tmp_path / "mixed.jsonl", rows)), "eval": None}
    config["data"]["shuffle"] = False
    return config


def samples_of(config, rewards):
    result = thinkrl.train(config, {"rewards": rewards}, progress=False)
    return tiny.read_jsonl(result.output_dir / "samples.jsonl"), result.metrics


def test_a_pair_that_each_abstain_on_the_others_rows(mixed):
    samples, metrics = samples_of(mixed, [sums, words])
    assert {sample["prompt"][0]["content"][:3] for sample in samples} == {"sum", "wor"}
    for sample in samples:
        is_sum = sample["prompt"][0]["content"].startswith("sum")
        own = len(sample["completion"]) / 6 + 10 if is_sum else -3
        assert sample["rewards"] == {
            "sums": own if is_sum else None,
            "words": None if is_sum else own,
        }
        assert sample["reward"] == own
    assert all(line["reward/unscored"] == 0 for line in metrics)


def test_any_reward_can_be_kept_to_some_rows(mixed):
    samples, _ = samples_of(mixed, [{"name": "math", "only": {"task": "sum"}}, words])
    for sample in samples:
        is_sum = sample["prompt"][0]["content"].startswith("sum")
        assert (sample["rewards"]["math"] is not None) == is_sum


def get_overlong(limit, floor=-1.0):
    class Overlong:
        __name__ = "overlong"

        def __call__(self, completion_ids, **kwargs):
            return [floor * (len(ids) > limit) for ids in completion_ids]

    return Overlong()


def test_a_function_that_makes_the_reward_gets_the_options(mixed):
    named = {"name": f"{__name__}:get_overlong", "limit": 0, "floor": -2}
    samples, _ = samples_of(mixed, [named, get_overlong(99)])
    assert {tuple(sample["rewards"].items()) for sample in samples} == {
        (("get_overlong", -2), ("overlong", 0))
    }


def test_the_trainers_state_and_its_logs_are_there(mixed):
    def paced(completions, trainer_state, log_metric, log_extra, **kwargs):
        log_metric("count", len(completions))
        log_extra("echo", [completion[0]["content"] for completion in completions])
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    samples, metrics = samples_of(mixed, [paced])
    assert [line["reward/mean"] for line in metrics] == [0, 0.25, 0.5, 0.75]
    assert {line["reward/paced/count"] for line in metrics} == {12}
    assert all(sample["notes"] == {"echo": sample["completion"]} for sample in samples)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, solution, **kwargs: [], "takes 'solution', but no row has"),
        ({"name": "math", "only": {"task": "maths"}}, "no row has {'task': 'maths'}"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_a_reward_that_fits_no_row_is_refused(mixed, reward, message):
    with pytest.raises(InputError, match=message):
        samples_of(mixed, [reward])
