"""Time a one-step `thinkrl train` of a tiny model on many rows, held in memory and streamed.

The figures are those of the whole command. Run nothing else meanwhile, or read the CPU seconds.
"""

import argparse
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
STORY = "a farmer sells eggs at the market and buys twice as many apples for her friends"
# A stream counts as flat if it grows by no more than runs differ among themselves.
FLAT = 1.2


class Cost(NamedTuple):
    """What one run took."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def write_rows(path: Path, count: int) -> None:
    """Write distinct sums, each with a story that makes it as long as a GSM8K question."""
    rng, words = random.Random(0), STORY.split()
    with path.open("w") as file:
        for first in range(count):
            second, story = rng.randrange(1000), " ".join(rng.choices(words, k=rng.randint(20, 60)))
            row = {"prompt": f"{story}. What is {first} + {second}?", "answer": str(first + second)}
            print(json.dumps(row), file=file)


def save_model(folder: Path) -> None:
    """Use another process: Linux counts this one's memory in the peak of those that it starts."""
    code = "import sys, tests.tiny as t; t.save_model(sys.argv[1], max_position_embeddings=1024)"
    subprocess.run([sys.executable, "-c", code, folder], cwd=ROOT, check=True, capture_output=True)


def train(folder: Path, rows: Path, streaming: bool) -> Cost:
    """Run the command in a process of its own."""
    run = Path(tempfile.mkdtemp(dir=folder))
    config = {
        "model": {"name": str(folder / "model"), "device": "cpu"},
        "algorithm": "grpo",
        "data": {"train": str(rows), "streaming": streaming, "eval_rows": 16},
        "rewards": ["math"],
        "rollout": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 4},
        "train": {"steps": 1, "output_dir": str(run / "run")},
    }
    (run / "config.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "thinkrl", "train", "--config", run / "config.yaml"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with (run / "log").open("w") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit(f"thinkrl train failed:\n{(run / 'log').read_text()[-3000:]}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def report_growth(mode: str, costs: dict[int, Cost]) -> bool:
    """Print the growth from the fewest rows to the most, and return whether it is within bounds."""
    few, many = min(costs), max(costs)
    small, large = costs[few], costs[many]
    cpu, memory = large.cpu_seconds / small.cpu_seconds, large.peak_megabytes / small.peak_megabytes
    bound = FLAT if mode == "streaming" else many / few
    is_met = max(cpu, memory) <= bound
    millions = (many - few) / 1e6
    print(
        f"{mode}: {many / few:g} times the rows take {cpu:.2f} times the CPU and {memory:.2f} "
        f"times the memory ({'within' if is_met else 'OVER'} {bound:g}). Each further row takes "
        f"{(large.cpu_seconds - small.cpu_seconds) / millions:.0f} microseconds and "
        f"{(large.peak_megabytes - small.peak_megabytes) / millions:.0f} bytes."
    )
    return is_met


def main() -> None:
    """Run each size in both modes. The exit status is 1 if either grows too fast."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = sorted(set(parser.parse_args().rows))
    if len(sizes) < 2 or sizes[0] < 1:
        parser.error("--rows needs two different sizes above 0")
    costs: dict[str, dict[int, Cost]] = {"in memory": {}, "streaming": {}}
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}")
    print(f"{'rows':>10}{'file MB':>9}  {'mode':<11}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), Path(name, "rows.jsonl")
        save_model(folder / "model")
        for size in sizes:
            write_rows(rows, size)
            for mode, own in costs.items():
                own[size] = wall, cpu, peak = train(folder, rows, mode == "streaming")
                print(
                    f"{size:>10,}{rows.stat().st_size / 1e6:>9.0f}  {mode:<11}"
                    f"{wall:>8.1f}{cpu:>8.1f}{peak:>9.0f}",
                    flush=True,
                )
    verdicts = [report_growth(mode, own) for mode, own in costs.items()]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
