"""The one tree: of searches, of step labels, and of tree rollouts."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

Status = Literal["open", "finished", "cut_off", "invalid", "pruned"]


@dataclass(eq=False)
class Node:
    """One step of a solution. The root is the prompt.

    Attributes:
        token_ids: The step's own tokens, as sampled, with its separator or stop token.
        text: Their text, with the separator.
        parent: The step before.
        status: Only an `open` step can be continued, and only a `finished` one has a final answer.
        logprobs: The sampler's log-probs of the tokens, if it gave any.
        score: What the step scorer gave it. None if it was not asked, or failed.
        visits: The paths of MCTS that have passed through it.
        total_value: The sum of their values.
        children: The next steps that have been tried.
    """

    token_ids: tuple[int, ...]
    text: str = ""
    _: KW_ONLY
    parent: "Node | None" = field(default=None, repr=False)
    status: Status = "open"
    logprobs: tuple[float, ...] | None = None
    score: float | None = None
    visits: int = 0
    total_value: float = 0.0
    children: list["Node"] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        if self.parent is not None:
            self.parent.children.append(self)

    @property
    def path(self) -> list["Node"]:
        """The steps from the first to this one, without the root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    @property
    def steps(self) -> tuple[str, ...]:
        """The texts of those steps without separators. A lone stop token is no step."""
        return tuple(text for node in self.path if (text := node.text.strip()))

    @property
    def solution(self) -> str:
        """All that has been written up to here."""
        return "".join(node.text for node in self.path)

    @property
    def written_ids(self) -> tuple[int, ...]:
        """The tokens of `solution`."""
        return tuple(token for node in self.path for token in node.token_ids)

    @property
    def value(self) -> float | None:
        """The mean of the values that were backed up through it."""
        return self.total_value / self.visits if self.visits else None

    @property
    def prior(self) -> float:
        """exp(mean log-prob), as a share among its siblings that can be chosen."""
        siblings = [n for n in self.parent.children if n.is_sound] if self.parent else [self]
        return self._likelihood / sum(n._likelihood for n in siblings) if self.is_sound else 0.0

    @property
    def is_sound(self) -> bool:
        """Whether it is a whole and legal step."""
        return self.status not in ("cut_off", "invalid")

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it, parents first."""
        waiting = [self]
        while waiting:
            node = waiting.pop()
            yield node
            waiting += reversed(node.children)

    @property
    def _likelihood(self) -> float:
        return math.exp(max(-50, statistics.fmean(self.logprobs))) if self.logprobs else 1.0
