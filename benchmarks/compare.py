"""Time GRPO steps on ThinkRL and on TRL, one after the other. Run nothing else meanwhile."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path
from typing import Any

from workloads import NEW_TOKENS, make_job

from thinkrl import InputError
from thinkrl.data.config import DataSource
from thinkrl.data.readers import read_rows

HERE = Path(__file__).parent
HUB_GSM8K = "openai/gsm8k"


def install_trl(folder: Path, requirement: str) -> Path:
    """Give TRL an environment of its own, with our torch and transformers; return its Python."""
    python = folder / "bin" / "python"
    if not python.exists():
        print(f"Installing {requirement} into {folder}", flush=True)
        venv.create(folder, with_pip=True)
    shared = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    subprocess.run([python, "-m", "pip", "install", "--quiet", requirement, *shared], check=True)
    return python


def run_worker(python: Path | str, script: str, job: Path) -> dict[str, Any]:
    """Run one side in a fresh process, so that its peak memory is its own."""
    result = job.with_name("result.json")
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    command = [python, HERE / script, job, result]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(result.read_text())


def step_seconds(result: dict[str, Any]) -> float:
    """Return the median step, leaving out the first, which warms up."""
    return statistics.median(result["seconds"][1:])


def print_row(workload: str, result: dict[str, Any]) -> None:
    """Print one side's figures."""
    length = statistics.fmean(result["lengths"][1:])
    print(
        f"{workload:<11}{result['version']:<16}{step_seconds(result):>8.1f}"
        f"{result['peak'] / 1e9:>10.1f}{length:>16.1f}",
        flush=True,
    )


def main() -> None:
    """Run the workloads and print their figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=HUB_GSM8K, help="GSM8K's train split: a file or hub id")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=NEW_TOKENS, default=list(NEW_TOKENS))
    parser.add_argument("--steps", type=int, default=3, help="the first one is not counted")
    parser.add_argument("--trl", default="trl==1.20.0", help="the requirement to install")
    parser.add_argument("--trl-env", type=Path, default=HERE.parent / ".venv-trl")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, as the first step is not counted")
    source = DataSource(path=options.data, subset="main" if options.data == HUB_GSM8K else None)
    try:
        gsm8k = [row.columns for row in read_rows(source, "train")]
    except InputError as error:
        parser.error(f"--data: {error}")
    trl_python = install_trl(options.trl_env, options.trl)

    print(f"{options.model}, {os.cpu_count()} {platform.machine()} cores, torch {version('torch')}")
    print(f"{'workload':<11}{'framework':<16}{'s/step':>8}{'peak GB':>10}{'tokens/answer':>16}")
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            job = Path(folder, "job.json")
            make_job(workload, gsm8k, options.model, options.steps).save(job)
            print_row(workload, ours := run_worker(sys.executable, "train_thinkrl.py", job))
            print_row(workload, theirs := run_worker(trl_python, "train_trl.py", job))
        speed, memory = step_seconds(theirs) / step_seconds(ours), ours["peak"] / theirs["peak"]
        print(f"{workload:<11}{speed:.2f} times TRL's speed, in {memory:.2f} of its memory")


if __name__ == "__main__":
    main()
