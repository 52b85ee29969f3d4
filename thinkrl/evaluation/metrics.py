"""The figures of one problem, their means over problems, and paired differences."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from thinkrl.data.records import Episode
from thinkrl.evaluation.estimates import is_share, mean_interval, pass_at_k
from thinkrl.evaluation.voting import majority_vote
from thinkrl.rewards.base import Reward
from thinkrl.rewards.code.reward import CodeReward
from thinkrl.rewards.gym import ReasoningGymReward
from thinkrl.rewards.reference_answers import Outcome, ReferenceReward

Figures = Mapping[str, float | None]
"""One problem's figures by name. None is a figure that its samples cannot give."""
Estimates = dict[str, dict[str, float | None]]
"""Each figure's `mean`, `low`, `high` and number of `rows`."""

# These check a completion against a reference answer or tests. Others may check only its form.
_VERIFIERS = (ReferenceReward, CodeReward, ReasoningGymReward)
_CORRECTNESS = ("accuracy", "pass@", "majority_vote", "unanswered")
_USUAL_K = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256, 512, 1000, 1024)


@dataclass(frozen=True)
class Sample:
    """An episode, and the tokens that it took. None where a server gave no count."""

    episode: Episode
    prompt_tokens: int | None
    completion_tokens: int | None


def measure(
    samples: Sequence[Sample], rewards: Mapping[str, tuple[Reward, float]]
) -> dict[str, Any]:
    """Return one problem's figures, those of each reward, and its samples, ready for JSON.

    Args:
        samples: The scored completions of the problem.
        rewards: Each reward that applies to it, with its weight, by label.
    """
    by_reward, majorities, graded = {}, {}, []
    verdicts = {
        k: [_verdict(s.episode, k, reward) for s in samples] for k, (reward, _) in rewards.items()
    }
    for label, own in verdicts.items():
        by_reward[label], majorities[label] = _figures_of(own, rewards[label][0])
        if any(verdict["score"] is not None and verdict["correct"] is None for verdict in own):
            graded.append(label)
    judge = _judge_among(rewards)
    of_judge = by_reward[judge] if judge else {}
    takes_turns = any(sample.episode.environment_reward is not None for sample in samples)
    figures = {
        **{name: value for name, value in of_judge.items() if name.startswith(_CORRECTNESS)},
        "reward": _mean([sample.episode.reward for sample in samples]),
        "tokens": _mean([sample.completion_tokens for sample in samples]),
        "truncated": _mean([sample.episode.out_of_tokens for sample in samples]),
        "out_of_turns": _mean([s.episode.out_of_turns for s in samples]) if takes_turns else None,
        "unscored": _mean([s.episode.reward is None for s in samples]) if rewards else None,
    }
    judged = verdicts[judge] if judge else [_verdict(s.episode, "", None) for s in samples]
    return {
        "figures": figures,
        "accuracy_by": judge,
        "rewards": by_reward,
        "graded_rewards": graded,
        "majority_answer": majorities[judge] if judge else None,
        "samples": list(map(_describe, samples, judged)),
    }


