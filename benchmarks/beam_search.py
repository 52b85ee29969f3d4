"""Time the step beam search against the same search written with plain `generate` calls.

All sides have the same model, prompts, sampling settings, scorer and rules. Their samples differ,
so the generated tokens are printed beside the times.

    python benchmarks/beam_search.py
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from thinkrl.config.files import read_config, shipped_configs
from thinkrl.data.readers.sources import read_rows
from thinkrl.data.records import Task
from thinkrl.reasoning.batching import run_together
from thinkrl.reasoning.equations import equations
from thinkrl.reasoning.explorer import SearchContext
from thinkrl.reasoning.runtime import ReasoningConfig, open_search
from thinkrl.rollouts.runner import Runner

BEAMS, WIDTH, MAX_STEPS, MAX_STEP_TOKENS = 2, 4, 4, 20
Beam = tuple[int, ...]


def with_thinkrl(config: Any, context: SearchContext, runner: Runner, tasks: Sequence[Task]) -> int:
    """Run the search, and return the tokens that it generated."""
    explorers = [context.explorer(task, index) for index, task in enumerate(tasks)]
    works = [config.search.run(explorer) for explorer in explorers]
    run_together(works, runner.sampler, config.step_scorer.build())
    return sum(explorer.num_tokens for explorer in explorers)


def with_generate(
    model: Any, tokenizer: Any, ends: set[int], temperature: float, tasks: Sequence[Task]
) -> int:
    """The same, with one `generate` call per level for all the beams of all the tasks."""
    live = [(index, task.prompt_ids) for index, task in enumerate(tasks)]
    room, num_tokens = [BEAMS] * len(tasks), 0
    for _ in range(MAX_STEPS):
        prompts = tokenizer.pad(
            {"input_ids": [list(ids) for _, ids in live]}, padding_side="left", return_tensors="pt"
        )
        sampled = model.generate(
            **prompts,
            do_sample=True,
            temperature=temperature,
            top_k=0,
            top_p=1.0,
            num_return_sequences=WIDTH,
            max_new_tokens=MAX_STEP_TOKENS,
            eos_token_id=[tokenizer.eos_token_id, *ends],
        )[:, prompts["input_ids"].shape[1] :].tolist()
        children: dict[tuple[int, Beam], float] = {}
        for row, tokens in enumerate(sampled):
            index, ids = live[row // WIDTH]
            stops = [i for i, t in enumerate(tokens) if t in ends or t == tokenizer.eos_token_id]
            step = tokens[: stops[0] + 1] if stops else tokens
            num_tokens += len(step)
            if stops:
                children[index, (*ids, *step)] = equations([tokenizer.decode(step)])
        live = []
        for index in range(len(tasks)):
            own = sorted((c for c in children if c[0] == index), key=lambda c: -children[c])
            going_on = [c for c in own[: room[index]] if c[1][-1] != tokenizer.eos_token_id]
            room[index] -= len(own[: room[index]]) - len(going_on)
            live += going_on
        if not live:
            break
    return num_tokens


def timed(name: str, search: Callable[[], int], repeats: int) -> float:
    """Print and return the median seconds."""
    seconds, tokens = [], []
    for seed in range(repeats):
        torch.manual_seed(seed)
        started = time.perf_counter()
        tokens.append(search())
        seconds.append(time.perf_counter() - started)
    print(f"{name:<36}{statistics.median(seconds):6.1f} s  {statistics.mean(tokens):6.0f} tokens")
    return statistics.median(seconds)


def main() -> None:
    """Run each side, one after the other."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    search = {"name": "beam", "beams": BEAMS, "width": WIDTH, "max_steps": MAX_STEPS}
    changes = {"search": {**search, "max_step_tokens": MAX_STEP_TOKENS}, "model.device": "cpu"}
    changes["rollout.max_new_tokens"] = MAX_STEPS * MAX_STEP_TOKENS
    config = ReasoningConfig.from_mapping(read_config(shipped_configs()["reasoning/beam"], changes))
    with ExitStack() as cleanup:
        context, runner = open_search(config, cleanup)
        tasks = context.tasks(list(read_rows(config.data.train, "eval"))[: options.problems])
        model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
        tokenizer = context.renderer.tokenizer
        ends = {token for token in range(len(tokenizer)) if "\n" in tokenizer.decode([token])}
        plain = partial(with_generate, model, tokenizer, ends, config.rollout.temperature)
        with_thinkrl(config, context, runner, tasks[:1])  # Loads the model.
        own = timed(
            "ThinkRL", partial(with_thinkrl, config, context, runner, tasks), options.repeats
        )
        others = [
            timed("generate, all problems at once", partial(plain, tasks), options.repeats),
            timed("generate, one by one", lambda: sum(plain([t]) for t in tasks), options.repeats),
        ]
    print(f"ThinkRL is {min(others) / own:.1f} times as fast as the faster of the two.")


if __name__ == "__main__":
    main()
