"""The whole config. Sections that belong to another package are declared there."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from pydantic import Field, PositiveInt, SerializeAsAny, field_validator, model_validator

from thinkrl.algorithms.base import Algorithm
from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.teachers.config import TeacherConfig
from thinkrl.config.settings import Settings, unknown_keys
from thinkrl.config.train import TrainConfig
from thinkrl.config.trl_names import trl_hint
from thinkrl.data.config import DataConfig
from thinkrl.engine.config import OptimizerChoice
from thinkrl.models.config import ModelConfig
from thinkrl.peft.config import PeftConfig
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.rewards.config import AnyRewards, RewardConfig
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.rollouts.config import RolloutConfig
from thinkrl.training.callbacks.config import Callbacks
from thinkrl.utils.errors import InputError, suggest

FORMAT_VERSION = 1


class Config(Settings):
    """Everything that describes a run. `thinkrl.load_config` reads one from YAML or a dict."""

    format_version: PositiveInt = FORMAT_VERSION
    """The version of the config's format."""
    model: ModelConfig
    algorithm: SerializeAsAny[AlgorithmConfig]
    """The objective and the hyperparameters of its optimiser."""
    # The default is not stored, so that the configs of older runs still match.
    optimizer: OptimizerChoice = Field(OptimizerChoice(), exclude_if=lambda own: own.is_default)
    """What applies the gradient, and the precision of the trained weights."""
    data: DataConfig = DataConfig()
    rewards: AnyRewards = Field((RewardConfig(name="math"),), exclude_if=lambda own: not own)
    """What scores a completion. Its reward is their weighted sum. For an algorithm that needs
    none, there is none by default."""
    teacher: TeacherConfig | None = Field(default=None, exclude_if=lambda own: own is None)
    """The model to distil from."""
    rollout: RolloutConfig = RolloutConfig()
    step_scorer: StepScorerConfig | None = None
    peft: PeftConfig | None = None
    train: TrainConfig = TrainConfig()
    callbacks: Callbacks = Field(default=(), exclude_if=lambda own: not own)
    """Code of your own that watches the run, and may end it."""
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
        config = cls.parse(_with_vllm_defaults(values), find_key=partial(_find_key, values))
        if config.train.epochs is None or "steps" in config.train.model_fields_set:
            config = config.for_run_of(config.train.steps)
        if config.is_online and not config.has_rewards:
            return config.model_copy(update={"rewards": ()})
        return config

    def for_run_of(self, num_steps: int) -> "Config":
        """Return the config with this length, and with the defaults that follow from it.

        :meta private:
        """
        train = self.train
        train = train if train.steps == num_steps else train.model_copy(update={"steps": num_steps})
        return self.model_copy(
            update={"algorithm": self.algorithm.for_run_of(num_steps), "train": train}
        )

    @property
    def has_rewards(self) -> bool:
        """Whether sampled completions are scored.

        :meta private:
        """
        is_wanted = self.algorithm.needs_rewards or "rewards" in self.model_fields_set
        return self.is_online and is_wanted and bool(self.rewards)

    @property
    def is_online(self) -> bool:
        """Whether the algorithm samples its own completions, and so reads `rollout` and `rewards`.

        :meta private:
        """
        return find_algorithm(self.algorithm.name).data_kind == "prompts"

    @model_validator(mode="before")
    @classmethod
    def _drop_null_sections(cls, values: Any) -> Any:
        """A null section is left out, even another command's. That removes an inherited one."""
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
        hints = {}
        for key in (str(key) for key in value if key not in config_class.model_fields):
            hints[key] = suggest(key, config_class.model_fields)
            if owners := _algorithms_with_key(key):
                hints[key] = (
                    f"It belongs to {', '.join(owners[:3])}, but not to {value['name']}. Remove it "
                    f"from the config, or reset the section with algorithm={value['name']}."
                )
        if hints and config_class.model_config["extra"] == "forbid":
            raise unknown_keys(hints)
        return config_class.model_validate(value)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.data.eval is None:
            self.train.reject_unused("when data.eval is null", "keep_best", "early_stopping")
        if self.train.epochs is not None:
            self._check_epochs()
        if not self.has_rewards:
            self.data.reject_unused("without rewards to tell what is solved", "curriculum")
        if self.peft is not None and self.peft.prefix_length:
            self._check_virtual_tokens(self.peft.method)
        if self.is_online:
            self._check_online()
        else:
            self._check_offline()
        self._check_reasoning()
        self._check_teacher()
        return self

    def _check_epochs(self) -> None:
        # A run stores the steps that its epochs came to.
        if "steps" in self.train.model_fields_set and not self.library_versions:
            raise ValueError("train.steps and train.epochs both set the run's length. Keep one.")
        if self.data.streaming:
            raise ValueError(
                "train.epochs needs the number of rows, which a stream lacks. Set train.steps."
            )

    def _check_teacher(self) -> None:
        algorithm, teacher, rollout = self.algorithm, self.teacher, self.rollout
        if teacher is None:
            if algorithm.needs_teacher:
                raise ValueError(f"{algorithm.name} needs a teacher. Set teacher.name.")
            return
        if not algorithm.needs_teacher:
            fix = (
                "Set algorithm.teacher_coef"
                if hasattr(algorithm, "teacher_coef")
                else "Use distill"
            )
            raise ValueError(
                f"'teacher' has no effect under {algorithm.name}. {fix}, or remove it."
            )
        if teacher.server is not None and algorithm.needs_teacher_logits:
            raise ValueError(
                "teacher.server gives only the sampled tokens' log-probs, which serve for the "
                "reverse KL on the student's own samples. Load the teacher by its name, or remove "
                "algorithm.divergence and algorithm.on_policy."
            )
        if teacher.server is not None and rollout.temperature != 1:
            raise ValueError("teacher.server scores at temperature 1. Remove rollout.temperature.")
        if teacher.hint is not None and (rollout.agent or not self.is_online):
            raise ValueError(
                "teacher.hint is added to a prompt that ThinkRL samples from. Remove it."
            )
        if teacher.shows_success and not (self.has_rewards and rollout.samples_per_prompt > 1):
            raise ValueError(
                "teacher.hint shows a successful completion of the same group, so it needs "
                "rewards, and rollout.samples_per_prompt of 2 or more."
            )

    def _check_virtual_tokens(self, method: str) -> None:
        name = self.algorithm.name
        if find_algorithm(name).policy_class.head_kind != "language":
            raise ValueError(f"{name} cannot be trained with {method}. Use lora.")
        if self.train.activation_checkpointing and method == "prefix_tuning":
            raise ValueError("prefix_tuning does not work with train.activation_checkpointing.")
        if self.rollout.sampler == "vllm":
            raise ValueError(f"vLLM cannot run {method}'s virtual tokens. Use lora.")

    def _check_offline(self) -> None:
        name = self.algorithm.name
        for section in sorted({"rewards", "rollout", "step_scorer"} & self.model_fields_set):
            raise ValueError(
                f"{name} learns from the completions in the data, so '{section}' has no effect. "
                f"Remove it, or set {section}=null."
            )
        self.train.reject_unused(f"under {name}, which has no rewards", "max_reward_failure_rate")
        self.data.reject_unused(f"under {name}, which samples no completions", "examples")

    def _check_online(self) -> None:
        algorithm, rollout = self.algorithm, self.rollout
        reason = f"under {algorithm.name}, whose sizes are in rollout"
        self.train.reject_unused(reason, "batch_size", "max_length")
        if self.data.overlong == "truncate":
            raise ValueError("data.overlong: a prompt that is cut is another question. Use drop.")
        if algorithm.needs_rewards and not self.rewards:
            raise ValueError(f"rewards is empty, but {algorithm.name} needs one, such as math.")
        if algorithm.written_share:
            self.data.reject_unused("on completions that are not sampled", "examples")
        if rollout.temperature == 0:
            raise ValueError(
                "rollout.temperature is 0, but greedy completions give no policy gradient. "
                "Use a value above 0, such as 1. Evaluation is always greedy."
            )
        if not rollout.turn_taker and any(r.name == "environment" for r in self.rewards):
            raise ValueError(
                "the reward 'environment' needs one. Set rollout.environment or rollout.agent."
            )
        lacks_logprobs = rollout.sampler == "vllm" and rollout.has_penalty
        if lacks_logprobs and (algorithm.needs_sampler_logprobs or rollout.max_staleness):
            raise ValueError(
                "Under rollout.repetition_penalty, vLLM does not report the log-probs that "
                "mismatch_correction and max_staleness need. Remove the former."
            )
        if rollout.samples_per_prompt < algorithm.min_group_size:
            raise ValueError(
                f"rollout.samples_per_prompt is {rollout.samples_per_prompt}, but {algorithm.name} "
                f"compares completions of the same prompt. Use {algorithm.min_group_size} or more."
            )

    def _check_reasoning(self) -> None:
        if self.algorithm.needs_tree != bool(self.rollout.tree_width):
            raise ValueError(
                "rollout.tree_width and algorithm.advantage=siblings go together: any other "
                "advantage would count a shared step once per completion. Set both, or neither."
            )
        self.algorithm.check_step_rewards(self.step_scorer is not None)
        if self.step_scorer and (self.rollout.turn_taker or self.rollout.tree_width):
            key = self.rollout.turn_taker or "rollout.environment"
            raise ValueError(f"step_scorer works with neither {key} nor tree_width.")


