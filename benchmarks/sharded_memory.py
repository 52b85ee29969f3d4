"""The peak of tensor memory on each of 4 sharded CPU processes, against that of one process.

    python benchmarks/sharded_memory.py --data gsm8k_train.jsonl [KEY=VALUE ...]

Each is a whole run of SmolLM2-360M in torch's profiler, which reports every allocation: loading,
two DPO steps of 8 pairs, a checkpoint, and writing the model. It misses what other threads free,
such as a rank's share of the checkpoint, so the ranks' figures err on the high side.
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from torch.autograd.profiler import profile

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
    with profile(profile_memory=True, use_kineto=True) as record:
        thinkrl.train(config, [f"train.output_dir={folder / 'run'}", *overrides], progress=False)
    events = sorted(record.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events))
    (folder / f"{os.environ.get('RANK', '0')}.peak").write_text(str(peak))


def peaks(folder: Path, launcher: list[str], overrides: list[str]) -> list[int]:
    """Return the peak of each process of a run."""
    folder.mkdir()
    command = [sys.executable, *launcher, __file__, "--worker", str(folder), *overrides]
    # Gaps in the heap are not tensors, but four processes' would fill a machine of 24 GB.
    variables = {"GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": str(2**20)}
    subprocess.run(command, check=True, env=os.environ | variables)
    return [int(path.read_text()) for path in sorted(folder.glob("*.peak"))]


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
