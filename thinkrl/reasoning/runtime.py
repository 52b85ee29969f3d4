"""The config of `thinkrl reason` and `thinkrl label-steps`, and what both build from it."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Self

from pydantic import SerializeAsAny, field_validator, model_validator

from thinkrl.config.components import ComponentConfig
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row, Task
from thinkrl.data.splits import usable_rows
from thinkrl.models.compatibility import Asked, check_pairing
from thinkrl.models.config import ModelConfig
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.peft.adapters import usable_length
from thinkrl.reasoning.explorer import Explorer, SearchContext
from thinkrl.reasoning.labelling import Labeller, MonteCarloLabeller
from thinkrl.reasoning.problem import Problem
from thinkrl.reasoning.search import ChainOfThought, Search
from thinkrl.registry.base import Registry
from thinkrl.registry.reasoning import LABELLER_REGISTRY, PROBLEM_REGISTRY, SEARCH_REGISTRY
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.rollouts.command_config import (
    CommandConfig,
    load_policy_to_sample,
    load_sampler,
    open_to_answer,
    trained_model,
)
from thinkrl.rollouts.config import asked_by_rollout
from thinkrl.sampling.sampler import Sampler
from thinkrl.sampling.vllm import VLLMSampler, check_server
from thinkrl.utils.errors import InputError, blaming
from thinkrl.utils.imports import construct
from thinkrl.utils.seeding import derive_seed


class ProblemConfig(ComponentConfig):
    """Names a kind of problem. Other keys go to its constructor."""

    name: str | type[Problem] = "math"
    """`math`, `game24`, `FILE.py:CLASS`, or from Python the class itself."""

    def build(self) -> Problem:
        """Import the class, and give it its options."""
        with blaming("problem"):
            found = _subclass(PROBLEM_REGISTRY, self.name, Problem)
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
        """See `CommandConfig`. A run folder stands for its trained model."""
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
        return _subclass(registry, str(value["name"]), base).model_validate(value)

    @model_validator(mode="after")
    def _check_sections(self) -> "ReasoningConfig":
        if self.rollout.environment is not None:
            raise ValueError("rollout.environment is for training. A search's rules are 'problem'.")
        return self


class SearchRuntime:
    """Checks a config and its rows, and loads the model only when it is first sampled from.

    Args:
        config: The config.
        cleanup: Gets what must be closed.
    """

    def __init__(self, config: ReasoningConfig, cleanup: ExitStack) -> None:
        self._config, self._cleanup = config, cleanup
        asked: Asked = {**asked_by_rollout(config.rollout), "tree_search": "A search over steps"}
        self._model = open_to_answer(config.model, asked)
        check_pairing(self._model, asked)
        rollout, length = config.rollout, usable_length(self._model)
        renderer = PromptRenderer(
            self._model.tokenizer, config.data, length, rollout.max_new_tokens
        )
        problem = cleanup.enter_context(closing(config.problem.build()))
        self.context = SearchContext(
            problem, renderer, rollout.params(), rollout.step_separator, length
        )

    def tasks(self, rows: Sequence[Row]) -> list[Task]:
        """Render and check the rows."""
        checked = usable_rows(rows, self.context.renderer, self.context.problem.check)
        return [task for _, task in checked]

    def explorer(self, task: Task, index: int, budget: int | None = None) -> Explorer:
        """Start the tree of the problem at `index`, whose samples depend on no other problem."""
        seed = derive_seed(self._config.train.seed, "reason", index)
        return Explorer(task, self.context, seed, budget)

    @cached_property
    def sampler(self) -> Sampler:
        """The sampler. A server is sent the model's weights, so that it surely runs those."""
        config, model = self._config, self._model
        if config.rollout.sampler == "local":
            return load_sampler(model, config)
        check_server(config.rollout.vllm)
        policy = load_policy_to_sample(model)
        if not isinstance(policy, CausalPolicy):
            raise InputError("vLLM serves only causal models. Set rollout.sampler=local.")
        server = VLLMSampler(
            policy,
            model.tokenizer,
            config.rollout.vllm,
            max_concurrent=config.rollout.max_concurrent,
        )
        self._cleanup.enter_context(closing(server)).sync_weights(0)
        return server


def _subclass(registry: Registry, name: str | type, base: type) -> Any:
    found = registry[name] if isinstance(name, str) else name
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise InputError(f"'{name}' is not a subclass of thinkrl.reasoning.{base.__name__}.")
    return found
