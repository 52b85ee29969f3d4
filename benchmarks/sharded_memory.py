"""The peak of tensor memory on each of 4 sharded CPU processes, against that of one process.

    python benchmarks/sharded_memory.py --data gsm8k_train.jsonl [KEY=VALUE ...]

Each is a whole run of SmolLM2-360M: loading, two DPO steps of 8 pairs, a checkpoint, and writing
the model. glibc is told to map every block of 64 KiB or more on its own, and reports the most that
was mapped at once. torch's profiler would miss what gloo's threads free.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import thinkrl

MODEL, PROCESSES, STEPS, PAIRS = "HuggingFaceTB/SmolLM2-360M-Instruct", 4, 2, 8


def write_pairs(data: Path, path: Path) -> None:
    """Prefer each problem's own solution to that of the next problem."""
    rows = [json.loads(line) for line in data.read_bytes().splitlines()]
    pairs = (
        {"prompt": row["question"], "chosen": row["answer"], "rejected": other["answer"]}
        for row, other in pairwise(rows[: STEPS * PAIRS + 1])
    )
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")


def train(folder: Path, overrides: list[str]) -> None:
    """Make this process's part of a run, and write down its peak."""
    config = {
        "model": {"name": MODEL, "device": "cpu"},
        "algorithm": {"name": "dpo"},
        "data": {"train": str(folder.parent / "pairs.jsonl"), "eval": None},
        "train": {"steps": STEPS, "batch_size": PAIRS},
    }
    thinkrl.train(config, [f"train.output_dir={folder / 'run'}", *overrides], progress=False)
    with (folder / f"{os.environ.get('RANK', '0')}.stats").open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
        ctypes.CDLL(None).malloc_stats()


def peaks(folder: Path, launcher: list[str], overrides: list[str]) -> list[int]:
    """Return the peak of each process of a run."""
    folder.mkdir()
    command = [sys.executable, *launcher, __file__, "--worker", str(folder), *overrides]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": str(2**16)}
    subprocess.run(command, check=True, env=os.environ | variables)
    reports = (path.read_text() for path in sorted(folder.glob("*.stats")))
    return [int(re.findall(r"max mmap bytes\s*=\s*(\d+)", report)[0]) for report in reports]


def main() -> None:
    """Print the peaks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="GSM8K's rows, as JSONL.")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", help="Settings of both runs.")
    options = parser.parse_args()
    if options.worker:
        return train(options.worker, options.overrides)
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={PROCESSES}"]
    with TemporaryDirectory() as scratch:
        write_pairs(options.data, Path(scratch, "pairs.jsonl"))
        (alone,) = peaks(Path(scratch, "alone"), [], options.overrides)
        sharded = [*options.overrides, "train.distributed=fsdp"]
        ranks = peaks(Path(scratch, "sharded"), [*launcher, "--master_addr=127.0.0.1"], sharded)
    print(f"One process: {alone / 2**30:.2f} GiB")
    for rank, peak in enumerate(ranks):
        print(f"Rank {rank}: {peak / 2**30:.2f} GiB, {peak / alone:.2f} of that")
    return None


if __name__ == "__main__":
    main()
