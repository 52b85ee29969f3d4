"""Each symptom is provoked by a real run, and healthy runs raise none."""

import math
import pickle
import random
import re
import statistics
from pathlib import Path

import pytest
import yaml

import thinkrl
from tests import tiny
from tests.test_integration.servers import settings
from tests.test_integration.stand_in import StandIn
from thinkrl.config.files import shipped_configs
from thinkrl.diagnostics.diagnosis import Diagnosis

WIDE = {"rollout.prompts_per_step": 11, "rollout.samples_per_prompt": 4}
# With these, a random model's answers end after a few tokens.
STOPS = {"rollout.stop": list("abcdefghijklm")}


def sevens(completion):
    return completion.count("7")


def variety(completion):
    return len(set(re.sub(r"<\w+>", "", completion))) / 6


def fails_on_some(completion):
    return len(completion) / (sum(map(ord, completion)) % 4)


def digits_unless_held_out(completion, held_out=False):
    share = tiny.share_of_digits(completion)
    return 1 - share if held_out else share


def findings_of(config, overrides):
    """Train, and diagnose from the files that the run wrote."""
    result = thinkrl.train(
        config, {"train.save_every": None, "algorithm.kl_coef": 0, **overrides}, progress=False
    )
    stored = yaml.safe_load((result.output_dir / "config.yaml").read_text())
    lines = tiny.read_jsonl(result.output_dir / "metrics.jsonl")
    return {finding.name: finding for finding in Diagnosis(stored, lines).findings}


PROVOKED = {
    "cut_off": ({"rollout.max_new_tokens": 1}, "Raise rollout.max_new_tokens"),
    "flat_rewards": (
        {**WIDE, "rewards": [lambda completion: 0], "rollout.max_new_tokens": 1, "train.steps": 8},
        "rollout.samples_per_prompt",
    ),
    "runaway_length": (
        {
            **WIDE,
            **STOPS,
            "rewards": [lambda completion: len(completion)],
            "rollout.max_new_tokens": 10,
            "algorithm.learning_rate": 1e-2,
            "train.steps": 9,
        },
        "algorithm.overlong_buffer",
    ),
    "failing_rewards": ({**WIDE, "rewards": [fails_on_some]}, "'fails_on_some'"),
    "no_scores": ({"rewards": [lambda completion: None]}, "not None"),
    "skipped_updates": (
        {"algorithm.name": "dr_grpo", "rewards": [lambda completion: 1e36 * sevens(completion)]},
        "algorithm.learning_rate",
    ),
}


@pytest.mark.parametrize("name", PROVOKED)
def test_a_real_run_is_told_of_its_symptom_once(name, config, caplog):
    overrides, setting = PROVOKED[name]

    finding = findings_of(config, {"data.eval": None, **overrides})[name]

    assert setting in finding.message
    assert caplog.text.count(finding.message[:25]) == 1
    assert f"Step {finding.step}: {finding.message}" in caplog.text


def test_too_high_a_learning_rate_blows_the_kl_up_and_collapses_the_entropy(config):
    overrides = {**WIDE, "rewards": [sevens], "data.eval": None, "train.steps": 13}
    overrides |= {"algorithm.learning_rate": 3e-2, "algorithm.kl_coef": 1e-4}
    findings = findings_of(config, overrides)
    assert "algorithm.kl_coef" in findings["kl_blow_up"].message
    assert "algorithm.entropy_coef" in findings["entropy_collapse"].message


def test_a_reward_that_rises_only_on_the_training_rows(config, tmp_path):
    rows = [{"prompt": f"{a}-{b}=", "held_out": True} for a in range(5) for b in range(5)]
    config["data"]["eval"] = str(tiny.write_jsonl(tmp_path / "eval.jsonl", rows))
    overrides = {**WIDE, "rewards": [digits_unless_held_out], "algorithm.learning_rate": 1e-2}
    finding = findings_of(config, {**overrides, "train.steps": 8})["held_out_falls"]
    assert "data.train" in finding.message


def test_a_run_that_wrecks_its_model_is_told_so(config, caplog):
    overrides = {**WIDE, "rewards": [variety]}
    overrides |= {"data.eval": None, "algorithm.kl_coef": 0, "train.save_every": 9}
    thinkrl.train(config, {**overrides, "train.steps": 3}, progress=False)
    assert "getting worse" not in caplog.text

    # So large a step leaves the model repeating a token or two.
    overrides |= {"algorithm.learning_rate": 1, "train.steps": 8}
    thinkrl.train(config, overrides, resume=True, progress=False)

    assert caplog.text.count("getting worse: the training reward has fallen") == 1


