import io
import json
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock
from rich.console import Console
from transformers import AutoModelForCausalLM, AutoTokenizer

import thinkrl
from tests import tiny
from thinkrl import InputError
from thinkrl.training.progress import ProgressTracker


def train(config, resume=False, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return thinkrl.train(config, overrides, resume=resume, progress=False)


def weights_of(result):
    return tiny.flat_weights(AutoModelForCausalLM.from_pretrained(result.model_dir))


@pytest.mark.parametrize(
    "architecture",
    [
        "qwen3",
        "bloom",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("llama", "gpt2")),
    ],
)
def test_a_tiny_model_learns_and_loads_in_plain_transformers(config, tmp_path, architecture):
    folder = tiny.save_model(tmp_path / "start", architecture, initializer_range=0.05)

    result = train(config, model__name=folder, train__steps=35, train__save_every=None)

    rewards = [line["reward/mean"] for line in result.metrics[1:]]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.2
    model = AutoModelForCausalLM.from_pretrained(result.model_dir)
    tokenizer = AutoTokenizer.from_pretrained(result.model_dir)
    sample = result.samples_after[0]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": sample["prompt"]}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    answer = model.generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == sample["completion"]


def test_the_run_folder_keeps_the_contract(config):
    config["train"] |= {"steps": 5, "eval_every": 2, "warmup_steps": 2, "keep_best": False}
    result = train(config)

    folder, metrics = result.output_dir, result.metrics
    assert metrics == tiny.read_jsonl(folder / "metrics.jsonl")
    assert [line["step"] for line in metrics if "eval/reward" in line] == [0, 2, 4, 5]
    assert [line["learning_rate"] for line in metrics[1:]] == [1.5e-3, *[3e-3] * 4]
    samples = tiny.read_jsonl(folder / "samples.jsonl")
    assert {"step", "prompt", "completion", "reward", "status"} <= samples[0].keys()
    for line in metrics[1:]:
        assert {"loss", "grad_norm", "time/step", "reward/share_of_digits/mean"} <= line.keys()
        rewards = [
            tiny.share_of_digits(s["completion"]) for s in samples if s["step"] == line["step"]
        ]
        assert line["reward/mean"] == pytest.approx(sum(rewards) / 12)
    checkpoints = sorted(str(p.relative_to(folder)) for p in folder.glob("checkpoints/*/*"))
    assert (folder / "report.html").is_file()
    assert checkpoints == [
        f"checkpoints/step-00000{step}/{name}"
        for step in (4, 5)
        for name in (
            "checksums.json",
            "state.json",
            "tensors-00001-of-00001.safetensors",
            "tensors.safetensors.index.json",
        )
    ]
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    assert (stored["format_version"], stored["algorithm"]["clip_high"]) == (1, 0.2)
    # A wheel's version may lack the tag of its build, such as +cu130.
    assert torch.__version__.split("+")[0] == stored["library_versions"]["torch"].split("+")[0]
    assert thinkrl.load_config(folder / "config.yaml").train.steps == 5


def test_the_fast_and_plain_paths_give_the_same_run(config, tmp_path):
    # Adam's eps is raised, as it would otherwise blow rounding in near-zero gradients up.
    settings = {"rollout__temperature": 0.8, "algorithm__epochs": 2, "algorithm__adam_eps": 1e-4}
    fast = train(config, train__activation_checkpointing=True, **settings)
    plain = train(config, model__fast_path=False, train__output_dir=tmp_path / "plain", **settings)
    for lines in zip(
        tiny.without_times(fast.metrics), tiny.without_times(plain.metrics), strict=True
    ):
        assert lines[0] == pytest.approx(lines[1], rel=1e-3, abs=1e-5)


def test_another_seed_gives_other_samples(config, tmp_path):
    runs = [
        train(config, data__shuffle=False, train__seed=seed, train__output_dir=tmp_path / str(seed))
        for seed in (1, 2)
    ]
    first, second = (tiny.read_jsonl(run.output_dir / "samples.jsonl")[:12] for run in runs)
    assert len({sample["completion"] for sample in first + second}) > 20


def failing_after(num_calls, error):
    calls = iter(range(1 + num_calls))  # The first call is the rehearsal.

    def share_of_digits(completions, **columns):
        if next(calls, None) is None:
            raise error
        return [tiny.share_of_digits(completion) for completion in completions]

    return share_of_digits


