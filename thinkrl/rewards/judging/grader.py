"""Finding each completion's rubric, and judging the completion by it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from pydantic import field_validator, model_validator

from thinkrl.rewards.base import Failure, first_failure, unless_failed
from thinkrl.rewards.judging import prompts
from thinkrl.rewards.judging.base import Case, Judge, read_column
from thinkrl.rewards.judging.config import JudgeConfig
from thinkrl.rewards.judging.items import (
    PREDEFINED,
    RUBRIC_FORM,
    Pitfalls,
    Rubric,
    explicit_reward,
    parse_rubric,
    rating_reward,
)
from thinkrl.utils.errors import InputError, suggest


class GraderConfig(JudgeConfig):
    """A judge, and where its rubrics come from."""

    rubric: Any = "generate"
    """`generate` for one per prompt, the name of a predefined one, or a list of items."""
    rubric_column: str | None = None
    """The column that holds each row's rubric."""
    reference_column: str | None = None
    """The column of a reference answer or label, which only the judge sees."""
    pitfalls: Pitfalls = "withhold"
    """Whether a committed pitfall only loses its weight, or has it subtracted as well."""

    @field_validator("rubric")
    @classmethod
    def _check_rubric(cls, rubric: Any) -> Any:
        names = ["generate", *PREDEFINED]
        if not isinstance(rubric, str):
            parse_rubric(rubric)
        elif rubric not in names:
            raise ValueError(f"there is none named {rubric!r:.60}. {suggest(rubric, names)}")
        return rubric

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.rubric_column is not None:
            self.reject_unused("beside rubric_column", "rubric")
        if self.rubric == "toxicity" and self.reference_column is None:
            raise ValueError(
                "the toxicity rubric needs the true label. Name its column with reference_column, "
                "or on the command line with --reference-column."
            )
        return self


class Grader:
    """Judges completions by rubrics. A `Failure` in place of a rubric becomes the result."""

    def __init__(self, config: GraderConfig, judge: Judge) -> None:
        self.config, self.judge = config, judge
        self._generated: dict[str, Rubric] = {}

    def given_rubric(self, columns: Mapping[str, Any]) -> Rubric | None:
        """Return a row's rubric, or None if it is to be generated."""
        name, rubric = self.config.rubric_column, self.config.rubric
        if name is None:
            return PREDEFINED.get(rubric) if isinstance(rubric, str) else parse_rubric(rubric)
        value = read_column(columns, name)
        try:
            return parse_rubric(value)
        except ValueError as error:
            raise InputError(f"in '{name}', {error}. Repair or remove the row.") from error

    def fill_in(
        self, cases: Sequence[Case], given: Sequence[Rubric | None]
    ) -> list[Rubric | Failure]:
        """Generate the rubrics that are not given. A prompt keeps the first that it gets."""
        questions = [prompts.ask_for_rubric(case) for case in cases]
        pairs = list(zip(questions, given, strict=True))
        new = [question for question, own in pairs if not own and question not in self._generated]
        failures = {}
        for question, rubric in zip(new, self.judge.ask(new, RUBRIC_FORM), strict=True):
            if isinstance(rubric, Failure):
                failures[question] = Failure(f"no rubric was generated: {rubric.reason}")
            else:
                self._generated[question] = rubric
        return [own or failures.get(q) or self._generated[q] for q, own in pairs]

    def explicit(
        self, cases: Sequence[Case], rubrics: Sequence[Rubric | Failure]
    ) -> list[tuple[float, list[bool]] | Failure]:
        """Ask about each item. Return the reward and the verdicts, unless any one is missing."""
        asked = [
            (number, item, prompts.ask_about_item(case, item))
            for number, (case, rubric) in enumerate(zip(cases, rubrics, strict=True))
            if not isinstance(rubric, Failure)
            for item in rubric
        ]
        replies: dict[str, Any] = {}
        for is_pitfall, form in ((False, prompts.MET_FORM), (True, prompts.AVOIDED_FORM)):
            questions = [q for _, item, q in asked if (item.category == "pitfall") == is_pitfall]
            replies.update(zip(questions, self.judge.ask(questions, form), strict=True))
        verdicts: list[list[Any]] = [[] for _ in cases]
        for number, _, question in asked:
            verdicts[number].append(replies[question])
        return [
            rubric
            if isinstance(rubric, Failure)
            else first_failure(met) or (explicit_reward(rubric, met, self.config.pitfalls), met)
            for rubric, met in zip(rubrics, verdicts, strict=True)
        ]

    def implicit(
        self, cases: Sequence[Case], rubrics: Sequence[Rubric | Failure]
    ) -> list[float | Failure]:
        """Ask for one rating of each completion, with its whole rubric in view."""
        questions = [
            rubric if isinstance(rubric, Failure) else prompts.ask_for_rating(case, rubric)
            for case, rubric in zip(cases, rubrics, strict=True)
        ]
        ratings = unless_failed(partial(self.judge.ask, form=prompts.RATING_FORM), questions)
        return [rating_reward(rating) for rating in ratings]