def test_stale_rollouts_drift_from_the_trainer(config, tmp_path):
    config["model"]["name"] = str(folder := tiny.save_model(tmp_path / "served"))
    config["rollout"] = {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 3}
    config["rewards"] = [lambda completion: sum(map(ord, completion))]
    with StandIn(folder) as server:
        config["rollout"] |= {"sampler": "vllm", "vllm": settings(server).model_dump()}
        overrides = {"rollout.max_staleness": 2, "algorithm.learning_rate": 5e-2, "data.eval": None}
        findings = findings_of(config, {**overrides, "train.steps": 4})
    assert "Lower rollout.max_staleness" in findings["sampler_drift"].message


def test_a_tiny_run_that_learns_raises_none(config):
    def ends_well(completion):
        return float(completion[-1:] in list("abc"))

    overrides = {**WIDE, **STOPS, "rewards": [ends_well]}
    overrides |= {"rollout.temperature": 0.8, "rollout.max_new_tokens": 10, "train.steps": 8}
    assert findings_of(config, overrides) == {}
    lines = tiny.read_jsonl(Path(config["train"]["output_dir"], "metrics.jsonl"))[1:]
    assert lines[-1]["reward/mean"] > lines[0]["reward/mean"]
    assert all(line["mismatch_gap"] < 1e-5 for line in lines)


@pytest.mark.parametrize("run", tiny.read_jsonl(Path(__file__).with_name("quickstart_logs.jsonl")))
def test_the_quickstart_raises_none(run):
    """The logs are SmolLM2-135M's, for three seeds. They start with flat, cut-off groups."""
    lines = [dict(zip(run, values, strict=True)) for values in zip(*run.values(), strict=True)]
    config = thinkrl.load_config(shipped_configs()["grpo"]).model_dump(mode="json")
    assert Diagnosis(config, lines).findings == []


GRPO = {
    "algorithm": {"advantage": "group_mean"},
    "rewards": [{"name": "math"}],
    "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4},
}


def noisy_line(rng, step):
    """A step of a steady run whose prompts differ widely: hard or easy, short or long."""
    groups = [[rng.random() < p for _ in range(4)] for p in rng.choices([0, 0.2, 0.9], k=4)]
    lengths = [min(rng.lognormvariate(4.5, 0.8), 256) for _ in groups]
    rewards, held_out = sum(groups, []), [rng.random() < 0.4 for _ in range(50)]  # noqa: RUF017
    line = {
        "step": step,
        "reward/mean": statistics.fmean(rewards),
        "reward/std": statistics.pstdev(map(float, rewards)),
        "reward/flat_groups": statistics.fmean(len(set(group)) == 1 for group in groups),
        "reward/math/failures": float(rng.random() < 0.1),
        "rollout/length": statistics.fmean(lengths),
        "rollout/truncated": statistics.fmean(length == 256 for length in lengths),
        "rollout/entropy": rng.lognormvariate(-2, 0.5),
        "kl": 0.05 if rng.random() > 0.01 else 500,
        "mismatch_gap": rng.uniform(0.01, 0.04),
    }
    if step % 50 == 0:
        error = statistics.stdev(map(float, held_out)) / math.sqrt(50)
        line |= {"eval/reward": statistics.fmean(held_out), "eval/reward_stderr": error}
    return line


def test_noise_and_spikes_raise_no_alarm_and_take_no_memory():
    rng, diagnosis, sizes = random.Random(0), Diagnosis(GRPO), []
    for step in range(1, 3001):
        diagnosis.log(step, noisy_line(rng, step))
        if step in (300, 3000):
            sizes.append(len(pickle.dumps([vars(s) for s in diagnosis._trends._series.values()])))
    assert diagnosis.findings == []
    assert sizes[0] == sizes[1]


def names(lines, config=GRPO):
    history = [{"step": step, **line} for step, line in enumerate(lines, start=1)]
    return [finding.name for finding in Diagnosis(config, history).findings]


@pytest.mark.parametrize(("last_reward", "expected"), [(0.6, []), (0.2, ["runaway_length"])])
def test_longer_answers_are_healthy_if_they_fit_and_pay(last_reward, expected):
    start = {"rollout/length": 100, "rollout/truncated": 0, "reward/mean": 0.2, "reward/std": 0.4}
    later = {**start, "rollout/length": 500, "reward/mean": last_reward}
    assert names([start] * 8 + [later] * 8) == expected


