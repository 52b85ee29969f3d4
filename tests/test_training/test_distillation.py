"""Distillation as users run it: from a config, with each kind of teacher."""

import json

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import thinkrl
from tests import tiny
from tests.test_integration.stand_in import StandIn
from thinkrl import InputError
from thinkrl.algorithms import Algorithm, AlgorithmConfig
from thinkrl.diagnostics.diagnosis import Diagnosis
from thinkrl.diagnostics.report.runs import describe_runs

ONE_STEP = {"train.steps": 1, "data.eval": None}


@pytest.fixture(scope="module")
def teacher_dir(tmp_path_factory):
    return str(tiny.save_model(tmp_path_factory.mktemp("teacher"), seed=1, hidden_size=48))


@pytest.fixture
def config(config, teacher_dir):
    del config["rewards"]
    return config | {
        "algorithm": {"name": "distill", "learning_rate": 3e-3},
        "teacher": teacher_dir,
    }


def test_the_run_follows_the_teacher_kl_and_never_speaks_of_rewards(config, cli, tmp_path):
    config["train"] |= {"steps": 12, "eval_every": 6, "save_every": 6}
    (tmp_path / "distill.yaml").write_text(yaml.safe_dump(config))

    status, output, errors = cli("train", "--config", "distill.yaml")

    assert status == 0
    assert "held-out teacher KL" in errors
    assert "Held-out KL to the teacher" in output
    assert "reward" not in (output + (tmp_path / "run/config.yaml").read_text()).replace(
        "max_reward", ""
    ).replace(str(tmp_path), "")
    assert "Warning" not in errors
    (run,) = describe_runs([tmp_path / "run"])
    gain, change = run["gain"], run["gain"]["change"]
    assert (gain["metric"], change["is_lower_better"], run["findings"]) == (
        "eval/teacher_kl",
        True,
        [],
    )
    assert change["mean"] == pytest.approx(gain["after"] - gain["before"])
    assert change["interval"][0] < change["mean"] < change["interval"][1] < 0
    assert change["better"] > change["worse"]
    best = json.loads((tmp_path / "run/checkpoints/best.json").read_text())
    assert best["metric"] == "eval/teacher_kl"


def test_check_measures_the_teacher_and_asks_for_no_reward(config, model_dir):
    items = {item.name: item for item in thinkrl.check(config).items}
    assert {item.status for item in items.values()} <= {"ok", "skipped"}
    assert "teacher" in items
    assert not {"rewards", "flat groups", "no reward"} & items.keys()
    same = {item.name: item for item in thinkrl.check(config, {"teacher": str(model_dir)}).items}
    assert "nothing to learn" in same["teacher"].text


def test_a_rising_kl_is_diagnosed(config):
    settings = thinkrl.load_config(config).model_dump(mode="json")
    for slope, expected in ((0.05, ["teacher_kl_rises"]), (-0.01, [])):
        lines = [
            {"step": n, "teacher_kl": 0.5 + slope * n, "rollout/truncated": 1} for n in range(1, 40)
        ]
        assert [found.name for found in Diagnosis(settings, lines).findings] == expected


@pytest.mark.parametrize("algorithm", [{}, {"name": "grpo", "teacher_coef": 1.0}])
def test_a_server_teaches_as_the_same_model_does_here(algorithm, config, teacher_dir, tmp_path):
    config["algorithm"] |= algorithm or {"sampled_token": True}
    config["rewards"] = ["tests.tiny:share_of_digits"]
    local = thinkrl.train(config, {"train.steps": 2})
    with StandIn(teacher_dir) as server:
        changes = {"teacher": {"server": server.url}, "train.output_dir": tmp_path / "served"}
        served = thinkrl.train(config, {"train.steps": 2, **changes})
    for name in ("teacher_kl", "grad_norm"):
        assert served.metrics[2][name] == pytest.approx(local.metrics[2][name], rel=1e-3)
    assert {"eval/teacher_kl", "eval/reward"} <= served.eval_after.keys()


def test_another_tokenizer_is_refused_before_any_weights_load(config, tmp_path, request):
    other = tiny.save_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(reverse=True))
    with StandIn(other) as server:
        request.getfixturevalue("no_model_loading")
        for teacher in (str(other), {"server": server.url}):
            with pytest.raises(InputError, match="another tokenizer"):
                thinkrl.train(config, {"teacher": teacher})


def kl_of(model, teacher, completion, prompt, teachers_prompt):
    """The sum over a completion, from transformers and its own chat template."""
    tokenizer = tiny.make_tokenizer()

    def logprobs(folder, text):
        chat = [{"role": "user", "content": text}]
        start = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        logits = AutoModelForCausalLM.from_pretrained(folder)(
            torch.tensor([start + completion])
        ).logits
        return logits[0, len(start) - 1 : -1].log_softmax(-1)

    own, theirs = logprobs(model, prompt), logprobs(teacher, teachers_prompt)
    return (own.exp() * (own - theirs)).sum().item()


