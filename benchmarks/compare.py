"""Time training steps on ThinkRL and on TRL, one after the other. Run nothing else meanwhile."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from gpu_workloads import GPU_WORKLOADS, gpu_job
from patterns import PATTERNS, save_pattern
from running import (
    HUB_GSM8K,
    MODEL,
    TEACHER,
    Result,
    add_side_options,
    describe_machine,
    pythons_of,
    read_columns,
    run_job,
    summarise,
)
from torch.utils.benchmark import Timer
from workloads import GRPO_WORKLOADS, Job, agent_job, distill_job, dpo_job, grpo_job, tail_job

from thinkrl import InputError
from thinkrl.models.kernels.cpu_linear import linear

_ROW = "{:<11}{:<16}{:>9}{:>14}{:>10}{:>10}{:>8}{:>9}{:>9}"
_SCRIPTED = {"tail": tail_job, "agent": agent_job}
_HEADINGS = ("seconds", "min, max", "sampling", "the rest", "tokens", "peak GB", "FLOP use")


def matmul_rate(device: str) -> float:
    """Return the machine's best FLOP/s on large matmuls, in the jobs' precision."""
    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    names = {"m": torch.randn(size, size, dtype=dtype, device=device), "linear": linear}
    timer = Timer("linear(m, m)", globals=names, num_threads=torch.get_num_threads())
    return 2 * size**3 / min(timer.blocked_autorange(min_run_time=5).times)


def print_row(workload: str, job: Job, result: Result, rate: float) -> None:
    """Print one side's figures. FLOP utilisation is known for ThinkRL alone."""
    seconds, sampling, length = (
        summarise(job, result, k) for k in ("seconds", "sampling", "length")
    )
    flops = summarise(job, result, "flops") if "flops" in result["steps"][0] else None
    counted = [step["seconds"] for step in result["steps"][1:]]
    print(
        _ROW.format(
            workload,
            result["version"],
            f"{seconds:.2f}",
            "" if job.algorithm == "dpo" else f"{min(counted):.1f}, {max(counted):.1f}",
            *(f"{value:.2f}" for value in (sampling, seconds - sampling)),
            f"{length:.1f}",
            f"{result['peak'] / 1e9:.2f}" if result["peak"] else "",
            "" if flops is None else f"{flops / seconds / rate:.0%}",
        ),
        flush=True,
    )


def print_ratios(workload: str, job: Job, results: dict[str, Result]) -> None:
    """Compare ThinkRL with each other side that has a result."""
    ours, trl, vllm = (results.get(side) for side in ("thinkrl", "trl", "vllm"))
    if ours and trl:
        speed = summarise(job, trl, "seconds") / summarise(job, ours, "seconds")
        memory = ours["peak"] / trl["peak"]
        print(f"{workload:<11}{speed:.2f} times as fast as TRL, in {memory:.2f} of the memory")
    if ours and vllm:
        speed = summarise(job, vllm, "sampling") / summarise(job, ours, "sampling")
        print(f"{workload:<11}samples {speed:.2f} times as fast as vLLM")


def make_job(workload: str, options: argparse.Namespace, folder: Path) -> Job:
    """Build a workload from the data that the options name."""
    if workload in GPU_WORKLOADS:
        return gpu_job(workload, folder, options.steps)
    if workload in PATTERNS:
        model = save_pattern(workload, options.model, folder)
        return grpo_job("short", read_columns(options.data), model, options.steps)
    if workload in _SCRIPTED:
        return _SCRIPTED[workload](read_columns(options.data), options.model, options.steps)
    if workload == "distill":
        return distill_job(
            read_columns(options.data), options.model, options.teacher, options.steps
        )
    if workload != "dpo":
        return grpo_job(workload, read_columns(options.data), options.model, options.steps)
    if options.pairs is None:
        raise InputError("dpo needs --pairs: a file with prompt, chosen and rejected.")
    return dpo_job(read_columns(options.pairs), options.model)


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=HUB_GSM8K, help="GSM8K's train split: a file or hub id")
    parser.add_argument("--pairs", help="PandaLM's pairs, for dpo")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--teacher", default=TEACHER, help="for distill")
    parser.add_argument("--gpu", action="store_true", help="run the GPU workloads")
    choices = [*GRPO_WORKLOADS, *_SCRIPTED, *PATTERNS, "distill", "dpo", *GPU_WORKLOADS]
    parser.add_argument("--workloads", nargs="+", choices=choices)
    parser.add_argument("--steps", type=int, default=4, help="the first one is not counted")
    parser.add_argument("--vllm-python", help="a Python that has vLLM, to time its sampling too")
    add_side_options(parser)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, as the first step is not counted")
    on_cpu = [*GRPO_WORKLOADS, *_SCRIPTED, *PATTERNS, "distill", *["dpo"] * bool(options.pairs)]
    options.workloads = options.workloads or (list(GPU_WORKLOADS) if options.gpu else on_cpu)
    options.gpu = any(workload in GPU_WORKLOADS for workload in options.workloads)
    if options.gpu and not torch.cuda.is_available():
        parser.error("these workloads need a CUDA device")
    return options


def main() -> None:
    """Run the workloads and print their figures."""
    options = parse_options()
    pythons, device = pythons_of(options), "cuda" if options.gpu else "cpu"
    rate = matmul_rate(device)
    print(f"{describe_machine(device)}: {rate / 1e9:,.0f} GFLOP/s")
    print(_ROW.format("", "", *_HEADINGS))
    is_whole = True
    with tempfile.TemporaryDirectory() as folder:
        for workload in options.workloads:
            job = make_job(workload, options, Path(folder))
            job = replace(job, thinkrl=options.set, trl=job.trl | options.set_trl)
            samples = options.vllm_python and job.algorithm == "grpo" and not job.turn_lengths
            sides, results = pythons | ({"vllm": options.vllm_python} if samples else {}), {}
            for side, python in sides.items():
                if result := run_job(job, side, python):
                    print_row(workload, job, result, rate)
                    results[side] = result
            print_ratios(workload, job, results)
            is_whole = is_whole and len(results) == len(sides)
    sys.exit(0 if is_whole else "A side failed: see above.")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
