"""The `rollout` section of a config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from thinkrl.config.components import ComponentConfig
from thinkrl.environments.base import EnvironmentConfig
from thinkrl.integration.vllm_client import VLLMConfig
from thinkrl.models.compatibility import Asked, asked_if
from thinkrl.rollouts.agents.config import AgentConfig
from thinkrl.rollouts.base import Rollout
from thinkrl.sampling.sampler import SamplingParams

# The built-in rollouts that take their settings from a key of their own.
_CHOSEN_BY = {
    "agent": "agent",
    "multi_turn": "environment",
    "tree": "tree_width",
    "thinking_budget": "thinking_budget",
}


class RolloutMethodConfig(ComponentConfig):
    """Names a rollout. Other keys go to its constructor, and a bare name needs no braces."""

    name: str | type[Rollout]
    """A registered name, `FILE.py:CLASS`, or from Python the class itself."""


class RolloutConfig(SamplingParams):
    """How many completions a step samples, and how."""

    prompts_per_step: PositiveInt = 4
    """Prompts in one step."""
    samples_per_prompt: PositiveInt = 8
    """Completions of each prompt: the size of a group."""
    max_refills: NonNegativeInt = 10
    """Under dynamic sampling, the most further rounds of prompts that one step may sample."""
    # Unset, it is not stored, so that the fingerprints in older checkpoints still match.
    method: RolloutMethodConfig | None = Field(default=None, exclude_if=lambda own: own is None)
    """A rollout of your own, which turns tasks into episodes in place of the built-in one."""
    environment: EnvironmentConfig | None = None
    """What the model takes turns with. Without one, it writes one completion."""
    agent: AgentConfig | None = Field(default=None, exclude_if=lambda own: own is None)
    """An agent of your own, which calls the model through OpenAI's chat API."""
    max_turns: PositiveInt = 8
    """With an environment or an agent, the most turns of the model. They share `max_new_tokens`."""
    deterministic: bool = Field(default=True, exclude_if=lambda own: own)
    """With an environment, turns join the local sampler's batch in an order that repeats exactly.
    If false, each joins when it is ready, so a slow tool holds up no other episode."""
    thinking_budget: PositiveInt | None = None
    """After this many tokens, reasoning is closed and the final answer is asked for."""
    step_separator: Annotated[str, Field(min_length=1)] = "\n\n"
    """What ends a step of reasoning."""
    tree_width: Annotated[int, Field(ge=2)] | None = None
    """Sample a prompt's completions as a tree, with this many next steps at each fork."""
    sampler: Literal["local", "vllm"] = "local"
    """Where completions are generated: in the trainer's processes, or on a vLLM server."""
    vllm: VLLMConfig = VLLMConfig()
    """That server or several, and the bridge that carries weights to them."""
    max_staleness: NonNegativeInt = 0
    """With a server, sample up to this many steps ahead while training. 0 is synchronous."""
    max_concurrent: PositiveInt | None = None
    """The most completions generated at a time. By default 64 on a CPU and 256 on a GPU. Under
    vLLM it counts for each server, or each data-parallel engine, and is 256 by default."""
    max_cache_gb: PositiveFloat | None = Field(
        default=None, allow_inf_nan=False, exclude_if=lambda own: own is None
    )
    """The most GiB for the local sampler's KV cache. By default it follows the free memory."""
    router_replay: bool = True
    """A mixture of experts is trained with the experts that the sampler chose, if it reports
    them."""

    @model_validator(mode="after")
    def _reject_unused_keys(self) -> Self:
        if self.sampler == "local":
            self.reject_unused("unless sampler is vllm", "vllm", "max_staleness")
        else:
            self.reject_unused("unless sampler is local", "max_cache_gb", "deterministic")
        if self.vllm.colocate and self.max_staleness:
            raise ValueError(
                "max_staleness samples during updates, when a colocated server is asleep. Remove "
                "it, or remove vllm.colocate and run 'thinkrl serve' on another GPU."
            )
        if self.method is not None:
            if key := _CHOSEN_BY.get(self.method.import_path):
                raise ValueError(f"to get '{self.method.name}', set {key} and remove method.")
            self.reject_unused("with a method", "environment", "agent", "tree_width")
        if self.agent is not None:
            self.reject_unused("with an agent", "environment", "tree_width", "deterministic")
        elif self.environment is None:
            self.reject_unused("without an environment", "max_turns", "deterministic")
        else:
            self.reject_unused("with an environment", "tree_width")
        if self.tree_width is not None:
            self.reject_unused("with tree_width", "thinking_budget")
        return self

    @property
    def turn_taker(self) -> str | None:
        """The key, if any is set, under which an episode may have several turns.

        :meta private:
        """
        return next((f"rollout.{k}" for k in ("environment", "agent") if getattr(self, k)), None)

    @property
    def server(self) -> VLLMConfig | None:
        """The vLLM server, if the completions are generated there."""
        return self.vllm if self.sampler == "vllm" else None

    def params(self, **changes: Any) -> SamplingParams:
        """Return the settings that a sampler takes."""
        own = {name: getattr(self, name) for name in SamplingParams.model_fields}
        return SamplingParams.parse({**own, **changes}, "rollout")


def asked_by_rollout(rollout: RolloutConfig) -> Asked:
    """Return what a `rollout` section needs of a model."""
    guide = rollout.denoising and rollout.denoising.guide
    return {
        "vllm": asked_if(rollout.sampler == "vllm", "rollout.sampler=vllm"),
        "environment": rollout.turn_taker,
        "tree_search": asked_if(rollout.tree_width, "rollout.tree_width"),
        "thinking_budget": asked_if(rollout.thinking_budget, "rollout.thinking_budget"),
        "denoising": asked_if(rollout.denoising, "rollout.denoising"),
        "rank_head": asked_if(guide == "rank_head", "rollout.denoising.guide=rank_head"),
    }
