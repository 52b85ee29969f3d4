"""The `algorithm` section of a config."""

from typing import Self

from thinkrl.engine.base import OptimizerConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.base import Policy


class AlgorithmConfig(OptimizerConfig):
    """The `algorithm` section of a config. Each algorithm adds its own keys in a subclass."""

    name: str = ""
    """A registered name, or `FILE.py:CLASS`."""

    @property
    def needs_reference(self) -> bool:
        """Whether the loss compares the policy with a frozen one."""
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

    def check_model(self, model: ModelSource) -> None:
        """Raise an `InputError` if the settings do not suit the model. No weights are loaded."""

    def extend_policy(self, policy: Policy) -> None:
        """Add to the policy any weights that these settings train, and freeze any that they do not.

        An algorithm calls it first of all, and so does the export of a checkpoint.
        """
