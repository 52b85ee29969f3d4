"""Whole runs that are signalled, or whose disk fills, and what they leave."""

import errno
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml

import thinkrl
from tests import tiny
from thinkrl.data.loader import RowLoader
from thinkrl.diagnostics.report import page as report_page
from thinkrl.engine.base import Engine
from thinkrl.sampling.token_sampler import SequenceState
from thinkrl.training.saving import checkpoint_files
from thinkrl.training.saving import shutdown as ending
from thinkrl.utils import stopping
from thinkrl.utils.files import WriteError

RESTLESS = "tests.test_training.victims:Restless"
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ROWS = [{"prompt": f"{a}+1="} for a in range(20)]


def settings(model_dir, folder, **train):
    return {
        "model": {"name": str(model_dir), "device": "cpu"},
        "algorithm": {"name": "grpo", "learning_rate": 3e-3},
        "data": {"train": str(tiny.write_jsonl(folder / "rows.jsonl", ROWS))},
        "rewards": [RESTLESS],
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 2, "max_new_tokens": 3},
        "train": {"steps": 4, "output_dir": str(folder / "run"), "save_every": 3, **train},
    }


def outcome(result):
    files = ("model/model.safetensors", "samples.jsonl", "eval_samples.jsonl")
    return tiny.without_times(result.metrics), [(result.output_dir / f).read_bytes() for f in files]


def train(config, overrides=(), resume=False):
    return thinkrl.train(config, overrides, resume=resume, progress=False)


@pytest.fixture(scope="module")
def unbroken(model_dir, tmp_path_factory):
    return outcome(train(settings(model_dir, tmp_path_factory.mktemp("unbroken"))))


@pytest.fixture
def config(model_dir, tmp_path):
    return settings(model_dir, tmp_path)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def after_step(monkeypatch, run):
    """Calls `action` once, in the first call of a method after `step` is logged."""

    def hook(step, owner, name, action):
        method, pending = getattr(owner, name), [action]

        def hooked(*args, **kwargs):
            log = run / "metrics.jsonl"
            if pending and log.exists() and log.read_text().count("\n") > step:
                pending.pop()()
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, hooked)

    return hook


@pytest.fixture
def own_handlers():
    """The handlers of a program that calls ThinkRL, and the signals that reach them."""
    seen = []
    before = [signal.signal(n, lambda number, _: seen.append(number)) for n in SIGNALS]
    yield seen
    for number, handler in zip(SIGNALS, before, strict=True):
        signal.signal(number, handler)


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def in_a_long_rollout():
    signal.raise_signal(signal.SIGINT)
    pytest.fail("the rollout went on")


def swallowed_by_a_reward():
    with suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)
    random.random()


def echoed_by_a_launcher():
    signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)


def hung_up_and_then_terminated():
    for number in (signal.SIGHUP, signal.SIGHUP, signal.SIGTERM):
        signal.raise_signal(number)


@pytest.mark.parametrize(
    ("logged", "owner", "method", "action", "saved"),
    [
        (1, SequenceState, "append", in_a_long_rollout, 1),
        (1, RowLoader, "take", in_a_long_rollout, 1),
        (2, tiny, "share_of_digits", swallowed_by_a_reward, 2),
        (1, Engine, "step", echoed_by_a_launcher, 2),
        (3, Engine, "step", echoed_by_a_launcher, 4),  # The last evaluation is left to the resume.
    ],
)
def test_a_signal_saves_and_stops(
    config,
    run,
    unbroken,
    after_step,
    own_handlers,
    monkeypatch,
    logged,
    owner,
    method,
    action,
    saved,
):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", 60)
    after_step(logged, owner, method, action)

    with pytest.raises(thinkrl.StoppedError, match=f"Stopped by SIG.*\nStep {saved} is saved"):
        train(config)

    assert saved_steps(run)[-1] == saved
    assert ((run / "report.html").is_file(), (run / "model").exists()) == (True, False)
    assert own_handlers == []
    for number in SIGNALS:
        signal.raise_signal(number)
    assert own_handlers == list(SIGNALS)
    assert outcome(train(config, resume=True)) == unbroken


@pytest.mark.usefixtures("own_handlers")
def test_a_hang_up_saves_and_never_counts_as_a_second_signal(config, after_step, monkeypatch):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", -1)
    after_step(1, Engine, "step", hung_up_and_then_terminated)
    with pytest.raises(thinkrl.StoppedError, match="Step 2 is saved"):
        train(config)


