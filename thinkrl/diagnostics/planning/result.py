"""What `thinkrl.plan` returns."""

import shlex
from dataclasses import dataclass
from typing import NamedTuple

from thinkrl.diagnostics.simulation.card import CONTEXT_BYTES
from thinkrl.utils.memory import format_bytes

# The share of a card that gaps between the allocator's blocks are taken to cost.
_FRAGMENTATION = 0.05


class Hardware(NamedTuple):
    """The number of cards, and the bytes of each; or no cards, and the bytes of the host."""

    gpus: int
    memory: int

    @property
    def available(self) -> int:
        """The bytes that tensors can count on, on one device."""
        return max(0, int((1 - _FRAGMENTATION) * (self.memory - CONTEXT_BYTES)))


@dataclass(frozen=True)
class Usage:
    """The simulated needs of one choice of settings. Sizes are in bytes, and count tensors alone.

    Attributes:
        overrides: What was changed in the config.
        fits: Whether both peaks are within what the device has for tensors.
        refusal: Why `train` would refuse it at load. The sizes are then 0.
        sampling: A device's peak while sampling; 0 if the run does not sample there.
        updating: Its peak while loading, scoring a batch and updating the weights.
        host: The peak in the host's memory, for a node of up to 8 processes.
        disk: The most that checkpoints and the saved model take.
        notes: The sizes that were assumed, what the run would choose, and what is left out.
    """

    overrides: tuple[str, ...]
    fits: bool
    refusal: str | None = None
    sampling: int = 0
    updating: int = 0
    host: int = 0
    disk: int = 0
    notes: tuple[str, ...] = ()

    @property
    def peak(self) -> int:
        """The higher of a device's two peaks."""
        return max(self.sampling, self.updating)


@dataclass(frozen=True)
class Plan:
    """Whether a run fits its hardware, by simulation. `print` it for a table.

    Attributes:
        gpus: The number of cards; 0 for a run on the CPU.
        available: The bytes that tensors can take on each, or in the CPU's memory.
        usage: What the config needs as it is.
        alternatives: If it does not fit, the nearest settings that do.
    """

    gpus: int
    available: int
    usage: Usage
    alternatives: tuple[Usage, ...] = ()

    @property
    def fits(self) -> bool:
        """Whether the config fits as it is."""
        return self.usage.fits

    def __str__(self) -> str:
        usage, place = self.usage, "each card" if self.gpus else "the CPU"
        sizes = {
            f"{place}, sampling": usage.sampling,
            f"{place}, updating": usage.updating,
            "host memory": usage.host,
            "disk": usage.disk,
        }
        lines = [f"{name:<22}{format_bytes(size):>11}" for name, size in sizes.items() if size]
        lines += ["", *usage.notes, ""] if lines else [usage.refusal or "", ""]
        verdict = "It fits" if self.fits else "It does not fit"
        lines += [f"{verdict}: {place} has {format_bytes(self.available)} for tensors."]
        if not self.fits:
            lines += ["These would fit:" if self.alternatives else "No nearby settings fit either."]
        lines += [
            f"{format_bytes(a.peak):>11}  {shlex.join(a.overrides)}" for a in self.alternatives
        ]
        return "\n".join(lines)
