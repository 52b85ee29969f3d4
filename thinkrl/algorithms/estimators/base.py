"""The interface of an advantage estimator, and the keys that it reads."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import PositiveFloat, field_validator
from torch import Tensor

from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.config.settings import Share
from thinkrl.data.batch import Batch
from thinkrl.registry import ADVANTAGE_REGISTRY
from thinkrl.utils.errors import InputError

AdvantageScale = Literal["group_std", "batch_std", "whiten", "none"]
Method = TypeVar("Method", bound=Callable[..., Any])


def within_groups(method: Method) -> Method:
    """Mark a method as relating a row to its own group at most, so that it may get a few at a time.

    An override does not inherit the mark, and so sees the whole batch.
    """
    vars(method)["is_within_groups"] = True
    return method


def is_within_groups(method: object) -> bool:
    """Return whether a method has that mark. A wrapper's copy of it does not count."""
    return hasattr(method, "is_within_groups") and not hasattr(method, "__wrapped__")


class AdvantageConfig(AlgorithmConfig):
    """The keys of a policy gradient that choose and tune its advantage estimator."""

    advantage: str = "group_mean"
    """The advantage estimator: a registered name, or `FILE.py:CLASS`."""
    advantage_scale: AdvantageScale = "group_std"
    """Divide by the group's or the batch's standard deviation, or whiten over all tokens."""
    advantage_eps: PositiveFloat = 1e-6
    """Added to that standard deviation."""
    gamma: Share = 1.0
    """The discount per token, for `reward_to_go` and `gae`."""
    baseline_decay: Share = 0.9
    """How much of `running_mean`'s past each step keeps."""

    @field_validator("advantage")
    @classmethod
    def _is_an_estimator(cls, name: str) -> str:
        find_estimator(name)
        return name


class AdvantageEstimator(ABC):
    """Turns rewards into advantages for a `PolicyGradient`, which applies `advantage_scale`.

    Args:
        config: The algorithm's settings.

    Attributes:
        compares_groups: Whether the baseline comes from the other completions of the same prompt.
            Only then may `advantage_scale` be a standard deviation.
        needs_critic: Whether it reads `old_values`, which `ppo` and `vapo` add.
        needs_tree: Whether it reads the `step_ids` of a tree rollout.
        is_scaled: Whether it divides by a mean reward, so that `advantage_scale` defaults to none.
        reads: Which of the keys `gamma` and `baseline_decay` it reads. The others are refused.
        state: Numbers that it keeps between updates. Checkpoints hold them.
    """

    compares_groups: ClassVar[bool] = False
    needs_critic: ClassVar[bool] = False
    needs_tree: ClassVar[bool] = False
    is_scaled: ClassVar[bool] = False
    reads: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: AdvantageConfig) -> None:
        self.config = config
        self.state: list[float] = []

    @abstractmethod
    def estimate(self, batch: Batch, rewards: Tensor, penalties: Tensor) -> Tensor:
        """Return the advantages, `[B]` or `[B, T]`. Those outside the loss mask are ignored.

        Args:
            batch: One row for each episode.
            rewards: `[B]`, after the length penalty; NaN where there is none.
            penalties: `[B, T]`, the KL to take off each token's reward.
        """

    @within_groups
    def loss_mask(self, batch: Batch) -> Tensor:
        """Return `[B, T]`, the tokens to train. `estimate` finds the result in its batch."""
        return batch["loss_mask"]

    def after_update(self, rewards: Tensor) -> None:  # noqa: B027
        """Update `state` from the rewards `[B]` of an update's episodes."""


def find_estimator(name: str) -> type[AdvantageEstimator]:
    """Look an estimator up by its name or import path."""
    found = ADVANTAGE_REGISTRY[name]
    if not (inspect.isclass(found) and issubclass(found, AdvantageEstimator)):
        raise InputError(f"'{name}' is not a subclass of thinkrl.algorithms.AdvantageEstimator.")
    return found
