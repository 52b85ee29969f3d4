"""Majority vote over final answers that may be written in different ways."""

import operator
from collections.abc import Callable, Sequence


def majority_vote(
    answers: Sequence[str | None],
    *,
    equivalent: Callable[[str, str], bool] = operator.eq,
    weights: Sequence[float] | None = None,
) -> int | None:
    """Return the index at which the winning answer first appears. A tie goes to the first seen.

    Args:
        answers: Final answers. None does not vote, and if all are None so is the result.
        equivalent: Whether two answers are the same, such as `MathReward.equivalent`.
        weights: Each answer's votes. By default, 1.
    """
    totals: dict[int, float] = {}
    leaders: dict[str, int] = {}
    votes = [1.0] * len(answers) if weights is None else weights
    for index, (answer, weight) in enumerate(zip(answers, votes, strict=True)):
        if answer is None:
            continue
        if answer not in leaders:
            alike = (i for i in totals if equivalent(str(answers[i]), answer))
            leaders[answer] = next(alike, index)
        totals[leaders[answer]] = totals.get(leaders[answer], 0.0) + weight
    return max(totals, key=totals.__getitem__, default=None)
