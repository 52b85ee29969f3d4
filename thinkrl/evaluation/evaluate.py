"""`thinkrl.evaluate`: from a config to a folder of completions and figures."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from thinkrl.data.records import Task, row_id
from thinkrl.evaluation import folder
from thinkrl.evaluation.completions import Complete, open_completions
from thinkrl.evaluation.config import EvalConfig
from thinkrl.evaluation.metrics import Sample, compare_rows, measure, summarise
from thinkrl.evaluation.rows import SplitFinder, evaluation_items
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.base import episode_seeds
from thinkrl.rollouts.command_config import recorded_settings
from thinkrl.utils.digests import digest_of_job
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger
from thinkrl.utils.seeding import derive_seed

_SAMPLES_AT_A_TIME = 256
_UNREAD_ROLLOUT_KEYS = (
    "prompts_per_step",
    "max_refills",
    "step_separator",
    "tree_width",
    "router_replay",
    "sampler",
    "vllm",
    "max_staleness",
    "max_concurrent",
    "max_cache_gb",
)
# These change what the model is shown, but not the columns by which rows are paired.
_PROMPT_KEYS = ("system_prompt", "examples", "chat", "chat_template_options")


def evaluate_rows(
    values: Mapping[str, Any], out: Path, baseline: Path | None, split_of: SplitFinder
) -> dict[str, Any]:
    """Sample and score completions of `data.eval`, write `out`, and return its summary."""
    config = EvalConfig.from_mapping(values)
    with ExitStack() as cleanup:
        kept = cleanup.enter_context(folder.claim_folder(out))
        rewards = WeightedRewards(config.rewards, max_failure_rate=1, num_steps=config.train.steps)
        cleanup.callback(rewards.close)
        renderer, complete = open_completions(config, cleanup)
        tasks, num_trained = evaluation_items(
            config, config.model, renderer, split_of, rewards.check
        )
        rewards.finish_checks()
        settings = settings_of(config)
        earlier = folder.read_baseline(baseline, [t.row for t in tasks]) if baseline else None
        if earlier is not None:
            folder.warn_of_differences(_differences(earlier, settings))
        own = settings | {"rewards": [reward.model_dump() for reward in config.rewards]}
        asked = ((row_id(task.row), task.prompt_ids) for task in tasks)
        rows = kept.resume(digest_of_job(own, asked))
        for part in _answers(tasks, len(rows), complete, rewards, config):
            new = [folder.row_header(t.row) | measure(s, rewards.applying_to(t)) for t, s in part]
            kept.add(new)
            rows += new
            logger.info(f"Evaluated {len(rows)} of {len(tasks)} rows.")
        summary = {**_totals(rows), "trained_rows": num_trained, **summarise(rows)}
        if sources := folder.rows_by_source(rows):
            summary["sources"] = {n: {"rows": len(r), **summarise(r)} for n, r in sources.items()}
        if earlier is not None:
            summary["comparison"] = _comparison(rows, summary, earlier)
        summary |= folder.provenance(settings)
        folder.write_summary(out, summary)
        kept.finish()
    return summary


def settings_of(config: EvalConfig) -> dict[str, Any]:
    """Return what decides the figures, as a config that repeats the evaluation."""
    settings = recorded_settings(config)
    rollout = {k: v for k, v in settings["rollout"].items() if k not in _UNREAD_ROLLOUT_KEYS}
    # A reward function may ask for the length of the run.
    train = {"seed": config.train.seed, "steps": config.train.steps}
    return settings | {"rollout": rollout, "train": train}


def _answers(
    tasks: Sequence[Task],
    done: int,
    complete: Complete,
    rewards: WeightedRewards,
    config: EvalConfig,
) -> Iterator[list[tuple[Task, list[Sample]]]]:
    """Yield the tasks after the first `done` with their scored samples, a part at a time."""
    group_size = config.rollout.samples_per_prompt
    seeds = episode_seeds(derive_seed(config.train.seed, "eval"), len(tasks), group_size)
    at_a_time = max(_SAMPLES_AT_A_TIME, 2 * (config.rollout.max_concurrent or 0))
    size = max(1, at_a_time // group_size)
    for start in range(done, len(tasks), size):
        part = tasks[start : start + size]
        groups = complete(part, seeds[start : start + size])
        written = [[s.episode for s in group if not s.episode.failures] for group in groups]
        scored = rewards.score(written) if any(written) else written
        yield [
            (task, [s if s.episode.failures else replace(s, episode=next(episodes)) for s in group])
            for task, group, episodes in zip(part, groups, map(iter, scored), strict=True)
        ]


def _totals(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    samples = [sample for row in rows for sample in row["samples"]]
    totals: dict[str, Any] = {"rows": len(rows), "samples": len(samples)}
    for name in ("prompt_tokens", "completion_tokens"):
        counts = [sample[name] for sample in samples if sample[name] is not None]
        totals[name] = sum(counts) if counts else None
    return totals | {"rows_without_reward": sum(not row["rewards"] for row in rows)}


def _differences(baseline: folder.Baseline, settings: Mapping[str, Any]) -> list[str]:
    earlier = baseline.summary["settings"]
    with suppress(InputError):
        # An earlier release lacks the newer keys, which then have their defaults.
        earlier = settings_of(EvalConfig.parse(earlier))
    changed = ["rewards"] if earlier.get("rewards") != settings["rewards"] else []
    for section, keys in (
        ("rollout", {"method": None, **settings["rollout"]}),
        ("data", _PROMPT_KEYS),
    ):
        theirs = earlier.get(section, {})
        changed += [f"{section}.{k}" for k in keys if theirs.get(k) != settings[section].get(k)]
    return changed


def _comparison(
    rows: Sequence[Mapping[str, Any]], summary: Mapping[str, Any], baseline: folder.Baseline
) -> dict[str, Any]:
    # A summary that names no reward took the first.
    has_one_reward = len(baseline.summary["settings"].get("rewards", ())) == 1
    unnamed = summary["accuracy_by"] if has_one_reward and len(summary["rewards"]) == 1 else None
    is_judged_alike = baseline.summary.get("accuracy_by", unnamed) == summary["accuracy_by"]
    if not is_judged_alike and summary["accuracy_by"]:
        logger.warning("The baseline's accuracy may be another reward's, so it is not compared.")
    gains = compare_rows(rows, baseline.rows, summary, is_judged_alike=is_judged_alike)
    return {"baseline": str(baseline.path), **gains}
