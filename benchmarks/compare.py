"""Time training steps on ThinkRL and on TRL, one after the other. Run nothing else meanwhile."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import venv
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from gpu_workloads import GPU_WORKLOADS, gpu_job
from torch.utils.benchmark import Timer
from workloads import GRPO_WORKLOADS, Job, dpo_job, grpo_job

from thinkrl import InputError
from thinkrl.data.config import DataSource
from thinkrl.data.readers import read_rows

HERE = Path(__file__).parent
HUB_GSM8K = "openai/gsm8k"
_ROW = "{:<11}{:<16}{:>9}{:>10}{:>10}{:>8}{:>9}{:>9}"


def install_trl(folder: Path, requirement: str) -> Path:
    """Give TRL an environment of its own, with our torch and transformers; return its Python."""
    python = folder / "bin" / "python"
    if not python.exists():
        print(f"Installing {requirement} into {folder}", flush=True)
        venv.create(folder, with_pip=True)
    shared = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    subprocess.run([python, "-m", "pip", "install", "--quiet", requirement, *shared], check=True)
    return python


def run_worker(python: Path | str, script: str, job: Path) -> dict[str, Any] | None:
    """Run one side in a fresh process, so that its peak memory is its own."""
    result = job.with_name("result.json")
    environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    command = [python, HERE / script, job, result]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{script} failed with status {done.returncode}:\n{done.stderr[-1500:]}", flush=True)
        return None
    return json.loads(result.read_text())


def summarise(job: Job, result: dict[str, Any], key: str) -> float:
    """Return DPO's whole pass, or else the median step after the first, which warms up."""
    values = [step[key] for step in result["steps"]]
    return sum(values) if job.algorithm == "dpo" else statistics.median(values[1:])


def matmul_rate(device: str) -> float:
    """Return the machine's best FLOP/s on large matrix products, in the jobs' precision."""
    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    timer = Timer("m @ m", globals={"m": matrix}, num_threads=torch.get_num_threads())
    return 2 * size**3 / min(timer.blocked_autorange(min_run_time=5).times)


def print_row(workload: str, job: Job, result: dict[str, Any], rate: float) -> None:
    """Print one side's figures. The share of the machine's rate is known for ThinkRL alone."""
    seconds, sampling, length = (
        summarise(job, result, k) for k in ("seconds", "sampling", "length")
    )
    flops = summarise(job, result, "flops") if "flops" in result["steps"][0] else None
    share = "" if flops is None else f"{flops / seconds / rate:.0%}"
    print(
        _ROW.format(
            workload,
            result["version"],
            *(f"{value:.2f}" for value in (seconds, sampling, seconds - sampling)),
            *(f"{value:.1f}" for value in (length, result["peak"] / 1e9)),
            share,
        ),
        flush=True,
    )


def make_job(workload: str, options: argparse.Namespace, folder: Path) -> Job:
    """Build a workload from the data that the options name."""
    if workload in GPU_WORKLOADS:
        return gpu_job(workload, folder, options.steps)
    if workload == "dpo":
        if options.pairs is None:
            raise InputError("dpo needs --pairs: a file with prompt, chosen and rejected.")
        pairs = read_rows(DataSource(path=options.pairs), "train")
        return dpo_job([row.columns for row in pairs], options.model)
    source = DataSource(path=options.data, subset="main" if options.data == HUB_GSM8K else None)
    gsm8k = [row.columns for row in read_rows(source, "train")]
    return grpo_job(workload, gsm8k, options.model, options.steps)


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=HUB_GSM8K, help="GSM8K's train split: a file or hub id")
    parser.add_argument("--pairs", help="PandaLM's pairs, for dpo")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gpu", action="store_true", help="run the GPU workloads")
    parser.add_argument("--workloads", nargs="+", choices=[*GRPO_WORKLOADS, "dpo", *GPU_WORKLOADS])
    parser.add_argument("--steps", type=int, default=4, help="the first one is not counted")
    parser.add_argument("--only", choices=["thinkrl", "trl"], help="run one side")
    parser.add_argument("--set", nargs="+", default=[], help="overrides of ThinkRL's config")
    parser.add_argument("--set-trl", type=json.loads, default={}, help="TRL's arguments, as JSON")
    parser.add_argument("--trl", default="trl==1.20.0", help="the requirement to install")
    parser.add_argument("--trl-python", help="a Python that has TRL, in place of installing it")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, as the first step is not counted")
    on_cpu = [*GRPO_WORKLOADS, *["dpo"] * bool(options.pairs)]
    options.workloads = options.workloads or (list(GPU_WORKLOADS) if options.gpu else on_cpu)
    options.gpu = any(workload in GPU_WORKLOADS for workload in options.workloads)
    if options.gpu and not torch.cuda.is_available():
        parser.error("these workloads need a CUDA device")
    return options


def main() -> None:
    """Run the workloads and print their figures."""
    options = parse_options()
    pythons = {"thinkrl": sys.executable, "trl": options.trl_python}
    sides = [options.only] if options.only else list(pythons)
    if "trl" in sides and pythons["trl"] is None:
        pythons["trl"] = install_trl(HERE.parent / ".venv-trl", options.trl)
    rate = matmul_rate("cuda" if options.gpu else "cpu")
    cores = f"{torch.get_num_threads()} {platform.machine()} threads"
    machine = torch.cuda.get_device_name() if options.gpu else cores
    print(f"{machine}, {rate / 1e9:,.0f} GFLOP/s, torch {version('torch')}")
    print(_ROW.format("", "", "seconds", "sampling", "the rest", "tokens", "peak GB", "of rate"))
    is_whole = True
    with tempfile.TemporaryDirectory() as folder:
        for workload in options.workloads:
            job = make_job(workload, options, Path(folder))
            job = replace(job, thinkrl=options.set, trl=job.trl | options.set_trl)
            job.save(path := Path(folder, "job.json"))
            results = []
            for side in sides:
                if result := run_worker(pythons[side], f"train_{side}.py", path):
                    print_row(workload, job, result, rate)
                    results.append(result)
            if len(results) == 2:
                ours, theirs = (summarise(job, result, "seconds") for result in results)
                memory = results[0]["peak"] / results[1]["peak"]
                print(
                    f"{workload:<11}{theirs / ours:.2f} times as fast, in {memory:.2f} the memory"
                )
            is_whole = is_whole and len(results) == len(sides)
    sys.exit(0 if is_whole else "A side failed: see above.")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
