"""RL on a masked diffusion model that sorts letters, against more SFT on the warm-up's rows.

python -m benchmarks.results.diffusion
"""

from functools import partial

from benchmarks.results.runs import against_more_sft
from benchmarks.results.seeds import over_seeds, parser_for

METHODS = {name: {"model.diffusion.estimator": name} for name in ("trajectory", "coupled")}

if __name__ == "__main__":
    measure = partial(against_more_sft, "diffusion_sorting", METHODS)
    over_seeds(measure, parser_for(__doc__, "diffusion").parse_args())
