"""The figures of one problem, their means over problems, and paired differences."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from thinkrl.data.records import Episode
from thinkrl.evaluation.estimates import bootstrap_interval, pass_at_k
from thinkrl.evaluation.voting import majority_vote
from thinkrl.rewards.base import Reward
from thinkrl.rewards.golds import GoldReward, Outcome

Figures = Mapping[str, float | None]
"""One problem's figures by name. None is a figure that its samples cannot give."""

_USUAL_K = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256, 512, 1000, 1024)


@dataclass(frozen=True)
class Sample:
    """An episode, and the tokens that it took. None where a server gave no count."""

    episode: Episode
    prompt_tokens: int | None
    completion_tokens: int | None


def measure(samples: Sequence[Sample], label: str, reward: Reward | None) -> dict[str, Any]:
    """Return one problem's `figures`, `majority_answer` and `samples`, ready for JSON.

    Args:
        samples: The scored answers to the problem.
        label: The name of the reward that decides what is correct.
        reward: That reward. Only a `GoldReward` can read the answers to vote on.
    """
    lines = [_describe(sample, label, reward) for sample in samples]
    scored = [line for line in lines if line["reward"] is not None]
    judged = [line for line in lines if line["correct"] is not None]
    num_correct = sum(line["correct"] for line in judged)
    figures = {"accuracy": _mean([line["correct"] for line in judged])}
    for k in (*(k for k in _USUAL_K if k < len(lines)), len(lines)):
        figures[f"pass@{k}"] = pass_at_k(len(judged), num_correct, k) if k <= len(judged) else None
    majority = None
    if isinstance(reward, GoldReward) and len(lines) > 1:
        majority, figures["majority_vote"] = _vote(judged, reward.equivalent)
    outcomes = [x["outcome"] for x in lines if Outcome.NO_ANSWER in _kinds(x["outcome"])]
    figures |= {
        "reward": _mean([line["reward"] for line in scored]),
        "tokens": _mean([line["completion_tokens"] for line in lines]),
        "truncated": _mean([sample.episode.truncated for sample in samples]),
        "unanswered": _mean([outcome == Outcome.NO_ANSWER for outcome in outcomes]),
        "unscored": 1 - len(scored) / len(lines),
    }
    return {"figures": figures, "majority_answer": majority, "samples": lines}


def summarise(rows: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, float | None]]:
    """Return each figure's mean and interval, over the rows of `measure` that have it."""
    figures = _estimates([row["figures"] for row in rows])
    lines = (line for row in rows for line in row["samples"])
    if any(line["score"] is not None and line["correct"] is None for line in lines):
        # The reward is a matter of degree, so its odd 0 or 1 is no verdict.
        return {k: v for k, v in figures.items() if not k.startswith(("accuracy", "pass@"))}
    return figures


def compare(
    figures: Sequence[Figures], baseline: Sequence[Figures]
) -> dict[str, dict[str, float | None]]:
    """Return each figure's mean gain and its interval, over the problems where both have it."""
    return _estimates(
        [
            {
                name: value - other
                for name, value in ours.items()
                if value is not None and (other := theirs.get(name)) is not None
            }
            for ours, theirs in zip(figures, baseline, strict=True)
        ]
    )


def _estimates(problems: Sequence[Figures]) -> dict[str, dict[str, float | None]]:
    estimates: dict[str, dict[str, float | None]] = {}
    for name in dict.fromkeys(name for figures in problems for name in figures):
        if values := [value for figures in problems if (value := figures.get(name)) is not None]:
            estimates[name] = {**bootstrap_interval(values)._asdict(), "rows": len(values)}
    return estimates


def _describe(sample: Sample, label: str, reward: Reward | None) -> dict[str, Any]:
    episode = sample.episode
    score = episode.rewards.get(label)
    outcome = episode.outcomes.get(label)
    answer = None
    if isinstance(reward, GoldReward) and outcome in (Outcome.CORRECT, Outcome.WRONG):
        answer = reward.final_answer(episode.reply)
    return {
        "completion": episode.completion,
        **({"turns": episode.turns} if len(episode.turns) > 1 else {}),
        "answer": answer,
        "correct": _is_correct(score, outcome),
        "score": score,
        "outcome": outcome,
        "reward": episode.reward,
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
