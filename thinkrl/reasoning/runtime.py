"""The config of `thinkrl reason` and `thinkrl label-steps`, and what both build from it."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any, Self

from pydantic import SerializeAsAny, field_validator, model_validator

from thinkrl.config.components import ComponentConfig
from thinkrl.models.compatibility import Asked
from thinkrl.models.config import ModelConfig
from thinkrl.reasoning.explorer import SearchContext
from thinkrl.reasoning.labelling import Labeller, MonteCarloLabeller
from thinkrl.reasoning.problem import Problem
from thinkrl.reasoning.search import ChainOfThought, Search
from thinkrl.registry.base import find_subclass
from thinkrl.registry.reasoning import LABELLER_REGISTRY, PROBLEM_REGISTRY, SEARCH_REGISTRY
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.rollouts.command_config import CommandConfig, trained_model
from thinkrl.rollouts.inference import open_runner
from thinkrl.rollouts.runner import Runner
from thinkrl.utils.errors import blaming
from thinkrl.utils.imports import construct


class ProblemConfig(ComponentConfig):
    """Names a kind of problem. Other keys go to its constructor."""

    name: str | type[Problem] = "math"
    """`math`, `game24`, `FILE.py:CLASS`, or from Python the class itself."""

    def build(self) -> Problem:
        """Import the class, and give it its options."""
        with blaming("problem"):
            found = find_subclass(PROBLEM_REGISTRY, self.name, Problem)
            problem: Problem = construct(found, self.model_extra or {})
        return problem


class ReasoningConfig(CommandConfig):
    """The sections of a config that searching and labelling read. A training config will do."""

    model: ModelConfig
    problem: ProblemConfig = ProblemConfig()
    search: SerializeAsAny[Search] = ChainOfThought(name="cot")
    labelling: SerializeAsAny[Labeller] = MonteCarloLabeller(name="monte_carlo")
    step_scorer: StepScorerConfig | None = None

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """A run folder stands for its trained model."""
        config = super().from_mapping(values)
        return config.model_copy(update={"model": trained_model(config.model)})

    @field_validator("search", "labelling", mode="before")
    @classmethod
    def _as_its_own_class(cls, value: Any, info: Any) -> Any:
        value = {"name": value} if isinstance(value, str) else value
        if not isinstance(value, Mapping):
            return value
        kinds = {"search": (SEARCH_REGISTRY, Search), "labelling": (LABELLER_REGISTRY, Labeller)}
        value = {"name": cls.model_fields[info.field_name].default.name, **value}
        registry, base = kinds[info.field_name]
        return find_subclass(registry, str(value["name"]), base).model_validate(value)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        self.rollout.reject_unused("in a search, which takes the rollout's place", "method")
        if key := self.rollout.turn_taker:
            raise ValueError(f"{key} is for training. A search's rules are 'problem'.")
        return self


def open_search(config: ReasoningConfig, cleanup: ExitStack) -> tuple[SearchContext, Runner]:
    """Check the config and the model, whose weights load later. `cleanup` gets what to close."""
    asked: Asked = {"tree_search": "A search over steps"}
    rollout, runner = open_runner(config.model, config, cleanup, asked, is_search=True)
    problem = cleanup.enter_context(closing(config.problem.build()))
    params, separator = config.rollout.params(), config.rollout.step_separator
    return SearchContext(problem, rollout.renderer, params, separator, config.train.seed), runner
