"""Compare `thinkrl.plan` with the peak of live tensors in a real run of two GRPO steps.

On a CPU, torch's profiler reports each allocation. On a GPU, its allocator keeps the peak.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from gpu_workloads import save_random_model
from running import MODEL, describe_machine
from transformers import AutoTokenizer

import thinkrl

TOLERANCE = 0.15
CPU_MODELS = [MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
METHODS = {"full": None, "lora": {"method": "lora"}}
# Prompts, completions of each, and the tokens of a prompt and of a completion.
SHAPES = {"cpu": (4, 8, 128, 32), "cuda": (8, 16, 512, 256)}
_ROW = "{:<40}{:<6}{:>14}{:>10}{:>8}"


def varying_reward(completion: str, **_: Any) -> float:
    """An arbitrary reward that varies within every group, so that no row is skipped."""
    return float(sum(completion.encode()) % 101)


def make_config(model: str, method: str, device: str, folder: Path) -> dict[str, Any]:
    """Return a run whose prompts have their full length, and share nothing."""
    num_prompts, group_size, prompt_length, completion_length = SHAPES[device]
    tokenizer, rng, rows = AutoTokenizer.from_pretrained(model), random.Random(0), []
    for _ in range(2 * num_prompts):
        text = ""
        while len(tokenizer(text).input_ids) < prompt_length:
            text += rng.choice("0123456789")
        rows.append({"prompt": text})
    (folder / "rows.json").write_text(json.dumps(rows))
    return {
        "model": {"name": model, "device": device},
        "algorithm": {"name": "grpo"},
        "peft": METHODS[method],
        "data": {"train": str(folder / "rows.json"), "eval": None, "chat": False},
        "rewards": [f"{__file__}:varying_reward"],
        "rollout": {
            "prompts_per_step": num_prompts,
            "samples_per_prompt": group_size,
            "max_new_tokens": completion_length,
        },
        "train": {"steps": 2, "output_dir": str(folder / "run"), "save_every": None},
    }


def measure(config: dict[str, Any]) -> int:
    """Train, and return the most bytes of live tensors. It needs a process of its own."""
    if config["model"]["device"] == "cuda":
        thinkrl.train(config, progress=False)
        return torch.cuda.max_memory_allocated()
    # The profiler sees only the thread that started it.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        thinkrl.train(config, progress=False)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def predict(config: dict[str, Any], device: str) -> int:
    """Return the plan's peak for this machine."""
    hardware = {"gpus": 0}
    if device == "cuda":
        hardware = {"gpu_memory": torch.cuda.get_device_properties().total_memory / 2**30}
    return thinkrl.plan(config, prompt_length=SHAPES[device][2], **hardware).usage.peak


def compare(model: str, method: str, device: str) -> float:
    """Print one row, and return the plan's relative error."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn")) as process,
    ):
        config = make_config(model, method, device, Path(folder))
        running = process.submit(measure, config)
        planned, measured = predict(config, device), running.result()
    sizes = (f"{size / 2**30:.2f}" for size in (measured, planned))
    error = planned / measured - 1
    print(_ROW.format(Path(model).name, method, *sizes, f"{error:+.1%}"), flush=True)
    return error


def main() -> None:
    """Compare each model under each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gpu", action="store_true", help="use random weights in the shape of 0.5B"
    )
    parser.add_argument("--models", nargs="+", help="hub ids or folders")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    if options.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device")
    device = "cuda" if options.gpu else "cpu"
    print(describe_machine(device))
    print(_ROW.format("", "", "measured GiB", "plan", "error"))
    with tempfile.TemporaryDirectory() as folder:
        models = options.models or CPU_MODELS
        if options.gpu and not options.models:
            save_random_model("0.5B", path := Path(folder, "0.5B"))
            models = [str(path)]
        errors = [compare(model, method, device) for model in models for method in options.methods]
    sys.exit(0 if max(map(abs, errors)) <= TOLERANCE else f"An error is above {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
