"""Check that memory does not grow over a long run of a tiny model, and that its report is small.

It trains with GRPO, evaluating and saving as a real run does, and notes the process's resident
memory at every step. The exit status is 1 if a limit is passed. From the repository's root:

    python -m benchmarks.long_run
"""

import argparse
import gc
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

import thinkrl
from tests import tiny

NUM_WINDOWS = 10
MAX_GROWTH_MB, MAX_REPORT_MB = 5.0, 10.0


def main() -> None:
    """Train, and print the memory of each tenth of the run."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    window, process = steps // NUM_WINDOWS, psutil.Process()
    megabytes: dict[int, float] = {}
    num_objects: dict[int, int] = {}

    def reward(completions: list[str], trainer_state: Any, **_: Any) -> list[int]:
        step = trainer_state.global_step
        megabytes[step] = process.memory_info().rss / 1e6
        if step % window == window - 1:
            gc.collect()
            num_objects[step // window] = len(gc.get_objects())
        # It cannot be learnt, so completions keep varying and every step makes an update.
        return [sum(map(ord, completion)) % 7 for completion in completions]

    with TemporaryDirectory() as scratch:
        config = {
            "model": {"name": str(tiny.save_model(Path(scratch, "model"))), "device": "cpu"},
            "algorithm": {"name": "grpo", "learning_rate": 1e-4, "kl_coef": 0.01},
            "data": {"train": "builtin:arithmetic"},
            "rewards": [reward],
            "rollout": {"prompts_per_step": 4, "samples_per_prompt": 8, "max_new_tokens": 8},
            "train": {"steps": steps, "output_dir": str(Path(scratch, "run"))},
        }
        result = thinkrl.train(config, progress=False)
        sizes = {path.name: path.stat().st_size / 1e6 for path in result.output_dir.iterdir()}

    medians = []
    print("steps          resident MB (median, most)   Python objects")
    for number in range(NUM_WINDOWS):
        start = number * window
        values = [megabytes[step] for step in range(start, start + window)]
        medians.append(statistics.median(values))
        figures = f"{medians[-1]:>12.1f} {max(values):>8.1f} {num_objects[number]:>22}"
        print(f"{start + 1:>5} to {start + window:<5}{figures}")
    # The first window is left out: libraries load, and the allocator's pools fill.
    growth, report = medians[-1] - medians[1], sizes["report.html"]
    num_updates = sum(bool(line.get("grad_norm")) for line in result.metrics)
    print(f"Growth from the second tenth to the last: {growth:.1f} MB (limit {MAX_GROWTH_MB:g})")
    print(f"report.html: {report:.2f} MB (limit {MAX_REPORT_MB:g})")
    print(f"samples.jsonl: {sizes['samples.jsonl']:.1f} MB")
    print(f"{num_updates} steps had a gradient. {time.process_time():.0f} CPU seconds.")
    sys.exit(growth > MAX_GROWTH_MB or report > MAX_REPORT_MB)


if __name__ == "__main__":
    main()
