"""The whole config. Sections that belong to another package are declared there."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from pydantic import (
    Field,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from thinkrl.algorithms.base import Algorithm
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.policy_gradient_config import PolicyGradientConfig
from thinkrl.config.settings import Settings
from thinkrl.config.train import TrainConfig
from thinkrl.data.config import DataConfig
from thinkrl.models.config import ModelConfig
from thinkrl.peft.config import PeftConfig
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.rewards.config import RewardConfig, Rewards
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.utils.errors import InputError

FORMAT_VERSION = 1


class Config(Settings):
    """Everything that describes a run. `thinkrl.load_config` reads one from YAML or a dict."""

    format_version: PositiveInt = FORMAT_VERSION
    """The version of the config's format."""
    model: ModelConfig
    algorithm: SerializeAsAny[AlgorithmConfig]
    """The objective and its optimiser."""
    data: DataConfig = DataConfig()
    rewards: Rewards = (RewardConfig(name="math"),)
    """What scores an answer. Its reward is their weighted sum."""
    rollout: RolloutConfig = RolloutConfig()
    step_scorer: StepScorerConfig | None = None
    peft: PeftConfig | None = None
    train: TrainConfig = TrainConfig()
    library_versions: dict[str, str] = Field(default_factory=dict)
    """In a run folder, the versions that wrote it. It has no effect."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Config":
        """Validate a plain dict, or raise an `InputError` that names each fault.

        :meta private:
        """
        version = values.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"This config has format version {version}, and this release of ThinkRL reads "
                f"up to {FORMAT_VERSION}. Upgrade ThinkRL."
            )
        # A null section is one that is left out, even if it is another command's.
        values = {key: value for key, value in values.items() if value is not None}
        config = cls.parse(_with_mismatch_correction(values), find_key=_find_key)
        algorithm = config.algorithm.for_run_of(config.train.steps)
        return config.model_copy(update={"algorithm": algorithm})

    @property
    def is_online(self) -> bool:
        """Whether the algorithm samples its own answers, and so reads `rollout` and `rewards`.

        :meta private:
        """
        return find_algorithm(self.algorithm.name).data_kind == "prompts"

    @model_validator(mode="before")
    @classmethod
    def _drop_null_sections(cls, values: Any) -> Any:
        """A section that is null or left empty has its defaults. That removes an inherited one."""
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if value is not None}

    @field_validator("algorithm", mode="before")
    @classmethod
    def _as_its_own_class(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"name": value}
        if isinstance(value, AlgorithmConfig):
            value = value.model_dump(exclude_unset=True)
        if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
            raise ValueError(f"it needs a name, one of: {', '.join(ALGORITHM_REGISTRY)}.")
        config_class = find_algorithm(value["name"]).config_class
        for key in value.keys() - config_class.model_fields.keys():
            if owners := _algorithms_with_key(key):
                hint = (
                    f"It belongs to {', '.join(owners[:3])}, but not to {value['name']}. Remove it "
                    f"from the config, or reset the section with algorithm={value['name']}."
                )
                raise PydanticCustomError("unknown_key", "{hint}", {"key": key, "hint": hint})
        return config_class.model_validate(value)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        name = self.algorithm.name
        if self.data.eval is None:
            self.train.reject_unused("when data.eval is null", "keep_best")
        if self.peft is not None and self.peft.prefix_length:
            if find_algorithm(name).policy_class.head_kind != "language":
                raise ValueError(f"{name} cannot be trained with {self.peft.method}. Use lora.")
            if self.train.activation_checkpointing and self.peft.method == "prefix_tuning":
                raise ValueError("prefix_tuning does not work with train.activation_checkpointing.")
            if self.rollout.sampler == "vllm":
                raise ValueError(f"vLLM cannot run {self.peft.method}'s virtual tokens. Use lora.")
        if not self.is_online:
            for section in sorted({"rewards", "rollout", "step_scorer"} & self.model_fields_set):
                raise ValueError(
                    f"{name} learns from the answers in the data, so '{section}' has no effect. "
                    f"Remove it, or set {section}=null."
                )
            self.train.reject_unused(
                f"under {name}, which has no rewards", "max_reward_failure_rate"
            )
            self.data.reject_unused(f"under {name}, which answers no prompts", "examples")
            return self
        self.train.reject_unused(
            f"under {name}, whose sizes are in rollout", "batch_size", "max_length"
        )
        if self.data.overlong == "truncate":
            raise ValueError("data.overlong: a prompt that is cut is another question. Use drop.")
        if self.rollout.temperature == 0:
            raise ValueError(
                "rollout.temperature is 0, but greedy answers give no policy gradient. "
                "Use a value above 0, such as 1. Evaluation is always greedy."
            )
        if self.rollout.environment is None and any(r.name == "environment" for r in self.rewards):
            raise ValueError("the reward 'environment' needs one. Set rollout.environment.")
        is_corrected = getattr(self.algorithm, "mismatch_correction", None)
        lacks_logprobs = self.rollout.sampler == "vllm" and self.rollout.reshapes_distribution
        if lacks_logprobs and (is_corrected or self.rollout.max_staleness):
            raise ValueError(
                "Under rollout.top_p, top_k or repetition_penalty, vLLM does not report the "
                "log-probs that mismatch_correction and max_staleness need. Remove the former."
            )
        if self.rollout.samples_per_prompt < self.algorithm.min_group_size:
            raise ValueError(
                f"rollout.samples_per_prompt is {self.rollout.samples_per_prompt}, but "
                f"{self.algorithm.name} compares answers to the same prompt. "
                f"Use {self.algorithm.min_group_size} or more."
            )
        return self

    @model_validator(mode="after")
    def _check_reasoning(self) -> Self:
        algorithm, rollout = self.algorithm, self.rollout
        if (getattr(algorithm, "advantage", None) == "siblings") != bool(rollout.tree_width):
            raise ValueError(
                "rollout.tree_width and algorithm.advantage=siblings go together: any other "
                "advantage would count a shared step once for each answer. Set both, or neither."
            )
        takes_steps = isinstance(algorithm, PolicyGradientConfig)
        if self.step_scorer is None:
            if takes_steps:
                algorithm.reject_unused("without a step_scorer", "step_reward_coef", "step_credit")
        elif not takes_steps:
            raise ValueError(f"{algorithm.name} has no use for step rewards. Remove step_scorer.")
        elif rollout.environment or rollout.tree_width:
            raise ValueError("step_scorer works with neither rollout.environment nor tree_width.")
        return self


def find_algorithm(name: str) -> type[Algorithm[Any]]:
    """Look an algorithm up by its name or import path."""
    found = ALGORITHM_REGISTRY[name]
    if not (inspect.isclass(found) and issubclass(found, Algorithm)):
        raise InputError(f"'{name}' is not a subclass of thinkrl.algorithms.Algorithm.")
    return found


def _with_mismatch_correction(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A server's log-probs are not quite the trainer's, so by default the loss corrects for it."""
    rollout, algorithm = values.get("rollout"), values.get("algorithm")
    if not (isinstance(rollout, Mapping) and rollout.get("sampler") == "vllm"):
        return values
    if RolloutConfig.parse(rollout, "rollout", _find_key).reshapes_distribution:
        return values
    algorithm = {"name": algorithm} if isinstance(algorithm, str) else algorithm
    if not (isinstance(algorithm, Mapping) and isinstance(algorithm.get("name"), str)):
        return values
    if "mismatch_correction" not in find_algorithm(algorithm["name"]).config_class.model_fields:
        return values
    return {**values, "algorithm": {"mismatch_correction": "token_truncate", **algorithm}}


def _algorithms_with_key(key: str) -> list[str]:
    owners = []
    for name in ALGORITHM_REGISTRY:
        with suppress(InputError):  # Another package's broken algorithm is not this user's fault.
            if key in find_algorithm(name).config_class.model_fields:
                owners.append(name)
    return owners


def _find_key(key: str) -> str | None:
    """Return the dotted name of a key that exists, but in another section."""
    sections: dict[str, type[Settings]] = {
        "algorithm": AlgorithmConfig,
        "model": ModelConfig,
        "data": DataConfig,
        "rollout": RolloutConfig,
        "peft": PeftConfig,
        "train": TrainConfig,
    }
    homes = [f"{name}.{key}" for name, section in sections.items() if key in section.model_fields]
    return homes[0] if len(homes) == 1 else None