@pytest.mark.parametrize(
    ("connect", "under_nohup"), [(os.openpty, False), (os.pipe, False), (os.openpty, True)]
)
@pytest.mark.usefixtures("own_handlers")
def test_output_that_is_closed_saves_and_stops_unless_under_nohup(
    config, run, unbroken, after_step, monkeypatch, connect, under_nohup
):
    far_end, own_end = connect()
    if under_nohup:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    after_step(1, Engine, "step", lambda: os.close(far_end))
    with open(own_end, "w") as output, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", output)
        if under_nohup:
            assert outcome(thinkrl.train(config)) == unbroken
        else:
            with pytest.raises(thinkrl.StoppedError, match=r"SIGHUP.*\nStep 2 is saved"):
                thinkrl.train(config)


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "method", "action", "message"),
    [
        (Engine, "step", allocate_too_much, "Out of memory while updating"),
        (SequenceState, "append", lambda: bytearray(2**60), "Out of memory while sampling"),
        (Engine, "backward", lambda: sys.exit(0), r"test_stopping\.py, line \d+, called sys\.exit"),
        (RowLoader, "take", sys.exit, r"called sys\.exit\(\)"),
    ],
)
def test_running_out_of_memory_or_an_exit_saves_the_steps_that_are_done(
    config, unbroken, after_step, owner, method, action, message
):
    after_step(2, owner, method, action)
    with pytest.raises(thinkrl.ThinkRLError, match=f"{message}.*\nStep 2 is saved"):
        train(config)
    assert outcome(train(config, resume=True)) == unbroken


def test_a_step_that_fails_between_its_updates_says_so(config, after_step, caplog):
    config["algorithm"]["epochs"] = 2
    after_step(1, Engine, "step", lambda: after_step(1, Engine, "step", allocate_too_much))
    with pytest.raises(thinkrl.ThinkRLError, match="Step 1 is saved"):
        train(config)
    assert "Step 2 failed after 1 of its updates" in caplog.text


def test_a_file_that_exits_as_it_is_imported_does_not_pass_for_a_run(config, cli):
    Path("quits.py").write_text("raise SystemExit(0)\n")
    Path("grpo.yaml").write_text(yaml.safe_dump(config | {"algorithm": "quits.py:Mine"}))
    status, _, errors = cli("train", "--config", "grpo.yaml")
    assert (status != 0, "quits.py" in errors) == (True, True)


@pytest.mark.usefixtures("own_handlers")
def test_a_second_signal_stops_at_once(config, run, after_step, monkeypatch):
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", -1)
    after_step(1, Engine, "step", echoed_by_a_launcher)
    with pytest.raises(KeyboardInterrupt):
        train(config)
    assert (saved_steps(run), (run / "report.html").exists()) == ([], False)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(checkpoint_files, "_checksum"), (ending, "save_output"), (report_page, "describe_runs")],
)
@pytest.mark.usefixtures("own_handlers")
def test_a_signal_during_the_final_save_lets_it_finish_and_stops_the_caller(
    config, run, unbroken, after_step, owner, name
):
    config["train"]["save_every"] = 4
    after_step(4, owner, name, lambda: os.kill(os.getpid(), signal.SIGTERM))

    with pytest.raises(thinkrl.StoppedError, match=r"SIGTERM\. The run has finished") as stop:
        train(config)

    assert "--resume" not in str(stop.value)
    assert (saved_steps(run), (run / "report.html").is_file()) == ([4], True)
    assert (run / "model/model.safetensors").read_bytes() == unbroken[1][0]


def test_a_forked_child_can_still_be_terminated():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with stopping.catching_signals():
        child = context.Process(target=lambda: (started.set(), time.sleep(30)))
        child.start()
        assert started.wait(60)
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_a_run_in_another_thread_is_the_same_and_spares_the_callers_generator(config, unbroken):
    random.seed(5)
    untouched = random.Random(5)
    untouched.random()  # The reward is rehearsed once, before any step.
    with ThreadPoolExecutor(1) as thread:
        assert outcome(thread.submit(train, config).result()) == unbroken
    assert random.random() == untouched.random()


