import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import tiny


@pytest.fixture
def config_file(config, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return tmp_path / "config.yaml"


@pytest.mark.integration
@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["init", "grpo"]])
def test_help_and_init_import_no_heavy_library(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "thinkrl", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "datasets"}


def test_init_then_train_ends_with_before_after_and_the_model(cli, model_dir):
    assert cli("init", "grpo")[0] == 0
    overrides = [f"model.name={model_dir}", "train.steps=2", "data.eval_rows=4"]

    status, output, errors = cli("train", "--config", "grpo.yaml", *overrides)

    assert status == 0
    for expected in ("Held-out reward: 0.000 before", "Before:", "After:", "runs/grpo/model"):
        assert expected in output
    assert "step 2/2" in errors
    assert cli("train", "--config", "grpo.yaml", "--resume", *overrides)[:2] == (0, output)


def test_init_overwrites_nothing(cli):
    Path("grpo.yaml").write_text("mine")
    assert cli("init", "grpo")[0] == 2
    assert Path("grpo.yaml").read_text() == "mine"
    assert "Did you mean 'grpo'" in cli("init", "gpro")[2]


def test_list(cli):
    status, output, _ = cli("list")
    assert status == 0
    assert {"grpo", "math", "arithmetic"} <= set(output.split())


def test_a_reward_that_raises_gives_one_message_and_status_2(cli, config_file):
    Path("mine.py").write_text(
        "def score(completion, **row):\n    raise ValueError('[b]\\x1b[2J')\n"
    )

    status, _, errors = cli("train", "--config", config_file, "rewards=[mine.py:score]")

    assert status == 2
    assert errors.count("Error: Reward 'score' failed") == 1
    assert "mine.py, line 2" in errors
    assert "[b]\\x1b[2J" in errors
    assert "Traceback" not in errors
    assert not Path("run").exists()


def test_generate_prints_or_writes_answers(cli, config_file, model_dir):
    greedy = ["rollout.temperature=0", "rollout.max_new_tokens=5"]
    status, output, errors = cli("generate", "--model", model_dir, "--prompt", "0+0=", *greedy)
    assert status == 0
    assert errors.count(f"Loading {model_dir} on ") == 1

    arguments = ["--config", config_file, "--data", "rows.jsonl", "-n", 2, "--out", "out.jsonl"]
    assert cli("generate", *arguments, *greedy)[0] == 0

    lines = tiny.read_jsonl(Path("out.jsonl"))
    assert [line["answer"] for line in lines[:4]] == ["0", "0", "1", "1"]
    assert (len(lines), lines[0]["completion"] + "\n") == (128, output)
    assert "must be a new file" in cli("generate", *arguments)[2]


def test_generate_takes_a_runs_trained_model_and_settings(cli, config_file):
    changes = ["train.steps=2", "algorithm.learning_rate=0.1", "train.output_dir=run"]
    assert cli("train", "--config", config_file, *changes)[0] == 0
    asked = ["--prompt", "0+0=", "-n", 8]

    trained = cli("generate", "--config", config_file, "--model", "run/model", *asked)[:2]

    assert trained[0] == 0
    assert cli("generate", "--config", "run", *asked)[:2] == trained
    assert cli("generate", "--config", config_file, "--model", "run", *asked)[:2] == trained
    assert cli("generate", "--config", config_file, *asked)[:2] != trained


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--config", "absent.yaml"], "no config file"),
        (["generate", "--prompt", "hi"], "--model"),
        (["generate", "--model", "a/b"], "--prompt"),
        (
            ["generate", "-m", "a/b", "-p", "hi", "rollout.temprature=1"],
            "Did you mean 'temperature'",
        ),
    ],
)
def test_faults_exit_with_2(cli, arguments, message):
    status, _, errors = cli(*arguments)
    assert status == 2
    assert message in errors


@pytest.mark.parametrize(
    "command",
    ["train", "check", "plan", "eval", "generate", "score", "reason", "label-steps", "pairs"],
)
@pytest.mark.parametrize("flag", ["--learning_rate 1e-5", "--train.steps=1e-5", "-lr 1e-5"])
def test_a_setting_given_as_a_flag_is_shown_as_an_override(cli, command, flag):
    status, _, errors = cli(command, *flag.split())
    assert status == 2
    assert f"thinkrl {command} has no flag {re.split('[ =]', flag)[0]}. " in errors
    assert "KEY=VALUE" in errors
    assert "1e-5" not in errors  # The value may be a key.


def test_a_misspelt_flag_is_named(cli):
    assert "Did you mean --resume?" in cli("train", "--resuem", "run")[2]


def test_offline_training_reports_accuracy_beside_length_and_exports(cli, model_dir):
    cli("init", "dpo")
    overrides = [f"model.name={model_dir}", "train.steps=2", "data.train.limit=20", "peft.r=2"]
    status, output, _ = cli("train", "--config", "dpo.yaml", *overrides)
    assert status == 0
    assert "Held-out accuracy: 0.500 before" in output
    assert "Choosing the longer completion would score 0." in output

    status, output, _ = cli("export", "runs/dpo", "--out", "merged")
    assert (status, Path("merged/model.safetensors").is_file()) == (0, True)
    assert "The merged adapter moves them" in output
    assert cli("generate", "-m", "runs/dpo/model", "-p", "hi", "rollout.max_new_tokens=2")[0] == 0
