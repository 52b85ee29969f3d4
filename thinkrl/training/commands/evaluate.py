"""`thinkrl.evaluate`: from a config to a folder of answers and figures."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from thinkrl import __version__
from thinkrl.data.config import DataConfig
from thinkrl.data.readers import read_rows
from thinkrl.data.records import Task
from thinkrl.data.rendering import Renderer
from thinkrl.data.splits import open_splits, usable_rows
from thinkrl.environments.rollout import episode_seeds
from thinkrl.evaluation.estimates import CONFIDENCE, NUM_RESAMPLES
from thinkrl.evaluation.figures import Sample, compare, measure, summarise
from thinkrl.evaluation.folder import EvalFolder, read_baseline, row_id
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.sampling.sampler import SamplingParams
from thinkrl.training.commands.eval_config import EvalConfig
from thinkrl.training.commands.solvers import LocalSolver, ServerSolver, Solver
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.seeding import derive_seed

_SAMPLES_AT_A_TIME = 256


def evaluate_rows(values: Mapping[str, Any], out: Path, baseline: Path | None) -> dict[str, Any]:
    """Answer and score the rows of `data.eval`, write the folder `out`, and return its summary."""
    config = EvalConfig.from_mapping(values)
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(closing(EvalFolder(out)))
        rewards = WeightedRewards(config.rewards, max_failure_rate=1, num_steps=config.train.steps)
        cleanup.callback(rewards.close)
        solver = cleanup.enter_context(closing(_build_solver(config)))
        tasks = _read_tasks(config.data, solver.renderer)
        for task in tasks:
            rewards.check(task)
        rewards.finish_checks()
        settings = _settings(config)
        earlier = None if baseline is None else read_baseline(baseline, tasks, settings)
        rows = []
        for task, samples in zip(tasks, _answers(tasks, solver, rewards, config), strict=True):
            rows.append(measure(samples, *rewards.first_for(task)))
            about = {"row": task.row.place, "id": row_id(task), "columns": task.row.columns}
            folder.add_row(about | rows[-1])
        summary = {**_totals(rows), "figures": summarise(rows)}
        if earlier is not None:
            gains = compare([row["figures"] for row in rows], earlier)
            gains = {name: gain for name, gain in gains.items() if name in summary["figures"]}
            summary["comparison"] = {"baseline": str(baseline), "differences": gains}
        libraries = {name: version(name) for name in ("torch", "transformers", "math-verify")}
        summary |= {
            "interval": {"confidence": CONFIDENCE, "resamples": NUM_RESAMPLES},
            "settings": settings,
            "library_versions": {"thinkrl": __version__, **libraries},
        }
        folder.finish(summary)
    return summary


def _build_solver(config: EvalConfig) -> Solver:
    if config.server is not None:
        return ServerSolver(config.server, config)
    assert config.model is not None  # nosec B101
    return LocalSolver(config.model, config)


def _read_tasks(data: DataConfig, renderer: Renderer[Task]) -> list[Task]:
    if data.eval is None or data.eval.path == "auto":
        # The very rows that training holds out.
        if tasks := open_splits(data, renderer, seed=0).eval:
            return tasks
        raise InputError("No rows of data.train are held out. Name the rows with --data.")
    tasks = [task for _, task in usable_rows(read_rows(data.eval, "eval"), renderer)]
    # Training's default limit would silently cut a benchmark short.
    if "eval_rows" in data.model_fields_set and len(tasks) > data.eval_rows:
        logger.warning(f"data.eval_rows keeps the first {data.eval_rows} of {len(tasks)} rows.")
        return tasks[: data.eval_rows]
    return tasks


def _answers(
    tasks: Sequence[Task], solver: Solver, rewards: WeightedRewards, config: EvalConfig
) -> Iterator[list[Sample]]:
    """Yield each task's scored samples, a part at a time, so that a crash loses little."""
    group_size = config.rollout.samples_per_prompt
    seeds = episode_seeds(derive_seed(config.train.seed, "eval"), len(tasks), group_size)
    at_a_time = max(_SAMPLES_AT_A_TIME, 2 * (config.rollout.max_concurrent or 0))
    size = max(1, at_a_time // group_size)
    for start in range(0, len(tasks), size):
        groups = solver(tasks[start : start + size], seeds[start : start + size])
        written = [[s.episode for s in group if not s.episode.failures] for group in groups]
        scored = rewards.score(written) if any(written) else written
        for group, episodes in zip(groups, map(iter, scored), strict=True):
            yield [s if s.episode.failures else replace(s, episode=next(episodes)) for s in group]
        logger.info(f"Evaluated {start + len(groups)} of {len(tasks)} rows.")


def _totals(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    samples = [sample for row in rows for sample in row["samples"]]
    totals: dict[str, Any] = {"rows": len(rows), "samples": len(samples)}
    for name in ("prompt_tokens", "completion_tokens"):
        counts = [sample[name] for sample in samples if sample[name] is not None]
        totals[name] = sum(counts) if counts else None
    return totals


def _settings(config: EvalConfig) -> dict[str, Any]:
    """Return what decides the figures, as a config that repeats the evaluation."""
    read = {*SamplingParams.model_fields, "samples_per_prompt", "environment", "max_turns"}
    settings = config.model_dump(mode="json", fallback=repr)
    settings["rollout"] = {k: v for k, v in settings["rollout"].items() if k in read}
    settings["train"] = {"seed": config.train.seed}
    settings["data"] = config.data.model_dump(mode="json", exclude_unset=True)
    return settings