@pytest.mark.parametrize(
    ("training", "held_out", "expected"),
    [
        (0.3, 0.2, ["reward_falls"]),
        (0.3, 0.35, []),
        (0.7, 0.2, ["held_out_falls"]),
        (0.7, 0.7, []),
    ],
)
def test_a_fall_in_held_out_reward_is_told_by_what_training_did(training, held_out, expected):
    def steps(mean):
        return [{"reward/mean": mean, "reward/std": 0.5}] * 8

    first, last = ({"eval/reward": r, "eval/reward_stderr": 0.03} for r in (0.4, held_out))
    assert names([first, *steps(0.4), *steps(training), last]) == expected


def test_one_prompt_a_step_is_noisy_and_no_fall():
    rng, config = random.Random(0), {"rollout": {"prompts_per_step": 1}}
    means = rng.choices([0, 0.25, 1], [4, 1, 4], k=2000)
    lines = [{"reward/mean": mean, "reward/std": 0.43 * (0 < mean < 1)} for mean in means]
    assert names(lines, config) == []


def test_training_reward_may_fall_if_the_rows_are_in_order():
    lines = [{"reward/mean": mean, "reward/std": 0.4} for mean in [0.8] * 8 + [0.2] * 8]
    assert names(lines) == ["reward_falls"]
    assert names(lines, {**GRPO, "data": {"shuffle": False}}) == []


def test_without_a_group_baseline_flat_groups_are_harmless():
    line = {"reward/mean": 0.5, "reward/std": 0.5, "reward/flat_groups": 1}
    ppo = {**GRPO, "algorithm": {"advantage": "gae"}}
    assert names([line] * 20) == ["flat_rewards"]
    assert names([line] * 20, ppo) == names([line] * 20, {**GRPO, "step_scorer": "prm"}) == []
    assert names([{**line, "reward/std": 0}] * 20, ppo) == ["flat_rewards"]


def test_without_logprobs_a_collapse_shows_in_the_answers():
    lines = [{"rollout/entropy": None, "rollout/answer_entropy": h} for h in [1.3] * 8 + [0] * 8]
    assert names(lines) == ["entropy_collapse"]


def test_a_gap_that_climbs_is_drift_unless_staleness_or_the_user_explains_it():
    climbing = [{"mismatch_gap": gap} for gap in [0.005] * 8 + [0.08] * 3]
    assert names(climbing) == ["sampler_drift"]
    assert names(climbing, {"rollout": {"max_staleness": 1}}) == []
    assert names([{"mismatch_gap": 0.3}] * 9, {"rollout": {"vllm": {"max_gap": 0.5}}}) == []


def test_a_resumed_run_repeats_nothing_and_misses_nothing(caplog):
    line = {"rollout/truncated": 1.0, "kl": math.nan}
    history = [{"step": 1, "skipped_updates": 1, **line}, {"step": 2, **line}]
    diagnosis = Diagnosis(GRPO, history)
    assert caplog.text == ""

    diagnosis.log(3, {"skipped_updates": 1, **line})

    assert [(f.name, f.step) for f in diagnosis.findings] == [
        ("skipped_updates", 1),
        ("cut_off", 3),
    ]
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    ("name", "sick", "healthy"),
    [
        ("cut_off", {"rollout/truncated": 0.6}, {"rollout/truncated": 0.4}),
        ("out_of_turns", {"rollout/out_of_turns": 0.6}, {"rollout/out_of_turns": 0.4}),
        ("failing_tools", {"tools/look/error_rate": 0.9}, {"tools/look/error_rate": 0.2}),
        ("unscored_rows", {"reward/abstained": 0.5}, {"reward/abstained": 0.05}),
        (
            "failing_rewards",
            {"reward/rare/failures": 1, "reward/rare/applied": 4},
            {"reward/rare/failures": 1, "reward/rare/applied": 16},
        ),
    ],
)
def test_a_share_that_persists_is_named_unless_it_is_ignored(name, sick, healthy):
    assert names([sick] * 10) == names([sick] * 3, {**GRPO, "train": {"steps": 3}}) == [name]
    assert names([healthy] * 10) == []
    assert names([sick] * 10, {**GRPO, "train": {"ignore_diagnoses": [name]}}) == []


def test_an_unknown_diagnosis_cannot_be_ignored(config):
    with pytest.raises(thinkrl.InputError, match="Did you mean 'cut_off'"):
        thinkrl.load_config(config, ["train.ignore_diagnoses=cutoff"])