@pytest.mark.parametrize("is_own_teacher", [False, True])
def test_written_completions_and_a_hint(is_own_teacher, config, model_dir, teacher_dir, tmp_path):
    turns = [{"role": "user", "content": "2+2="}, {"role": "assistant", "content": "four"}]
    rows = [{"prompt": "1+1=", "completion": "2", "tip": "one"}, {"messages": turns, "tip": "two"}]
    changes = {"data.train": str(tiny.write_jsonl(tmp_path / "written.jsonl", rows))}
    changes |= {
        "algorithm.on_policy": 0,
        "rollout.prompts_per_step": 2,
        "rollout.max_new_tokens": 3,
    }
    if is_own_teacher:
        changes["teacher"] = {"hint": "see {tip}"}

    (line,) = thinkrl.train(config, ONE_STEP | changes).metrics

    tokenizer, total = tiny.make_tokenizer(), 0
    for prompt, text, tip in (("1+1=", "2<eos>", "one"), ("2+2=", "fou", "two")):
        seen = (model_dir, f"{prompt}\n\nsee {tip}") if is_own_teacher else (teacher_dir, prompt)
        total += kl_of(
            model_dir, seen[0], tokenizer.encode(text, add_special_tokens=False), prompt, seen[1]
        )
    assert line["teacher_kl"] == pytest.approx(total / 5, rel=1e-3)
    assert line["rollout/truncated"] == 0.5


def test_a_mix_samples_its_share(config, tmp_path):
    thinkrl.train(config, {"algorithm.on_policy": 0.25, "rollout.prompts_per_step": 10})
    samples = tiny.read_jsonl(tmp_path / "run/samples.jsonl")
    written = [line for line in samples if line.get("notes")]
    assert 0.65 < len(written) / len(samples) < 0.85
    assert all(int(line["completion"]) == sum(map(int, line["prompt"][::2])) for line in written)


def first_is_right(completions, **columns):
    return [float(index % 4 == 0) for index in range(len(completions))]


def test_a_success_teaches_the_rest_of_its_group_and_a_resume_is_exact(config, tmp_path):
    config["teacher"] = {"hint": "like {successful_completion}", "update_rate": 0.3}
    config["rewards"] = [f"{__name__}:first_is_right"]
    config["rollout"] |= {"stop": list(tiny.CHARACTERS), "max_new_tokens": 4}
    whole = thinkrl.train(config, {"train.output_dir": tmp_path / "whole"})
    thinkrl.train(config, {"train.steps": 2, "train.eval_every": None})
    resumed = thinkrl.train(config, resume=True)

    assert whole.metrics[1]["rollout/has_teacher"] == 0.75
    assert whole.metrics[1]["grad_norm"] > 0
    assert tiny.without_times(resumed.metrics)[3:] == tiny.without_times(whole.metrics)[3:]


class TaughtConfig(AlgorithmConfig):
    needs_rewards = property(lambda self: False)
    needs_teacher = property(lambda self: True)


class Taught(Algorithm[TaughtConfig]):
    config_class = TaughtConfig

    def weigh(self, batch):
        return batch.with_columns(weights=batch["loss_mask"] / batch["loss_mask"].sum())

    def loss(self, part):
        return {"loss": (self.teacher_divergence(part, "jsd").divergence * part["weights"]).sum()}


class UntaughtConfig(AlgorithmConfig):
    needs_rewards = property(lambda self: False)


class Confident(Taught):
    config_class = UntaughtConfig

    def loss(self, part):
        return {"loss": (self.policy.score(part, ["entropy"]).entropy * part["weights"]).sum()}


def test_a_users_algorithm_gets_the_teacher_and_needs_no_reward(config, tmp_path):
    own = thinkrl.train(config, ONE_STEP | {"algorithm.name": f"{__name__}:Taught"})
    changes = {"algorithm.divergence": "jsd", "train.output_dir": tmp_path / "built_in"}
    built_in = thinkrl.train(config, ONE_STEP | changes)
    assert own.metrics[0]["loss"] == pytest.approx(built_in.metrics[0]["loss"])

    changes = {"algorithm.name": f"{__name__}:Confident", "train.output_dir": tmp_path / "alone"}
    alone = thinkrl.train(config, {"teacher": None, **changes})
    assert alone.eval_after["eval/loss"] < alone.eval_before["eval/loss"]


SERVER = {"teacher": {"server": "http://127.0.0.1:9"}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, "distill needs a teacher"),
        ({"algorithm.name": "grpo"}, "Set algorithm.teacher_coef"),
        ({"teacher": {"update_rate": 0.1}}, "give a hint"),
        ({"teacher": "http://127.0.0.1:9"}, "Put an address in teacher.server"),
        ({"teacher.update_rate": 0.1}, "unless the teacher is the student"),
        ({**SERVER, "algorithm.divergence": "jsd"}, "only the sampled tokens"),
        ({**SERVER, "rollout.temperature": 0.7}, "scores at temperature 1"),
        ({"algorithm.sampled_token": True, "algorithm.on_policy": 0.5}, "own samples"),
        ({"teacher": {"hint": "{successful_completion}"}}, "needs rewards"),
        ({"teacher": {"hint": "{soluton}"}}, r"line \d+, with its hint: teacher.hint has"),
        ({"algorithm.on_policy": 0.5, "data.columns.answer": None}, "data.columns.completion"),
        ({"algorithm": {"name": "dapo", "teacher_coef": 1}}, "Set it to false"),
        ({"algorithm": "grpo", "teacher": None, "rewards": []}, "grpo needs one"),
        ({"algorithm.reference_sync_every": 5}, "without a reference model"),
    ],
)
def test_what_cannot_work_is_refused_with_its_fix(changes, message, config, no_model_loading):
    with pytest.raises(InputError, match=message):
        thinkrl.train(config, changes)
