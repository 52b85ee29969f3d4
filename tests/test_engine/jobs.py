"""Starting real jobs of several processes on loopback, and comparing their runs."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny

WORKER = "tests.test_engine.worker"
ROOT = Path(__file__).parents[2]
STRATEGIES = {
    "ddp": {"train.distributed": "ddp"},
    "fsdp": {"train.distributed": "fsdp"},
    "zero2": {"train.distributed": "deepspeed"},
    "zero3": {"train.distributed": "deepspeed", "train.zero_stage": 3},
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, **variables):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), **variables}
    command = [sys.executable, "-m", *map(str, arguments)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, **output)


def finish(process):
    """The deadline turns a hang into a failure. A launcher passes the signal on to its ranks."""
    try:
        output, _ = process.communicate(timeout=600)
    except subprocess.TimeoutExpired:
        process.terminate()
        pytest.fail(f"the job hung:\n{process.communicate()[0][-4000:]}")
    return process.returncode, output


def torchrun(*arguments, processes=2, port=None, **variables):
    address = ("--master_addr", "127.0.0.1", "--master_port", port or free_port())
    return start(
        "torch.distributed.run", "--nproc_per_node", processes, *address, *arguments, **variables
    )


def write_plan(folder, runs):
    (folder / "plan.json").write_text(json.dumps(runs, default=str))
    return folder / "plan.json"


def run_plan(folder, runs, processes=2, expected_status=0):
    """Train the runs in one job, and return each rank's facts about each."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
    status, output = finish(start(WORKER, write_plan(folder, runs), **job))
    assert status == expected_status, output[-6000:]
    return read_facts(folder, processes)


def read_facts(folder, processes=2):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(processes)]


def saved_weights(run):
    files = sorted([*run.glob("model/*.safetensors"), *run.glob("critic/*.safetensors")])
    return {(file.parent.name, k): v for file in files for k, v in load_file(file).items()}


def assert_same_run(actual, expected, tolerance=2e-5):
    """Adam hides the scale of a gradient, so the logged norms are compared as well."""
    weights, wanted = saved_weights(actual), saved_weights(expected)
    # Sharded files hold a weight that layers share under each of its names.
    for copy in [weights.pop(key) for key in weights.keys() - wanted.keys()]:
        assert any(torch.equal(copy, weight) for weight in weights.values())
    torch.testing.assert_close(weights, wanted, rtol=0, atol=tolerance)
    logs = [
        tiny.without_times(tiny.read_jsonl(run / "metrics.jsonl")) for run in (actual, expected)
    ]
    assert any(line.get("grad_norm") for line in logs[1])
    for lines in zip(*logs, strict=True):
        given = [{key: value for key, value in line.items() if value is not None} for line in lines]
        assert given[0] == pytest.approx(given[1], rel=100 * tolerance, abs=5 * tolerance)
    for log in ("samples.jsonl", "eval_samples.jsonl"):
        assert _samples(actual / log) == _samples(expected / log)


def _samples(log):
    """A reward model's scores differ by rounding. Their means are among the metrics."""
    lines = tiny.read_jsonl(log) if log.exists() else []
    has_model = any("reward_model" in line["rewards"] for line in lines)
    return [line["completion"] for line in lines] if has_model else lines
