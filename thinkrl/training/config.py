"""The whole config. Sections that belong to another package are declared there."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from thinkrl.algorithms.base import Algorithm, AlgorithmConfig
from thinkrl.algorithms.policy_gradient_config import PolicyGradientConfig
from thinkrl.data.config import DataConfig
from thinkrl.environments.base import EnvironmentConfig
from thinkrl.integration.vllm_client import VLLMConfig
from thinkrl.models.config import ModelConfig
from thinkrl.peft.config import PeftConfig
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.steps.config import StepScorerConfig
from thinkrl.sampling.sampler import SamplingParams
from thinkrl.utils.errors import InputError
from thinkrl.utils.settings import Settings, Share

FORMAT_VERSION = 1


class RolloutConfig(SamplingParams):
    """How many answers a step samples, and how."""

    prompts_per_step: PositiveInt = 4
    """Prompts in one step."""
    samples_per_prompt: PositiveInt = 8
    """Answers to each prompt: the size of a group."""
    max_refills: NonNegativeInt = 10
    """Under dynamic sampling, the most further rounds of prompts that one step may sample."""
    environment: EnvironmentConfig | None = None
    """What the model takes turns with. Without one, it answers once."""
    max_turns: PositiveInt = 8
    """With an environment, the most turns of the model. They share `max_new_tokens`."""
    thinking_budget: PositiveInt | None = None
    """After this many tokens, a thought is closed and the answer is asked for."""
    step_separator: Annotated[str, Field(min_length=1)] = "\n\n"
    """What ends a step of reasoning."""
    tree_width: Annotated[int, Field(ge=2)] | None = None
    """Sample a prompt's answers as a tree, with this many next steps at each fork."""
    sampler: Literal["local", "vllm"] = "local"
    """Where answers are generated: in the trainer's processes, or on a vLLM server."""
    vllm: VLLMConfig = VLLMConfig()
    """That server, and the bridge that carries weights to it."""
    max_staleness: NonNegativeInt = 0
    """With a server, sample up to this many steps ahead while training. 0 is synchronous."""
    max_concurrent: PositiveInt | None = None
    """The most answers that are written at a time. By default 64 on a CPU and 256 on a GPU."""

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if self.sampler == "local":
            self.reject_unused("unless sampler is vllm", "vllm", "max_staleness")
        if self.environment is None:
            self.reject_unused("without an environment", "max_turns")
        else:
            self.reject_unused("with an environment", "tree_width")
        if self.tree_width is not None:
            self.reject_unused("with tree_width", "thinking_budget")
        return self

    def params(self, **changes: Any) -> SamplingParams:
        """Return the settings that a sampler takes."""
        own = {name: getattr(self, name) for name in SamplingParams.model_fields}
        return SamplingParams.parse({**own, **changes}, "rollout")


class TrainConfig(Settings):
    """The length of the run, its schedule and its output."""

    steps: PositiveInt = 100
    """Batches to train on. A step is one batch, with all the updates made from it."""
    batch_size: PositiveInt = 8
    """For offline algorithms, the rows in one step."""
    max_length: PositiveInt = 1024
    """For offline algorithms, the most tokens in one sequence, if the model takes that many."""
    seed: int = 0
    """Decides the order of the data and every sample."""
    output_dir: Path = Path("runs/default")
    """The run folder. An earlier run there is never overwritten."""
    save_every: PositiveInt | None = 50
    """Steps between checkpoints. The last step is saved too. Null writes none."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints to keep."""
    keep_best: bool = True
    """Also keep the step with the best held-out reward, or else the lowest held-out loss."""
    eval_every: PositiveInt | None = 50
    """Steps between evaluations. There is always one before and one after training."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises to its peak."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    min_lr_ratio: Share = 0.0
    """The share of the peak that it falls towards."""
    max_tokens_per_microbatch: PositiveInt | None = None
    """The most tokens in one forward pass. It affects memory and speed, and not the result. By
    default 1280 on a CPU, and on a GPU what should fit, up to 16384."""
    activation_checkpointing: bool = False
    """Recompute activations in the backward pass: much less memory, for about a third more time."""
    max_reward_failure_rate: Share = 0.5
    """Stop, with a checkpoint, if a reward fails on more than this share of a batch."""
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Where to send the metrics, besides `metrics.jsonl`."""
    profile: tuple[PositiveInt, ...] = ()
    """Steps to record with PyTorch's profiler. True is the second, as the first warms up."""
    distributed: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """How several processes divide the model. `auto` is what `accelerate launch` asks for, else
    DDP, and also runs in one process. Any other value stops the run unless it is in force."""
    zero_stage: Literal[2, 3] | None = None
    """DeepSpeed's stage: 2 shards gradients and moments, and 3 the weights too. By default, 2."""
    deepspeed_config: Path | dict[str, Any] | None = None
    """Your own DeepSpeed JSON, as a file or in place."""
    rank_timeout: PositiveFloat = 3600.0
    """The most seconds that one process waits for another."""

    @field_validator("trackers", mode="before")
    @classmethod
    def _from_one_name(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("profile", mode="before")
    @classmethod
    def _from_one_step(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or isinstance(value, bool):
            return (min(2, info.data.get("steps", 2)),) if value else ()
        return (value,) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _reject_idle_keys(self) -> Self:
        if (last := max(self.profile, default=0)) > self.steps:
            raise ValueError(f"'profile' names step {last} of {self.steps}. Name an earlier one.")
        if self.save_every is None:
            self.reject_unused("when save_every is null", "keep_best")
        if self.lr_schedule == "constant":
            self.reject_unused("when lr_schedule is constant", "min_lr_ratio")
        if self.distributed != "deepspeed":
            self.reject_unused("unless distributed is deepspeed", "zero_stage", "deepspeed_config")
        return self


class Config(Settings):
    """Everything that describes a run. `thinkrl.load_config` reads one from YAML or a dict."""

    format_version: PositiveInt = FORMAT_VERSION
    """The version of the config's format."""
    model: ModelConfig
    algorithm: SerializeAsAny[AlgorithmConfig]
    data: DataConfig = DataConfig()
    rewards: Annotated[tuple[RewardConfig, ...], Field(min_length=1)] = (RewardConfig(name="math"),)
    rollout: RolloutConfig = RolloutConfig()
    step_scorer: StepScorerConfig | None = None
    peft: PeftConfig | None = None
    train: TrainConfig = TrainConfig()
    library_versions: dict[str, str] = Field(default_factory=dict)
    """In a run folder, the versions that wrote it. It has no effect."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Config":
        """Validate a plain dict, or raise an `InputError` that names each fault."""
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
        """Whether the algorithm samples its own answers, and so reads `rollout` and `rewards`."""
        return find_algorithm(self.algorithm.name).data_kind == "prompts"

    @model_validator(mode="before")
    @classmethod
    def _drop_null_sections(cls, values: Any) -> Any:
        """A section that is null or left empty has its defaults. That removes an inherited one."""
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if value is not None}

    @field_validator("rewards", mode="before")
    @classmethod
    def _from_one_reward(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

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
