"""A PRM from ThinkRL's own step labels, the searches that it guides, and its step rewards.

The controls are the majority label, a majority vote at equal generated tokens, and GRPO on the
outcome alone. The labels are model-made: Monte Carlo rollouts of the policy itself.

python -m benchmarks.results.reasoning
"""

from pathlib import Path

import numpy as np

import thinkrl
from benchmarks.results.plots import curve, plotting
from benchmarks.results.runs import Settings, differences, train
from benchmarks.results.seeds import Figures, over_seeds, parser_for
from benchmarks.results.worksheets import LINE, warm_up

LINES, SAMPLES = range(5, 6), (4, 8, 16)
METHODS = ("majority vote", "best-of-N", "beam search", "MCTS")


def train_prm(config: Settings, seed: int, folder: Path) -> thinkrl.TrainResult:
    """Label the policy's solutions to some training rows, and train a PRM from the policy."""
    labels, problems = folder / "steps.jsonl", config["data"]["train"][:1500]
    labelling = {"labelling": {"name": "monte_carlo", "solutions": 4, "rollouts": 4}}
    thinkrl.label_steps(config | labelling, {"train.seed": seed}, data=problems, out=labels)
    prm = {
        "model": config["model"],
        "algorithm": {"name": "prm", "learning_rate": 1e-3},
        "data": {"train": labels, "eval_rows": 800, "chat": False},
        "train": {"steps": 600, "batch_size": 32, "lr_schedule": "linear", "eval_every": 1000},
    }
    return train(prm, seed, folder / "prm")


def search(config: Settings, scorer: Settings, seed: int, folder: Path) -> Figures:
    """Return the accuracy and the tokens of each search, at the cost of each number of samples."""
    figures = {}

    def run(name: str, settings: Settings, **changes: float) -> None:
        scored = {} if settings["name"] == "cot" else scorer
        overrides = {"train.seed": seed} | {f"rollout.{k}": v for k, v in changes.items()}
        found = thinkrl.reason(config | scored | {"search": settings}, overrides, out=folder / name)
        figures[name] = found["figures"]["accuracy"]["mean"]
        figures[f"{name}: tokens"] = found["figures"]["tokens"]["mean"]

    run("greedy", {"name": "cot"}, temperature=0)
    steps = {"max_step_tokens": LINE + 1}
    for n in SAMPLES:
        run(f"majority vote, {n}", {"name": "cot", "samples": n})
        budget = int(figures[f"majority vote, {n}: tokens"])
        run(f"best-of-N, {n}", {"name": "best_of_n", "samples": n})
        run(f"beam search, {n}", {"name": "beam", "beams": n // 4, "width": 4, **steps})
        run(f"MCTS, {n}", {"name": "mcts", "paths": 2 * n, "width": 3, "budget": budget, **steps})
        names = [f"{method}, {n}" for method in METHODS]
        figures |= differences(figures, names[1:], names[0])
    return figures


def measure(seed: int, folder: Path) -> Figures:
    """Run the whole loop."""
    config = warm_up(LINES, 0.2, seed, folder / "warm_up")
    prm = train_prm(config, seed, folder)
    figures = {"PRM": prm.eval_after["eval/accuracy"]}
    figures["majority label"] = prm.eval_after["eval/majority_accuracy"]
    scorer = {"step_scorer": {"name": "prm", "model": prm.model_dir}}
    figures |= differences(figures, ["PRM"], "majority label")
    figures |= search(config, scorer, seed, folder)
    config["rewards"] = [{"name": "math", "require_finished": True}]
    grpo = {"name": "grpo", "learning_rate": 1e-4, "kl_coef": 0.0}
    stepwise = scorer | {"algorithm": grpo | {"step_credit": "step"}}
    for name, own in (("outcome alone", {"algorithm": grpo}), ("step rewards", stepwise)):
        length = {"rollout.prompts_per_step": 16, "train.steps": 20}
        figures[name] = train(config | own, seed, folder / name, length).eval_after["eval/reward"]
    return figures | differences(figures, ["step rewards"], "outcome alone")


def plot(values: dict[str, np.ndarray], path: Path) -> None:
    """Draw accuracy against tokens, with 95% intervals over the seeds."""
    curves = {"greedy": ["greedy"]} | {m: [f"{m}, {n}" for n in SAMPLES] for m in METHODS}
    with plotting(path, "Generated tokens per problem", "Held-out accuracy") as axes:
        for label, names in curves.items():
            tokens = [values[f"{name}: tokens"] for name in names]
            curve(axes, tokens, [values[name] for name in names], label=label)


if __name__ == "__main__":
    flags = parser_for(__doc__, "reasoning").parse_args()
    plot(over_seeds(measure, flags), flags.out / "reasoning.png")
