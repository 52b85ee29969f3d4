"""RLTT against GRPO on a looped model, and both against more SFT on the warm-up's rows.

python -m benchmarks.results.looped
"""

from pathlib import Path

from benchmarks.results.runs import against_more_sft, differences
from benchmarks.results.seeds import Figures, over_seeds, parser_for

METHODS = {"RLTT": {"algorithm.name": "rltt"}, "GRPO": {"algorithm.name": "grpo"}}


def measure(seed: int, folder: Path) -> Figures:
    """Return each one's greedy accuracy on held-out rows, after the last loop."""
    figures = against_more_sft("looped_cpu", METHODS, seed, folder)
    return figures | differences(figures, ["RLTT"], "GRPO")


if __name__ == "__main__":
    over_seeds(measure, parser_for(__doc__, "looped").parse_args())
