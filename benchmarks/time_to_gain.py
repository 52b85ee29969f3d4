"""Time the quickstart task on ThinkRL and on TRL, until held-out reward has risen by 20 points.

Both get the same rows in the same order, the same reward and the same schedule. Each is evaluated
after every step. The time of that, and of loading, is left out.
"""

import argparse
import random
import sys

import yaml
from running import HERE, add_side_options, describe_machine, pythons_of, run_job
from transformers import AutoTokenizer
from workloads import GAIN, Job, Rows, chat_rows, has_gained

from thinkrl.data.tasks.arithmetic import arithmetic

QUICKSTART = HERE.parent / "configs" / "algos" / "grpo.yaml"
# These rows are short, and 4 at a time are as fast as 8 and faster than 16.
TRL_SETTINGS = {"per_device_train_batch_size": 4}


def quickstart_job(seed: int, options: argparse.Namespace) -> Job:
    """Describe the quickstart's config as a job."""
    config = yaml.safe_load(QUICKSTART.read_text())
    model, rollout, steps = config["model"]["name"], config["rollout"], config["train"]["steps"]
    rows = random.Random(seed).sample(arithmetic("train"), steps * rollout["prompts_per_step"])
    return Job(
        model,
        _with_answers(rows),
        steps,
        rollout["prompts_per_step"],
        samples_per_prompt=rollout["samples_per_prompt"],
        max_new_tokens=rollout["max_new_tokens"],
        learning_rate=config["algorithm"]["learning_rate"],
        lr_schedule=config["train"]["lr_schedule"],
        seed=seed,
        held_out=_with_answers(arithmetic("eval")[: config["data"]["eval_rows"]]),
        stop_token=AutoTokenizer.from_pretrained(model).eos_token_id,
        thinkrl=options.set,
        trl=TRL_SETTINGS | options.set_trl,
    )


def _with_answers(rows: Rows) -> list[dict[str, object]]:
    chats = chat_rows([row["prompt"] for row in rows])
    return [chat | {"answer": row["answer"]} for chat, row in zip(chats, rows, strict=True)]


def main() -> None:
    """Run each seed on each side, and print the times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add_side_options(parser)
    options = parser.parse_args()
    pythons = pythons_of(options)
    totals = dict.fromkeys(pythons, 0.0)
    misses = []
    print(describe_machine("cpu"))
    for seed in options.seeds:
        for side, python in pythons.items():
            result = run_job(quickstart_job(seed, options), side, python) or sys.exit(1)
            rewards, seconds = result["rewards"], sum(step["seconds"] for step in result["steps"])
            curve = " ".join(f"{reward:.3f}" for reward in rewards)
            print(f"seed {seed}  {result['version']:<16}{seconds:7.1f} s  {curve}", flush=True)
            totals[side] += seconds
            if not has_gained(rewards):
                misses.append(f"{side} with seed {seed}")
    if misses:
        sys.exit(f"No ratio, as these did not gain {GAIN:.0%}: {', '.join(misses)}.")
    if len(totals) == 2:
        print(f"ThinkRL took {totals['thinkrl'] / totals['trl']:.2f} of TRL's time.")


if __name__ == "__main__":
    main()
