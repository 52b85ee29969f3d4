"""Check ThinkRL on this machine's GPU, with no download, and write what happened to one file."""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from running import HERE, describe_machine

import thinkrl

_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_MOST_CHARACTERS = 60_000


class Part(NamedTuple):
    """A part of the check. It is stopped `deadline` seconds after the whole check began."""

    title: str
    arguments: str
    deadline: int


# The tests come last, as they can use whatever time is left. Nothing runs beside the benchmark.
PARTS = (
    Part("Benchmark", "benchmarks/compare.py --only thinkrl --workloads 0.5B-512 --steps 3", 150),
    Part("Plan against the measured peak", "benchmarks/plan_accuracy.py --gpu", 300),
    Part("Tests", "-m pytest -m gpu --tb short -ra --numprocesses auto --maxprocesses 4", 460),
)


def run(part: Part, start: float) -> tuple[str, str]:
    """Return the part's verdict and its output."""
    with subprocess.Popen(
        [sys.executable, "-u", *part.arguments.split()],
        cwd=HERE.parent,
        env=os.environ | _OFFLINE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=start + part.deadline - time.monotonic())
            return "failed" if process.returncode else "passed", output
        except subprocess.TimeoutExpired as error:
            return "out of time", (error.output or b"").decode(errors="replace")
        finally:
            # With its workers, which would hold on to the GPU.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def check(parts: tuple[Part, ...], heading: str, path: Path) -> bool:
    """Run the parts, write the file after each, and return whether all passed."""
    start, summary, outputs, verdicts = time.monotonic(), [heading], [], set()
    for part in parts:
        verdict, output = run(part, start)
        verdicts.add(verdict)
        summary.append(f"{part.title}: {verdict}, at {time.monotonic() - start:.0f} s")
        outputs.append(f"\n## {part.title}\n\n{output[-_MOST_CHARACTERS:]}")
        print(summary[-1], flush=True)
        text = "\n".join([*summary, *outputs])
        path.write_text(text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}"), encoding="utf-8")
    return verdicts == {"passed"}


def main() -> None:
    """Run the check."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.txt"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device, so there is nothing to check.")
    heading = (
        f"ThinkRL {thinkrl.__version__}, {describe_machine('cuda')}, CUDA {torch.version.cuda}"
    )
    has_passed = check(PARTS, heading, options.output)
    print(f"Wrote {options.output}. Please attach it to an issue, whether or not it passed.")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
