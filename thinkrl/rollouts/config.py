"""The `rollout` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from thinkrl.environments.base import EnvironmentConfig
from thinkrl.integration.vllm_client import VLLMConfig
from thinkrl.models.compatibility import Asked, asked_if
from thinkrl.sampling.sampler import SamplingParams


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


def asked_by_rollout(rollout: RolloutConfig) -> Asked:
    """Return what a `rollout` section needs of a model."""
    guide = rollout.denoising and rollout.denoising.guide
    return {
        "vllm": asked_if(rollout.sampler == "vllm", "rollout.sampler=vllm"),
        "environment": asked_if(rollout.environment, "rollout.environment"),
        "tree_search": asked_if(rollout.tree_width, "rollout.tree_width"),
        "thinking_budget": asked_if(rollout.thinking_budget, "rollout.thinking_budget"),
        "denoising": asked_if(rollout.denoising, "rollout.denoising"),
        "rank_head": asked_if(guide == "rank_head", "rollout.denoising.guide=rank_head"),
    }
