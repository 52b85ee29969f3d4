"""Metrics of scored episodes. A mean over no values is NaN, which the logs write as null."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import TypeVar

import numpy as np

from thinkrl.data.records import Episode, Example
from thinkrl.utils.metrics import describe, entropy

Item = TypeVar("Item", Episode, Example)


def summarise_rollouts(groups: Sequence[Sequence[Episode]]) -> dict[str, float]:
    """Return the metrics of one step's training episodes."""
    episodes = [episode for group in groups for episode in group]
    rewards = describe([episode.reward for episode in episodes if episode.reward is not None])
    scores = {
        "reward/mean": rewards.mean,
        "reward/std": rewards.std,
        "reward/skewness": rewards.skewness,
        "reward/kurtosis": rewards.kurtosis,
        "reward/unscored": _mean(episode.reward is None for episode in episodes),
        "reward/abstained": _mean(e.reward is None and not e.failures for e in episodes),
        "reward/flat_groups": _mean(map(is_flat, groups)),
        **_by_reward(episodes, "reward"),
    }
    return {
        **(scores if episodes[0].rewards else {}),
        **_lengths(episodes, "rollout/length"),
        "rollout/turns": _mean(sum(m["role"] == "assistant" for m in e.turns) for e in episodes),
        **_limits(episodes, "rollout"),
        **_by_tool(episodes),
        **_by_source(episodes, "sources"),
        # The mean surprisal of sampled tokens estimates the entropy, at no cost.
        "rollout/entropy": _mean_surprisal(episodes),
        "rollout/answer_entropy": _mean(map(_completion_entropy, groups)),
    }


def summarise_evaluation(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the metrics of held-out episodes."""
    scores = {
        "eval/reward": _mean(episode.reward for episode in episodes),
        "eval/reward_stderr": _standard_error([e.reward for e in episodes if e.reward is not None]),
        "eval/unscored": _mean(episode.reward is None for episode in episodes),
        **_by_reward(episodes, "eval/reward"),
    }
    return {
        **(scores if episodes[0].rewards else {}),
        **_lengths(episodes, "eval/length"),
        **_limits(episodes, "eval"),
        **_by_source(episodes, "eval/sources"),
    }


def summarise_teacher_kl(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the mean over held-out episodes of the KL per token that is noted on each."""
    kls = [kl for episode in episodes if (kl := episode.notes["teacher_kl"]) is not None]
    metrics = {"eval/teacher_kl": _mean(kls), "eval/teacher_kl_stderr": _standard_error(kls)}
    for name, own in items_by_source(episodes).items():
        metrics[f"eval/sources/{name}/teacher_kl"] = _mean(e.notes["teacher_kl"] for e in own)
    return metrics


def length_accuracy(pairs: Sequence[Example]) -> float:
    """Return how often the completion with more tokens is the chosen one. A tie counts half."""
    lengths = ([trace.num_completion_tokens for trace in pair.traces] for pair in pairs)
    return _mean((chosen > rejected) + (chosen == rejected) / 2 for chosen, rejected in lengths)


def is_flat(group: Sequence[Episode]) -> bool:
    """Return whether a group's rewards are all equal in float32, as training sees them."""
    return len({np.float32(e.reward) for e in group if e.reward is not None}) < 2


def errors_by_tool(episodes: Sequence[Episode]) -> dict[str, list[str | None]]:
    """Return, for each tool, what each of its calls raised, or None."""
    names = dict.fromkeys(name for episode in episodes for name in episode.tool_errors)
    return {n: [error for e in episodes for error in e.tool_errors.get(n, ())] for n in names}


def items_by_source(items: Iterable[Item]) -> dict[str, list[Item]]:
    """Divide episodes or examples by the name of their source, if there is a list of sources."""
    divided: dict[str, list[Item]] = {}
    for item in items:
        if source := (item.task if isinstance(item, Episode) else item).row.source:
            divided.setdefault(source, []).append(item)
    return divided


def _by_source(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, own in items_by_source(episodes).items():
        if own[0].rewards:
            metrics[f"{prefix}/{name}/reward"] = _mean(episode.reward for episode in own)
        metrics[f"{prefix}/{name}/length"] = _mean(e.num_completion_tokens for e in own)
        metrics[f"{prefix}/{name}/truncated"] = _mean(episode.out_of_tokens for episode in own)
        metrics[f"{prefix}/{name}/share"] = len(own) / len(episodes)
    return metrics


def _by_tool(episodes: Sequence[Episode]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, calls in errors_by_tool(episodes).items():
        metrics[f"tools/{name}/calls"] = len(calls)
        metrics[f"tools/{name}/error_rate"] = _mean(error is not None for error in calls)
    return metrics


def _limits(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    metrics = {f"{prefix}/truncated": _mean(episode.out_of_tokens for episode in episodes)}
    if any(episode.environment_reward is not None for episode in episodes):
        metrics[f"{prefix}/out_of_turns"] = _mean(episode.out_of_turns for episode in episodes)
    return metrics


def _lengths(episodes: Sequence[Episode], name: str) -> dict[str, float]:
    lengths = describe([episode.num_completion_tokens for episode in episodes])
    return {name: lengths.mean, f"{name}_p50": lengths.p50, f"{name}_p95": lengths.p95}


def _mean_surprisal(episodes: Sequence[Episode]) -> float:
    traces = [t for episode in episodes for t in episode.traces if t.has("sampler_logprobs")]
    sums = (t.array("sampler_logprobs")[t.array("loss_mask")].sum(dtype=float) for t in traces)
    count = sum(trace.num_completion_tokens for trace in traces)
    return -math.fsum(sums) / count if count else math.nan


def _completion_entropy(group: Sequence[Episode]) -> float:
    """Return 0 if a group's completions are the same, and the log of its size if all differ."""
    return entropy(list(Counter(episode.completion for episode in group).values()))


def _by_reward(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    metrics = {}
    for label in episodes[0].rewards:
        metrics[f"{prefix}/{label}/mean"] = _mean(episode.rewards[label] for episode in episodes)
        metrics[f"{prefix}/{label}/failures"] = sum(label in e.failures for e in episodes)
        num_applied = sum(e.rewards[label] is not None or label in e.failures for e in episodes)
        metrics[f"{prefix}/{label}/applied"] = num_applied
        outcomes = Counter(e.outcomes[label] for e in episodes if label in e.outcomes)
        kinds = {type(outcome) for outcome in outcomes if isinstance(outcome, StrEnum)}
        for outcome in dict.fromkeys([*(member for kind in kinds for member in kind), *outcomes]):
            metrics[f"{prefix}/{label}/{outcome}"] = outcomes[outcome] / num_applied
    for name in dict.fromkeys(name for episode in episodes for name in episode.metrics):
        metrics[f"{prefix}/{name}"] = _mean(episode.metrics.get(name) for episode in episodes)
    return metrics


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def _mean(values: Iterable[float | None]) -> float:
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else math.nan
