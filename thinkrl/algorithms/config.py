"""The `algorithm` section of a config."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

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
    reference_sync_every: PositiveInt | None = None
    """If there is a reference, move it towards the policy after every so many updates (TR-DPO,
    arXiv 2404.09656). By default it stays as it starts."""
    reference_sync_rate: Annotated[float, Field(gt=0, le=1)] = 0.6
    """How far it then moves. 1 makes it a copy."""

    @model_validator(mode="after")
    def _reject_idle_sync(self) -> Self:
        if not self.needs_reference:
            self.reject_unused("without a reference model", "reference_sync_every")
        if self.reference_sync_every is None:
            self.reject_unused("without reference_sync_every", "reference_sync_rate")
        return self

    @property
    def needs_rewards(self) -> bool:
        """Whether sampled completions must be scored. If not, `rewards` may be left out."""
        return True

    @property
    def needs_teacher(self) -> bool:
        """Whether the loss reads a teacher, which the `teacher` section names."""
        return False

    @property
    def needs_teacher_logits(self) -> bool:
        """Whether it reads the teacher's whole distribution, which a server does not give."""
        return False

    @property
    def scores_as_sampled(self) -> bool:
        """Whether log-probs are those after `min_p`, `top_k` and `top_p`, as a gradient needs."""
        return False

    @property
    def written_share(self) -> float:
        """The share of episodes that are the rows' own completions, and are not sampled."""
        return 0.0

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