@pytest.fixture
def limit_files():
    """Has the kernel refuse writes beyond a size, in the way that it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(size=before[0]):
        for writer in (t for t in threading.enumerate() if t.name == "thinkrl-checkpoint"):
            writer.join()
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))

    yield limit
    limit()


def test_a_full_disk_in_the_background_stops_the_run_and_leaves_the_last_good_checkpoint(
    config, run, unbroken, after_step, limit_files
):
    config["train"] |= {"save_every": 1, "keep_checkpoints": 1}
    after_step(1, Engine, "step", lambda: limit_files(100_000))

    with pytest.raises(WriteError, match=r"step-000002 \(File too large\).*\nStep 1 is saved"):
        train(config)

    limit_files()
    assert os.listdir(run / "checkpoints") == ["step-000001"]
    assert outcome(train(config, resume=True)) == unbroken


def test_a_log_that_cannot_grow_keeps_whole_lines(config, run, unbroken, after_step, limit_files):
    after_step(3, Engine, "step", lambda: limit_files((run / "samples.jsonl").stat().st_size + 50))

    with pytest.raises(WriteError, match=r"samples\.jsonl \(File too large\).*\nStep 3 is saved"):
        train(config)

    limit_files()
    assert tiny.read_jsonl(run / "samples.jsonl")[-1]["step"] == 3
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "as a kill leaves i')
    assert outcome(train(config, resume=True)) == unbroken


def test_a_model_that_does_not_fit_is_written_by_the_resume(
    config, run, unbroken, after_step, limit_files
):
    after_step(4, ending, "save_output", lambda: limit_files(20_000))

    with pytest.raises(WriteError, match=r"model \(File too large\).*\nStep 4 is saved"):
        train(config)

    limit_files()
    assert not list(run.glob("*model*"))
    assert outcome(train(config, resume=True)) == unbroken


def test_the_model_outlives_a_failure_of_the_last_checkpoint_and_of_the_report(
    config, run, unbroken, after_step, cli, monkeypatch
):
    def fill_the_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    config["train"]["save_every"] = 4
    after_step(4, checkpoint_files, "save_file", fill_the_disk)
    monkeypatch.setattr(report_page, "describe_runs", lambda *_: 1 / 0)
    (run.parent / "grpo.yaml").write_text(yaml.safe_dump(config))

    status, _, errors = cli("train", "--config", "grpo.yaml")

    assert status == 1
    assert "step-000004 (No space left on device). The disk is full" in errors.splitlines()[-1]
    assert "report.html (ZeroDivisionError" in errors
    assert (run / "model/model.safetensors").read_bytes() == unbroken[1][0]


def test_the_best_step_is_saved_and_outlives_a_resume(config, run):
    def peaks_at_step_one(completions, trainer_state, **_):
        return [-abs(trainer_state.global_step - 1)] * len(completions)

    config["rewards"] = [peaks_at_step_one]
    config["train"] |= {"steps": 2, "eval_every": 1, "keep_checkpoints": 1}
    train(config)
    train(config, {"train.steps": 3}, resume=True)

    assert saved_steps(run) == [1, 3]
    assert json.loads((run / "checkpoints/best.json").read_text())["checkpoint"] == "step-000001"


@pytest.mark.usefixtures("own_handlers")
def test_a_run_that_is_extended_and_stopped_does_not_pass_for_finished(
    config, run, unbroken, after_step, cli
):
    train(config)
    after_step(4, Engine, "step", lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(thinkrl.StoppedError, match="Step 5 is saved"):
        train(config, {"train.steps": 6}, resume=True)

    assert not (run / "model").exists()
    assert (run / "model-step-000004/model.safetensors").read_bytes() == unbroken[1][0]
    assert "step-000005 is exported" in cli("export", run, "--out", "exported")[2]
    status, _, errors = cli("eval", "--config", run)
    assert (status, "has not finished" in errors) == (2, True)


@pytest.mark.usefixtures("own_handlers")
def test_a_finished_run_does_not_go_back_to_the_checkpoint_of_an_early_stop(
    config, run, unbroken, after_step
):
    config["train"]["save_every"] = None
    after_step(1, SequenceState, "append", in_a_long_rollout)
    with pytest.raises(thinkrl.StoppedError):
        train(config)
    result = train(config, resume=True)

    with pytest.raises(thinkrl.InputError, match="has finished, and has no checkpoint of its last"):
        train(config, {"train.steps": 6}, resume=True)

    assert (saved_steps(run), outcome(result)) == ([1], unbroken)


def test_a_longer_run_does_not_warm_its_critic_up_again(config, caplog):
    config["algorithm"]["name"] = "vapo"
    train(config, {"train.steps": 2})
    result = train(config, {"train.steps": 12, "rollout.max_new_tokens": 1}, resume=True)
    assert result.metrics[3]["grad_norm"] > 0
    assert "critic_warmup_steps" not in caplog.text


def test_a_reward_whose_state_is_not_json_is_refused_before_the_first_step(config, run):
    class Remembering:
        def __call__(self, completion):
            return 0.0

        def state_dict(self):
            return {"seen": set()}

    with pytest.raises(thinkrl.InputError, match=r"Remembering.*state_dict.*set"):
        train({**config, "rewards": [Remembering()]})
    assert not run.exists()


def test_a_profile_labels_the_phases_of_its_step_and_changes_nothing(config, run, unbroken):
    assert outcome(train(config, {"train.profile": 4})) == unbroken

    assert os.listdir(run / "profile") == ["step-000004.json"]
    events = json.loads((run / "profile/step-000004.json").read_text())["traceEvents"]
    spans = {event["name"]: event for event in events}
    assert {f"thinkrl/{x}" for x in ("step", "sample", "reward", "eval", "save")} <= spans.keys()
    update, adam = spans["thinkrl/update"], spans["Optimizer.step#AdamW.step"]
    assert update["ts"] < adam["ts"] < update["ts"] + update["dur"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.profile": [2, 5]}, "'profile' names step 5 of 4"),
        ({"train.keep_best": False, "train.save_every": None}, "'keep_best' has no effect"),
        ({"train.keep_best": False, "data.eval": None}, "'keep_best' has no effect"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(config, overrides, message):
    with pytest.raises(thinkrl.InputError, match=message):
        thinkrl.load_config(config, overrides)
    assert thinkrl.load_config(config, ["train.profile=true"]).train.profile == (2,)