def summarise(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the means and intervals of the rows of `measure`, each over the rows that have it.

    They are the `figures`, those of each of the `rewards`, and the rewards behind the former's
    accuracy, as `accuracy_by`.
    """
    # Where a reward is a matter of degree, its odd 0 or 1 is no verdict.
    graded = {label for row in rows for label in row["graded_rewards"]}
    judges = dict.fromkeys(row["accuracy_by"] for row in rows if row["rewards"])
    figures = estimates([row["figures"] for row in rows])
    if None in judges or graded & judges.keys():
        figures = _without_verdicts(figures)
    rewards = {}
    for label in dict.fromkeys(label for row in rows for label in row["rewards"]):
        own = estimates([row["rewards"].get(label, {}) for row in rows])
        rewards[label] = _without_verdicts(own) if label in graded else own
    named = list(judges) if "accuracy" in figures else []
    return {"figures": figures, "accuracy_by": named, "rewards": rewards}


def compare_rows(
    rows: Sequence[Mapping[str, Any]],
    baseline: Sequence[Mapping[str, Any]],
    summary: Mapping[str, Any],
    *,
    is_judged_alike: bool,
) -> dict[str, Any]:
    """Return the paired `differences` in a summary's figures, and in those of its `rewards`.

    Args:
        rows: What `measure` returned for each problem.
        baseline: The same of another model.
        summary: What `summarise` made of `rows`.
        is_judged_alike: Whether the same rewards are behind the accuracy of both.
    """

    def gains(shown: Estimates, reward: str | None = None) -> Estimates:
        ours, theirs = (
            [row["figures"] if reward is None else row["rewards"].get(reward, {}) for row in side]
            for side in (rows, baseline)
        )
        return {name: gain for name, gain in compare(ours, theirs).items() if name in shown}

    differences = gains(summary["figures"])
    if not is_judged_alike:
        differences = {k: v for k, v in differences.items() if not k.startswith(_CORRECTNESS)}
    rewards = {label: gains(own, label) for label, own in summary["rewards"].items()}
    return {"differences": differences, "rewards": {k: v for k, v in rewards.items() if v}}


def compare(figures: Sequence[Figures], baseline: Sequence[Figures]) -> Estimates:
    """Return each figure's mean gain and its interval, over the problems where both have it."""
    return estimates(
        [
            {
                name: value - other
                for name, value in ours.items()
                if value is not None and (other := theirs.get(name)) is not None
            }
            for ours, theirs in zip(figures, baseline, strict=True)
        ],
        are_gains=True,
    )


def estimates(problems: Sequence[Figures], *, are_gains: bool = False) -> Estimates:
    """Return each figure's mean and interval, over the problems that have it."""
    found: Estimates = {}
    for name in dict.fromkeys(name for figures in problems for name in figures):
        if values := [value for figures in problems if (value := figures.get(name)) is not None]:
            highest = 1 if is_share(name) else math.inf
            lowest = 0 if is_share(name) or name == "tokens" else -math.inf
            estimate = mean_interval(values, -highest if are_gains else lowest, highest)
            found[name] = {**estimate._asdict(), "rows": len(values)}
    return found


def _judge_among(rewards: Mapping[str, tuple[Reward, float]]) -> str | None:
    """Return the reward that says what is correct, or None if no single one evidently does."""
    weights = {
        k: weight for k, (reward, weight) in rewards.items() if isinstance(reward, _VERIFIERS)
    }
    if weights:
        return max(weights, key=weights.__getitem__)
    weights = {label: weight for label, (_, weight) in rewards.items()}
    heaviest = [label for label, weight in weights.items() if weight == max(weights.values())]
    return heaviest[0] if len(heaviest) == 1 else None


def _figures_of(
    verdicts: Sequence[Mapping[str, Any]], reward: Reward
) -> tuple[dict[str, float | None], str | None]:
    """Return one reward's figures for a problem, and the majority's final answer."""
    judged, count = [v for v in verdicts if v["correct"] is not None], len(verdicts)
    num_correct = sum(verdict["correct"] for verdict in judged)
    figures = {
        "score": _mean([verdict["score"] for verdict in verdicts]),
        "accuracy": _mean([verdict["correct"] for verdict in judged]),
    }
    for k in (*(k for k in _USUAL_K if k < count), count):
        figures[f"pass@{k}"] = pass_at_k(len(judged), num_correct, k) if k <= len(judged) else None
    majority = None
    if isinstance(reward, ReferenceReward) and count > 1:
        majority, figures["majority_vote"] = _vote(judged, reward.equivalent)
    outcomes = [v["outcome"] for v in verdicts if Outcome.NO_ANSWER in _kinds(v["outcome"])]
    figures["unanswered"] = _mean([outcome == Outcome.NO_ANSWER for outcome in outcomes])
    figures["unscored"] = _mean([verdict["score"] is None for verdict in verdicts])
    return figures, majority


def _without_verdicts(figures: Estimates) -> Estimates:
    return {k: v for k, v in figures.items() if not k.startswith(("accuracy", "pass@"))}


def _verdict(episode: Episode, label: str, reward: Reward | None) -> dict[str, Any]:
    score, outcome, answer = episode.rewards.get(label), episode.outcomes.get(label), None
    if isinstance(reward, ReferenceReward) and outcome in (Outcome.CORRECT, Outcome.WRONG):
        answer = reward.final_answer(episode.reply)
    correct = _is_correct(score, outcome)
    return {"answer": answer, "correct": correct, "score": score, "outcome": outcome}


def _describe(sample: Sample, verdict: Mapping[str, Any]) -> dict[str, Any]:
    episode = sample.episode
    return {
        "completion": episode.completion,
        **({"turns": episode.turns} if len(episode.turns) > 1 else {}),
        **verdict,
        "reward": episode.reward,
        "rewards": episode.rewards,
        "status": episode.status,
        "prompt_tokens": sample.prompt_tokens,
        "completion_tokens": sample.completion_tokens,
        **({"failures": episode.failures} if episode.failures else {}),
    }


def _is_correct(score: float | None, outcome: str | None) -> bool | None:
    if score is None:
        return None
    if Outcome.CORRECT in _kinds(outcome):
        return outcome == Outcome.CORRECT
    return score == 1 if score in (0, 1) else None


def _kinds(outcome: str | None) -> Sequence[str | None]:
    """Return the outcomes that the reward is known to tell apart."""
    return list(type(outcome)) if isinstance(outcome, StrEnum) else [outcome]


def _vote(
    judged: Sequence[Mapping[str, Any]], equivalent: Callable[[str, str], bool]
) -> tuple[str | None, float | None]:
    winner = majority_vote([line["answer"] for line in judged], equivalent=equivalent)
    if winner is None:
        return None, 0.0 if judged else None
    return judged[winner]["answer"], float(judged[winner]["correct"])


def _mean(values: Sequence[float | None]) -> float | None:
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else None
