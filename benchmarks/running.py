"""What the benchmarks share: their options, and running a job in a process of its own."""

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

import torch
from workloads import Job, Rows

from thinkrl.data.config import DataSource
from thinkrl.data.readers.sources import read_rows

HERE = Path(__file__).parent
MODEL, HUB_GSM8K = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/gsm8k"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
WORKERS = {"thinkrl": "train_thinkrl.py", "trl": "train_trl.py", "vllm": "sample_vllm.py"}

Result = dict[str, Any]


def add_side_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `pythons_of` reads, and each side's settings."""
    parser.add_argument("--only", choices=["thinkrl", "trl"], help="run one side")
    parser.add_argument("--set", nargs="+", default=[], help="overrides of ThinkRL's config")
    parser.add_argument("--set-trl", type=json.loads, default={}, help="TRL's arguments, as JSON")
    parser.add_argument("--trl", default="trl==1.20.0", help="the requirement to install")
    parser.add_argument("--trl-python", help="a Python that has TRL, in place of installing it")


def pythons_of(options: argparse.Namespace) -> dict[str, Path | str]:
    """Return the Python of each side that is to run."""
    pythons: dict[str, Path | str] = {}
    if options.only != "trl":
        pythons["thinkrl"] = sys.executable
    if options.only != "thinkrl":
        pythons["trl"] = options.trl_python or _install_trl(HERE.parent / ".venv-trl", options.trl)
    return pythons


def read_columns(path: str) -> Rows:
    """Read the training rows of a file or a hub id."""
    source = DataSource(path=path, subset="main" if path == HUB_GSM8K else None)
    return [row.columns for row in read_rows(source, "train")]


def describe_machine(device: str) -> str:
    """Name what the figures are taken on."""
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    cores = f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    hardware = cores if device == "cpu" else torch.cuda.get_device_name()
    return f"{hardware}, torch {version('torch')}, transformers {version('transformers')}"


def run_job(job: Job, side: str, python: Path | str = sys.executable) -> Result | None:
    """Run one side in a fresh process, so that its peak memory is its own. None if it fails."""
    silent = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    with tempfile.TemporaryDirectory() as folder:
        job_path, result_path = Path(folder, "job.json"), Path(folder, "result.json")
        job.save(job_path)
        command = [python, HERE / WORKERS[side], job_path, result_path]
        done = subprocess.run(command, env=os.environ | silent, capture_output=True, text=True)
        if done.returncode:
            print(f"{side} failed with status {done.returncode}:", done.stderr[-1500:], flush=True)
            return None
        return json.loads(result_path.read_text())


def summarise(job: Job, result: Result, key: str) -> float:
    """Return DPO's whole pass, or else the median step after the first, which warms up."""
    values = [step[key] for step in result["steps"]]
    return sum(values) if job.algorithm == "dpo" else statistics.median(values[1:])


def _install_trl(folder: Path, requirement: str) -> Path:
    """Give TRL an environment of its own, with our torch and transformers; return its Python."""
    python = folder / "bin" / "python"
    if not python.exists():
        print(f"Installing {requirement} into {folder}", flush=True)
        venv.create(folder, with_pip=True)
    shared = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    subprocess.run([python, "-m", "pip", "install", "--quiet", requirement, *shared], check=True)
    return python
