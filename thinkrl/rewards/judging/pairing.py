"""Samples to preference pairs by a pairwise judge, as in RLAIF (Lee et al., arXiv 2309.00267)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from thinkrl.data.records import Row
from thinkrl.rewards.base import Failure, first_failure
from thinkrl.rewards.judging.base import Judge, Text, simplify
from thinkrl.rewards.judging.prompts import WINNER_FORM, ask_for_winner, quote
from thinkrl.rewards.judging.tables import Record, read_completion, read_prompt
from thinkrl.utils.errors import blaming


class Match(NamedTuple):
    """Two different completions to one prompt, and the columns that their rows have in common.

    `only_finished` is the one of them that the token limit has not cut off, if it has the other.
    """

    prompt: Text
    first: Text
    second: Text
    columns: Record
    only_finished: Text | None


def find_matches(
    rows: Sequence[Row], prompt_column: str | None, completion_column: str
) -> list[Match]:
    """Pair off each prompt's distinct completions in their order, so that each is used once."""
    groups: dict[str, dict[str, tuple[Text, Text, Row]]] = {}
    for row in rows:
        with blaming(row.place):
            prompt = read_prompt(row.columns, prompt_column)
            completion = read_completion(row.columns, completion_column)
        group = groups.setdefault(quote(prompt), {})
        group.setdefault(quote(completion), (prompt, completion, row))
    matches = []
    for group in groups.values():
        samples = list(group.values())
        for (prompt, first, a), (_, second, b) in zip(samples[::2], samples[1::2], strict=False):
            shared = {k: v for k, v in a.columns.items() if k != "status" and b.columns.get(k) == v}
            cut = [row.columns.get("status") == "truncated" for row in (a, b)]
            only_finished = (first, second)[cut[0]] if sum(cut) == 1 else None
            matches.append(Match(prompt, first, second, shared, only_finished))
    return matches


def judge_matches(
    judge: Judge, criteria: str, matches: Sequence[Match]
) -> Iterator[Record | Failure | None]:
    """Yield each match's pair, or None unless one completion wins in both orders."""
    questions = [
        ask_for_winner(simplify(match.prompt), simplify(a), simplify(b), criteria)
        for match in matches
        for a, b in ((match.first, match.second), (match.second, match.first))
    ]
    winners = judge.ask(questions, WINNER_FORM)
    for match, forward, backward in zip(matches, winners[::2], winners[1::2], strict=True):
        if (forward, backward) == ("A", "B"):
            yield _pair(match, match.first, match.second)
        elif (forward, backward) == ("B", "A"):
            yield _pair(match, match.second, match.first)
        else:
            yield first_failure([forward, backward])


def _pair(match: Match, chosen: Text, rejected: Text) -> Record | None:
    if rejected == match.only_finished:
        return None  # The model would learn to stop where the chosen one was cut off.
    return {**match.columns, "prompt": match.prompt, "chosen": chosen, "rejected": rejected}
