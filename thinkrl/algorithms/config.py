"""The `algorithm` section of a config."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from thinkrl.engine.config import OptimizerConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.base import Policy


class AlgorithmConfig(OptimizerConfig):
    """The `algorithm` section of a config. Each algorithm adds its own keys in a subclass.

    Attributes:
        has_critic: Whether the algorithm trains a critic, which not every family of models allows.
        vllm_defaults: Defaults that differ when the completions and log-probs come from vLLM.
    """

    has_critic: ClassVar[bool] = False
    vllm_defaults: ClassVar[Mapping[str, Any]] = {}

    name: str = ""
    """A registered name, or `FILE.py:CLASS`."""

    @property
    def needs_reference(self) -> bool:
        """Whether the loss compares the policy with a frozen one."""
        return False

    @property
    def needs_sampler_logprobs(self) -> bool:
        """Whether the loss corrects for the mismatch between the sampler and the trainer."""
        return False

    @property
    def needs_tree(self) -> bool:
        """Whether the completions of a group must be the leaves of a tree rollout."""
        return False

    @property
    def needs_rank_head(self) -> bool:
        """Whether the loss reads a diffusion model's rank head."""
        return False

    @property
    def masks_truncated(self) -> bool:
        """Whether the loss mask of a truncated completion is cleared, whatever its reward."""
        return False

    @property
    def min_group_size(self) -> int:
        """The fewest samples per prompt that the algorithm can learn from."""
        return 1

    @property
    def updates_per_step(self) -> int:
        """The optimiser updates that are made from one batch."""
        return 1

    @property
    def num_frozen_steps(self) -> int:
        """The steps at the start in which the policy is not updated."""
        return 0

    @property
    def second_try_hint(self) -> str | None:
        """What to add to a prompt for a second try, with `{column}` places; None for no tries."""
        return None

    def for_run_of(self, num_steps: int) -> Self:
        """Return the settings with any defaults that depend on the run's length filled in."""
        return self

    def check_step_rewards(self, are_given: bool) -> None:
        """Raise a `ValueError` if the settings do not suit a run with, or without, step rewards."""
        if are_given:
            raise ValueError(f"{self.name} has no use for step rewards. Remove step_scorer.")

    def check_model(self, model: ModelSource) -> None:
        """Raise an `InputError` if the settings do not suit the model. No weights are loaded."""

    def extend_policy(self, policy: Policy) -> None:
        """Add to the policy any weights that these settings train, and freeze any that they do not.

        An algorithm calls it first of all, and so does the export of a checkpoint.
        """