@pytest.mark.parametrize(
    ("num_calls", "error", "raised"),
    [
        (2, KeyboardInterrupt(), KeyboardInterrupt),  # before the first checkpoint
        # a step after one
        pytest.param(4, KeyboardInterrupt(), KeyboardInterrupt, marks=pytest.mark.exhaustive),
        (4, RuntimeError("judge is down"), InputError),  # saves where it is
        (7, RuntimeError("judge is down"), InputError),  # in the last evaluation
    ],
)
def test_an_interrupted_run_resumes_exactly(config, tmp_path, num_calls, error, raised):
    settings = {
        "train__steps": 6,
        "train__lr_schedule": "cosine",
        "algorithm__minibatches": 2,
        "model__special_tokens": ["<think>"],
    }
    whole = train(config, train__output_dir=tmp_path / "whole", **settings)
    with pytest.raises(raised):
        train(config, rewards=[failing_after(num_calls, error)], **settings)
    if raised is InputError:
        assert (tmp_path / f"run/checkpoints/step-00000{num_calls - 1}").exists()

    resumed = train(config, resume=True, **settings)

    assert torch.equal(weights_of(resumed), weights_of(whole))
    assert tiny.without_times(resumed.metrics) == tiny.without_times(whole.metrics)
    samples = [(run.output_dir / "samples.jsonl").read_text() for run in (resumed, whole)]
    assert samples[0] == samples[1]


def test_a_finished_run_can_be_extended_past_a_damaged_checkpoint(config, tmp_path, caplog):
    whole = train(config, train__steps=6, train__output_dir=tmp_path / "whole")
    train(config)
    (tmp_path / "run/checkpoints/step-000004/tensors-00001-of-00001.safetensors").write_bytes(
        b"torn"
    )

    resumed = train(tmp_path / "run/config.yaml", resume=True, train__steps=6)

    assert "step-000004 is damaged" in caplog.text
    assert "train.steps was 4 and is now 6" in caplog.text
    assert torch.equal(weights_of(resumed), weights_of(whole))


def test_an_earlier_run_is_never_overwritten(config, tmp_path):
    with pytest.raises(InputError, match="no run to resume"):
        train(config, resume=True)
    folder = train(config).output_dir
    before = {path: path.read_bytes() for path in folder.rglob("*.*") if path.name != ".lock"}

    with pytest.raises(InputError, match="never overwritten"):
        train(config)
    with pytest.raises(InputError, match=r"train\.seed was 0 and is now 1"):
        train(config, resume=True, train__seed=1)
    with pytest.raises(InputError, match="at step 4 already"):
        train(config, resume=True, train__steps=3)
    with FileLock(folder / ".lock"), pytest.raises(InputError, match="Another process"):
        train(config, resume=True)

    assert {path: path.read_bytes() for path in before} == before


def test_a_resume_that_changes_the_training_rows_says_so(config, caplog):
    train(config)
    with open(config["data"]["train"], "a") as rows:
        rows.write('{"prompt": "9+9=", "answer": "18"}\n')
    train(config, resume=True, data__eval=None, train__steps=5)
    assert "data.eval was {" in caplog.text
    assert "not those of the checkpoint" in caplog.text


def test_contradictory_sampling_defaults_do_not_stop_the_final_save(config, tmp_path):
    folder = tiny.save_model(tmp_path / "start")
    (folder / "generation_config.json").write_text('{"temperature": 0.9, "eos_token_id": 7}')
    model = AutoModelForCausalLM.from_pretrained(train(config, model__name=folder).model_dir)
    assert model.generation_config.eos_token_id == [tiny.EOS, tiny.END_OF_TURN, 7]


