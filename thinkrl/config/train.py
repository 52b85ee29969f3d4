"""The `train` section of a config."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from thinkrl.config.settings import Settings, Share
from thinkrl.utils.errors import suggest
from thinkrl.utils.imports import passed_from_python

DIAGNOSES = (
    "cut_off",
    "out_of_turns",
    "flat_rewards",
    "entropy_collapse",
    "kl_blow_up",
    "sampler_drift",
    "held_out_falls",
    "reward_falls",
    "teacher_kl_rises",
    "runaway_length",
    "failing_rewards",
    "failing_tools",
    "unscored_rows",
    "no_scores",
    "skipped_updates",
)
"""The symptoms that a run is watched for."""

_LAYOUT_KEYS = ("tensor_parallel", "expert_parallel", "context_parallel", "replicas")


class EarlyStoppingConfig(Settings):
    """When to end a run that has stopped improving. A plain number stands for the `patience`."""

    patience: PositiveInt = 3
    """End after this many evaluations in a row that are no better than the best so far."""
    min_delta: NonNegativeFloat = 0.0
    """To be better, an evaluation must gain more than this."""
    metric: str | None = None
    """A metric of the evaluations. By default, the one that chooses the best checkpoint."""
    mode: Literal["max", "min"] | None = None
    """Which way is better. By default `min` for a loss or a KL, and otherwise `max`."""

    @model_validator(mode="before")
    @classmethod
    def _from_patience(cls, value: Any) -> Any:
        return {} if value is True else {"patience": value} if isinstance(value, int) else value


class TrainConfig(Settings):
    """The length of the run, its schedule and its output."""

    steps: PositiveInt = 100
    """Batches to train on. A step is one batch, with all the updates made from it."""
    epochs: PositiveFloat | None = Field(default=None, exclude_if=lambda own: own is None)
    """Passes over the training rows, in place of `steps`."""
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
    """Also keep the step with the best held-out reward, or else the lowest held-out KL or loss."""
    eval_every: PositiveInt | None = 50
    """Steps between evaluations. There is always one before and one after training."""
    early_stopping: EarlyStoppingConfig | None = Field(default=None, exclude_if=lambda own: not own)
    """End the run once its evaluations stop improving."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises to its peak."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    min_lr_ratio: Share = 0.0
    """The share of the peak that it falls towards."""
    max_tokens_per_microbatch: PositiveInt | None = None
    """The most tokens in one forward pass. It affects memory and speed, and not the result. By
    default 1280 on a CPU, and on a GPU what should fit, up to 16384."""
    activation_checkpointing: bool | None = None
    """Recompute activations in the backward pass: much less memory, for about a third more time.
    By default, only in a pass that a long row takes more than a quarter over the token budget,
    or over 2,560 tokens under a CPU's default one."""
    max_reward_failure_rate: Share = 0.5
    """Stop, with a checkpoint, if a reward fails on more than this share of a batch."""
    ignore_diagnoses: tuple[str, ...] = ()
    """Diagnoses, such as `cut_off`, that the run, its report and `check` are not to warn of."""
    trackers: tuple[Any, ...] = ()
    """Where to send the metrics, besides `metrics.jsonl`: `tensorboard`, `wandb`, `mlflow`,
    `FILE.py:CLASS`, or from Python an object with `log(step, metrics)`."""
    profile: tuple[PositiveInt, ...] = ()
    """Steps to record with PyTorch's profiler. True is the second, as the first warms up."""
    distributed: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """How several processes divide the model. `auto` is what `accelerate launch` asks for, else
    DDP, and also runs in one process. Any other value stops the run unless it is in force."""
    tensor_parallel: PositiveInt = 1
    """How many processes divide each layer's matrices and the head. Above 1, it implies FSDP."""
    expert_parallel: PositiveInt = 1
    """How many processes divide each layer's experts, and send each other the tokens for them."""
    context_parallel: PositiveInt = 1
    """How many processes divide the tokens of each pass, for long sequences."""
    replicas: PositiveInt = 1
    """Copies of the model, each sharded over its own processes, such as those of one node."""
    zero_stage: Literal[2, 3] | None = None
    """DeepSpeed's stage: 2 shards gradients and moments, and 3 the weights too. By default, 2."""
    deepspeed_config: Path | dict[str, Any] | None = None
    """Your own DeepSpeed JSON, as a file or in place."""
    rank_timeout: PositiveFloat = 3600.0
    """The most seconds that one process waits for another."""

    @property
    def strategy(self) -> Literal["auto", "ddp", "fsdp", "deepspeed"]:
        """`distributed`, or FSDP where that leaves it open and a layout is set.

        :meta private:
        """
        has_layout = any(getattr(self, key) > 1 for key in _LAYOUT_KEYS)
        return "fsdp" if has_layout else self.distributed

    @field_validator("trackers", "ignore_diagnoses", mode="before")
    @classmethod
    def _from_one_name(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple | set) else (value,)

    @field_serializer("trackers", when_used="json")
    def _as_names(self, trackers: tuple[Any, ...]) -> list[str]:
        named = (getattr(own, "__name__", type(own).__name__) for own in trackers)
        pairs = zip(trackers, named, strict=True)
        return [own if isinstance(own, str) else passed_from_python(name) for own, name in pairs]

    @field_validator("early_stopping", mode="before")
    @classmethod
    def _from_false(cls, value: Any) -> Any:
        return None if value is False else value

    @field_validator("ignore_diagnoses")
    @classmethod
    def _reject_unknown_diagnoses(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in sorted(set(names) - set(DIAGNOSES)):
            raise ValueError(f"there is no diagnosis '{name}'. {suggest(name, DIAGNOSES)}")
        return names

    @field_validator("profile", mode="before")
    @classmethod
    def _from_one_step(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or isinstance(value, bool):
            return (min(2, info.data.get("steps", 2)),) if value else ()
        return (value,) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if (last := max(self.profile, default=0)) > self.steps and self.epochs is None:
            raise ValueError(f"'profile' names step {last} of {self.steps}. Name an earlier one.")
        if self.save_every is None:
            self.reject_unused("when save_every is null", "keep_best")
        if self.eval_every is None:
            self.reject_unused("when eval_every is null", "early_stopping")
        if self.lr_schedule == "constant":
            self.reject_unused("when lr_schedule is constant", "min_lr_ratio")
        if self.distributed in ("ddp", "deepspeed"):
            self.reject_unused("unless distributed is fsdp", *_LAYOUT_KEYS)
        if self.expert_parallel > 1 and self.expert_parallel % self.tensor_parallel:
            raise ValueError(
                f"expert_parallel ({self.expert_parallel}) must be a multiple of tensor_parallel "
                f"({self.tensor_parallel}), whose processes each take other experts."
            )
        if self.distributed != "deepspeed":
            self.reject_unused("unless distributed is deepspeed", "zero_stage", "deepspeed_config")
        return self
