"""Drawing rows from several sources, each with its share."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from thinkrl.data.loader import RowLoader
from thinkrl.utils.seeding import derive_seed

T = TypeVar("T")


class MixedLoader(Generic[T]):
    """Takes each row from the source that is furthest behind its share, so the shares are exact.

    It has the methods of a `RowLoader`. Each source goes through its own epochs.

    Args:
        parts: Each source's loader, by name.
        weights: Their shares, up to a factor.
    """

    def __init__(self, parts: Mapping[str, RowLoader[T]], weights: Mapping[str, float]) -> None:
        self.parts = parts
        self._shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self._taken = dict.fromkeys(parts, 0)

    @property
    def num_rows(self) -> int | None:
        """The rows of all the sources, which make one epoch of the mix. None for streams."""
        return sum(part.num_rows or 0 for part in self.parts.values()) or None

    @property
    def passes_per_epoch(self) -> dict[str, float]:
        """How often an epoch of the mix goes through each source. Streams have no entry."""
        sizes = {name: size for name, part in self.parts.items() if (size := part.num_rows)}
        return {name: self._shares[name] * sum(sizes.values()) / n for name, n in sizes.items()}

    @property
    def num_dropped(self) -> int:
        """The rows that have been left out so far."""
        return sum(part.num_dropped for part in self.parts.values())

    def take(self, count: int) -> list[T]:
        """Return the next `count` items."""
        items = []
        for _ in range(count):
            total = sum(self._taken.values()) + 1
            name = max(self.parts, key=lambda own: self._shares[own] * total - self._taken[own])
            items += self.parts[name].take(1)
            self._taken[name] += 1
        return items

    def epochs_at(self, state: Mapping[str, Any]) -> dict[str, float]:
        """Return the `epoch` of the mix and of each source, at a `state_dict`."""
        if self.num_rows is None:
            return {}
        own = {n: part.epochs_at(state["sources"][n])["epoch"] for n, part in self.parts.items()}
        total = sum(source["position"] for source in state["sources"].values())
        return {"epoch": total / self.num_rows, **{f"sources/{n}/epoch": e for n, e in own.items()}}

    def state_dict(self) -> dict[str, Any]:
        """Return the positions."""
        sources = {name: part.state_dict() for name, part in self.parts.items()}
        fingerprint = derive_seed(*(own["fingerprint"] for own in sources.values()))
        return {"sources": sources, "taken": dict(self._taken), "fingerprint": fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to saved positions."""
        self._taken = dict(state["taken"])
        for name, part in self.parts.items():
            part.load_state_dict(state["sources"][name])

    def close(self) -> None:
        """Stop the workers."""
        for part in self.parts.values():
            part.close()