def test_other_files_in_the_folder_are_neither_in_the_way_nor_removed(config, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/job.log").write_text("mine")
    with pytest.raises(InputError, match="is down"):
        train(config, rewards=[failing_after(0, RuntimeError("judge is down"))])
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["job.log"]
    assert (train(config).output_dir / "job.log").read_text() == "mine"


def test_a_finished_run_without_checkpoints_is_not_restarted(config):
    train(config, train__save_every=None, data__eval=None)
    with pytest.raises(InputError, match="has finished, and has no checkpoint"):
        train(config, resume=True)


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([{"text": "1+1"}], {}, "line 1: no prompt column"),
        ([{"prompt": "1+1"}], {"rewards": ["math"]}, "line 1: reward 'math'.*column 'answer'"),
        ([{"prompt": "1"}, {"prompt": "1" * 200}], {}, "line 2: the prompt is too long"),
        ([{"prompt": "1"}], {"rollout__max_new_tokens": 128}, "leaves no room"),
        ([{"prompt": "1"}], {"rewards": [lambda completion: 1 / 0]}, "ZeroDivisionError"),
        ([{"prompt": "1"}], {"data__eval": "absent.csv"}, r"data\.eval: there is no file"),
        ([{"prompt": "1"}], {"rewards": ["absent.py:f"]}, r"no file .*absent\.py"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_faults_are_found_before_the_model_loads_and_leave_nothing(
    config, rows, overrides, message
):
    tiny.write_jsonl(Path(config["data"]["train"]), rows)
    with pytest.raises(InputError, match=message):
        train(config, **overrides)
    assert not Path(config["train"]["output_dir"]).exists()


def test_a_run_without_any_score_logs_null_and_changes_nothing(config, model_dir, caplog):
    result = train(config, rewards=[lambda completion: None])
    assert (result.metrics[1]["reward/mean"], result.eval_after["eval/reward"]) == (None, None)
    assert caplog.text.count("No completion is getting a score") == 1
    start = AutoModelForCausalLM.from_pretrained(model_dir)
    assert torch.equal(weights_of(result), tiny.flat_weights(start))


def test_settings_that_spoil_learning_are_explained_once(config, caplog):
    config["rollout"]["repetition_penalty"] = 2
    train(config, rollout__max_new_tokens=1, rewards=[lambda completion: 1])
    assert caplog.text.count("the same reward") == 1
    assert caplog.text.count("Raise rollout.max_new_tokens") == 1
    assert caplog.text.count("biases the gradient") == 1


def test_a_stop_string_ends_the_text_that_rewards_see(config):
    result = train(config, rollout__stop=list("0123456789"), train__steps=1)
    samples = tiny.read_jsonl(result.output_dir / "samples.jsonl")
    with_digits = [sample for sample in samples if sample["reward"]]
    assert with_digits
    for sample in with_digits:
        assert (sample["completion"][-1].isdigit(), sample["status"]) == (True, "finished")
        assert sample["reward"] == 1 / 6


@pytest.mark.integration
def test_tensorboard_gets_the_metrics(config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train(config, train__trackers="tensorboard")
    events = EventAccumulator(str(result.output_dir / "tensorboard")).Reload()
    logged = [event.value for event in events.Scalars("reward/mean")]
    assert logged == pytest.approx([line["reward/mean"] for line in result.metrics[1:]])


@pytest.mark.integration
def test_wandb_gets_the_metrics(config, monkeypatch, tmp_path):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    result = train(config, train__trackers="wandb")
    wandb.teardown()
    (record,) = result.output_dir.glob("wandb/offline-run-*/*.wandb")
    assert json.dumps(result.metrics[-1]["grad_norm"]).encode() in record.read_bytes()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_the_reward_and_the_time_left(is_terminal):
    output = io.StringIO()
    tracker = ProgressTracker(0, 10, Console(file=output, force_terminal=is_terminal, width=100))
    tracker.log(0, {"eval/reward": 0.125})
    tracker.log(1, {"reward/mean": 0.5, "loss": 0.0})
    tracker.close()
    kept_in_view = "held-out reward 0.125  " if is_terminal else ""
    assert "held-out reward 0.125" in output.getvalue()
    assert f"reward 0.500  {kept_in_view}0:0" in output.getvalue()
    assert " left" in output.getvalue()


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        ("thinkrl.engine.base.Engine.backward", r"Lower train\.max_tokens_per_microbatch"),
        ("thinkrl.sampling.local.LocalSampler.sample", r"Lower rollout\.max_concurrent"),
        ("thinkrl.training.building.load_for_training", r"train\.distributed=fsdp"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_lower(config, monkeypatch, target, advice):
    monkeypatch.setattr(target, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(thinkrl.ThinkRLError, match=f"Out of memory .*{advice}"):
        train(config)


@pytest.mark.parametrize("peft", [None, {"method": "lora"}])
def test_an_unfinished_run_exports_its_newest_checkpoint(config, tmp_path, cli, peft):
    two_steps = train(config, peft=peft, train__steps=2, train__output_dir=tmp_path / "two")
    with pytest.raises(KeyboardInterrupt):
        train(config, peft=peft, rewards=[failing_after(4, KeyboardInterrupt())])

    status, _, errors = cli("export", tmp_path / "run", "--out", "early")

    assert (status, "step-000002 is exported" in errors) == (0, True)
    cli("export", two_steps.output_dir, "--out", "finished")
    models = [AutoModelForCausalLM.from_pretrained(name) for name in ("early", "finished")]
    assert torch.equal(*map(tiny.flat_weights, models))
