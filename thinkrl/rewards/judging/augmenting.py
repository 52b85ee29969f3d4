"""Adding rubrics and rubric rewards to the rows of a data set."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from thinkrl.data.records import Row
from thinkrl.rewards.base import Failure, first_failure
from thinkrl.rewards.judging.base import Case, read_column, simplify
from thinkrl.rewards.judging.grader import Grader
from thinkrl.rewards.judging.items import Rubric
from thinkrl.rewards.judging.tables import Record, read_completion, read_prompt
from thinkrl.utils.errors import blaming


class Entry(NamedTuple):
    """A row that has been checked, with its rubric unless that is to be generated."""

    row: Row
    case: Case
    rubric: Rubric | None


def read_entry(
    row: Row, grader: Grader, prompt_column: str | None, completion_column: str | None
) -> Entry:
    """Check a row. With no `completion_column`, it needs no completion."""
    with blaming(row.place):
        case = Case(
            simplify(read_prompt(row.columns, prompt_column)),
            simplify(read_completion(row.columns, completion_column)) if completion_column else "",
            read_column(row.columns, grader.config.reference_column),
        )
        return Entry(row, case, grader.given_rubric(row.columns))


def augment(grader: Grader, methods: Collection[str], entries: Sequence[Entry]) -> Iterator[Record]:
    """Yield each row with its rubric, its reward by each of `methods`, and any failure's reason."""
    cases = [entry.case for entry in entries]
    rubrics = grader.fill_in(cases, [entry.rubric for entry in entries])
    skipped = [None] * len(cases)
    explicit = grader.explicit(cases, rubrics) if "explicit" in methods else skipped
    implicit = grader.implicit(cases, rubrics) if "implicit" in methods else skipped
    for entry, rubric, itemised, rated in zip(entries, rubrics, explicit, implicit, strict=True):
        record = dict(entry.row.columns)
        record["rubric"] = None if isinstance(rubric, Failure) else [asdict(i) for i in rubric]
        if itemised is not None:
            values = (None, None) if isinstance(itemised, Failure) else itemised
            record["reward_explicit"], record["verdicts"] = values
        if rated is not None:
            record["reward_implicit"] = None if isinstance(rated, Failure) else rated
        failure = first_failure([rubric, itemised, rated])
        record["reward_failure"] = failure.reason if failure else None
        record["labelled_by"] = f"model:{grader.config.model}"
        yield record
