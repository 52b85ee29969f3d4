"""The shell examples, with stand-ins that write down the commands which they would start.

`rlhf/run.sh` is run as it is by `test_scripts/test_pipeline.py`.
"""

import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest

import thinkrl
from tests import tiny
from tests.test_data.test_chat.formats import make_tokenizer

ROOT = Path(__file__).parents[2]
RECORD = "printf '%s\\0' \"$@\""


@pytest.fixture
def run_script(tmp_path):
    """Runs a script in a folder like the repository's root, with shell code for some programs."""
    for name in ("configs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)

    def run(command, programs, **variables):
        for name, code in programs.items():
            (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{code}\n")
            (tmp_path / name).chmod(0o755)
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(command, cwd=tmp_path, env={"PATH": path, **variables}, check=True)

    return run


def recorded(path):
    return [line.split("\0")[:-1] for line in path.read_text().splitlines()]


def test_the_reasoning_loop_labels_searches_and_trains(run_script, cli, tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=512, initializer_range=0.05)
    programs = {"thinkrl": f"{{ {RECORD}; echo; }} >> commands"}
    sizes = {"ROWS": "4", "PROBLEMS": "2", "STEPS": "1"}
    run_script(["examples/reasoning/run.sh"], programs, MODEL=str(model), **sizes)

    # A process for each of the eight commands would spend a minute on imports.
    for arguments in recorded(tmp_path / "commands"):
        status, _, errors = cli(*arguments, "data.check_rows=8")  # It saves tokenising them all.
        assert status == 0, errors

    out = tmp_path / "runs/reasoning"
    labelled = tiny.read_jsonl(out / "steps.jsonl")
    assert {row["labelled_by"] for row in labelled} == {f"model:{model}"}
    assert (out / "omega.jsonl").is_file()
    for search in ("greedy", "best_of_n", "beam", "mcts"):
        summary = json.loads((out / search / "summary.json").read_text())
        assert summary["rows"] == 2
        assert ("prm_min_vote" in summary["figures"]) == (search != "greedy")
    assert 0 < tiny.read_jsonl(out / "grpo/metrics.jsonl")[1]["reward/steps/mean"] < 1


def test_the_slurm_job_points_its_trainers_at_its_server(run_script, tmp_path):
    srun = f"""
        if [[ $* == *serve* ]]; then {RECORD} "$VLLM_API_KEY" > s; mv s server; exec sleep 30; fi
        {RECORD} "$VLLM_API_KEY" > trainers
        for _ in $(seq 200); do [ -e server ] || sleep 0.05; done"""
    programs = {"srun": srun, "scontrol": "printf 'a\\nb\\nc\\n'", "python": "echo KEY"}
    job = {"SLURM_JOB_NODELIST": "a,b,c", "SLURM_GPUS_PER_NODE": "8", "SLURM_JOB_ID": "1"}
    arguments = ["my/model", "configs/algos/grpo.yaml", "train.steps=7"]

    run_script(["bash", "examples/slurm/train.sbatch", *arguments], programs, **job)

    (server,), (trainers,) = recorded(tmp_path / "server"), recorded(tmp_path / "trainers")
    assert server.pop() == trainers.pop() == "KEY"
    assert {"--nodelist=c", "serve", "my/model"} <= set(server)
    assert {"--exclude=c", "--nodes=2", "a:29500"} <= set(trainers)
    path, *overrides = trainers[trainers.index("--config") + 1 :]
    config = thinkrl.load_config(tmp_path / path, overrides)
    assert (config.model.name, config.train.steps) == ("my/model", 7)
    assert (config.train.distributed, config.rollout.sampler) == ("fsdp", "vllm")
    assert config.rollout.vllm.url == "http://c:8000"


def test_the_tool_example_trains_on_traces_and_then_with_the_tool(run_script, cli, tmp_path):
    tokenizer = make_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    model = tiny.save_model(tmp_path / "model", tokenizer=tokenizer, **sizes)
    programs = {"thinkrl": f"{{ {RECORD}; echo; }} >> commands", "python": ":"}
    run_script(["examples/tools/run.sh", str(model), "train.steps=1"], programs)
    runpy.run_path("examples/tools/warehouse.py")["write_rows"](tmp_path / "runs/tools")

    for arguments in recorded(tmp_path / "commands"):
        status, _, errors = cli(*arguments, *["data.eval_rows=2"] * ("sft" not in arguments[2]))
        assert status == 0, errors

    assert (
        "reward/valid_call/mean" in tiny.read_jsonl(tmp_path / "runs/tools/grpo/metrics.jsonl")[1]
    )
