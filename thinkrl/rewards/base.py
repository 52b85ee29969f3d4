"""What a reward takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from thinkrl.data.records import Episode, Task

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Failure:
    """A score that could not be given. It is counted and logged, and never taken for 0.

    Attributes:
        reason: Why.
        is_known: The fault is the row's, and was reported by `check`. It never stops a run.
    """

    reason: str
    _: KW_ONLY
    is_known: bool = False


@dataclass(frozen=True)
class Verdict:
    """A score, and the kind of result that earned it.

    Attributes:
        value: The score.
        outcome: Such as "timeout". It is logged with the sample, and its share is a metric. For a
            member of a `StrEnum`, so are the shares of the other members.
    """

    value: float
    outcome: str


Score = float | Verdict | Failure | None
"""A number, a verdict, a failure, or None from a reward that does not apply to the episode."""


class Reward(ABC):
    """Scores episodes. Its constructor takes the other keys of its entry in `rewards`."""

    @abstractmethod
    def score(self, episodes: Sequence[Episode]) -> Sequence[Score]:
        """Return one score per episode, in order."""

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise an `InputError` if the task could not be scored. Runs before the model loads."""

    def state_dict(self) -> dict[str, Any]:
        """Return, as JSON values, anything that earlier scoring has changed, for a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore what `state_dict` returned."""

    def close(self) -> None:  # noqa: B027
        """Release processes or connections."""


def first_failure(results: Iterable[object]) -> Failure | None:
    """Return the first `Failure` among `results`, if there is one."""
    return next((result for result in results if isinstance(result, Failure)), None)


def unless_failed(
    call: Callable[[list[T]], Iterable[R]], items: Sequence[T | Failure]
) -> list[R | Failure]:
    """Make one call on the items that are no `Failure`, and put its results in their places."""
    usable = [item for item in items if not isinstance(item, Failure)]
    results = iter(call(usable) if usable else ())
    return [item if isinstance(item, Failure) else next(results) for item in items]