def find_algorithm(name: str) -> type[Algorithm[Any]]:
    """Look an algorithm up by its name or import path."""
    found = ALGORITHM_REGISTRY[name]
    if not (inspect.isclass(found) and issubclass(found, Algorithm)):
        raise InputError(f"'{name}' is not a subclass of thinkrl.algorithms.Algorithm.")
    return found


def _with_vllm_defaults(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in the algorithm's `vllm_defaults`, if vLLM samples and reports its log-probs."""
    rollout, algorithm = values.get("rollout"), values.get("algorithm")
    if not (isinstance(rollout, Mapping) and rollout.get("sampler") == "vllm"):
        return values
    if RolloutConfig.parse(rollout, "rollout", partial(_find_key, values)).has_penalty:
        return values
    algorithm = {"name": algorithm} if isinstance(algorithm, str) else algorithm
    if not (isinstance(algorithm, Mapping) and isinstance(algorithm.get("name"), str)):
        return values
    defaults = find_algorithm(algorithm["name"]).config_class.vllm_defaults
    return {**values, "algorithm": {**defaults, **algorithm}}


def _algorithms_with_key(key: str) -> list[str]:
    owners = []
    for name in ALGORITHM_REGISTRY:
        with suppress(InputError):  # Another package's broken algorithm is not this user's fault.
            if key in find_algorithm(name).config_class.model_fields:
                owners.append(name)
    return owners


def _find_key(values: Mapping[str, Any], key: str) -> str | None:
    """Say where a key goes that is one of TRL's, or that exists in another section."""
    section, algorithm = values.get("algorithm"), AlgorithmConfig
    with suppress(InputError):
        name = (
            section.get("name")
            if isinstance(section, Mapping)
            else getattr(section, "name", section)
        )
        algorithm = find_algorithm(str(name)).config_class
    sections: dict[str, type[Settings]] = {
        "algorithm": algorithm,
        "model": ModelConfig,
        "data": DataConfig,
        "rollout": RolloutConfig,
        "peft": PeftConfig,
        "train": TrainConfig,
    }
    homes = [f"'{name}.{key}'" for name, own in sections.items() if key in own.model_fields]
    if 0 < len(homes) <= 2 and key != "name":
        return f"Did you mean {' or '.join(homes)}?"
    return trl_hint(key, algorithm.model_fields)
