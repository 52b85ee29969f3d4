"""Fitting a training pass into a GPU's memory: its tokens, and what must wait on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from thinkrl.models.policies.base import ActivationBytes, Policy
from thinkrl.utils.accelerator import Accelerator
from thinkrl.utils.memory import DoesNotFitError, format_bytes

CPU_BUDGET, GPU_BUDGET = 1280, 16384
# A CPU's budget is small because more is no faster, so a long row may exceed it uncheckpointed.
CPU_STORED = 2048
_LEAST_ON_A_GPU = 1024
# The rest is for the chunks of logits, the batch's columns and gaps between allocations.
_SHARE_FOR_ACTIVATIONS = 0.8
# A run is refused only without room for this share of an estimate, which errs on the high side.
_SURE_SHARE = 0.5
# Of the card. An adapter's reference is less, as it shares the base.
_LEAST_OFFLOADED = 0.01


class Workload(NamedTuple):
    """What a run knows of its needs, and an algorithm does not.

    Attributes:
        longest: The most tokens in one sequence.
        reserved_bytes: What will be loaded onto the device later, such as a reward model.
    """

    longest: int = 1
    reserved_bytes: int = 0


class MemoryBudget(NamedTuple):
    """How a run uses its device.

    Attributes:
        tokens: The most in one pass, unless a row alone has more.
        room: The bytes that the activations of a pass may take.
        offloads_reference: Whether the reference's weights wait on the host between their passes.
        stored: What takes the place of `tokens` in deciding on gradient checkpointing.
    """

    tokens: int
    room: float = math.inf
    offloads_reference: bool = False
    stored: int | None = None


@dataclass(frozen=True)
class MemoryDemand:
    """What training some policies takes beyond their weights, gradients and optimiser state.

    Attributes:
        per_token: The activations of those that are trained, which are all alive at once.
        casts: The bytes of the half-precision copies that autocast keeps of trained weights.
    """

    per_token: ActivationBytes
    casts: int

    @classmethod
    def of(cls, policies: Sequence[Policy]) -> "MemoryDemand":
        """Measure the policies. It must come before they are sharded."""
        trained = [p for p in policies if any(w.requires_grad for w in p.parameters())]
        costs = [ActivationBytes(1, 0, 0), *(policy.activation_bytes for policy in trained)]
        cast = {
            weight
            for policy in trained
            if getattr(policy, "compute_dtype", None) in (torch.bfloat16, torch.float16)
            for weight in policy.parameters()
            if weight.requires_grad and weight.dtype == torch.float32
        }
        per_token = ActivationBytes(*map(sum, zip(*costs, strict=True)))
        return cls(per_token, 2 * sum(weight.numel() for weight in cast))

    def share_of(self, policy: Policy) -> float:
        """Return the part of a pass's activations that is one policy's."""
        return max(1, policy.activation_bytes.stored) / self.per_token.stored

    def budget(
        self, card: Accelerator, workload: Workload, to_come: int, movable: int
    ) -> MemoryBudget:
        """Divide the card's free memory.

        Args:
            card: With all the weights on it.
            workload: What the run will ask.
            to_come: The bytes that gradients and the optimiser's state will take.
            movable: The bytes of the reference that could wait on the host.

        Raises:
            DoesNotFitError: The longest sequence cannot be trained, whatever is offloaded.
        """
        free, cost = card.free_memory(), self.per_token
        left = free - to_come - self.casts - workload.reserved_bytes
        checkpointed = max(workload.longest, _LEAST_ON_A_GPU) * (cost.layer + cost.checkpoints)
        is_worth_moving = movable > _LEAST_OFFLOADED * card.total_memory()
        offloads = is_worth_moving and _SHARE_FOR_ACTIVATIONS * left < checkpointed
        left += movable * offloads
        if left < (least := int(_SURE_SHARE * workload.longest * cost.layer)):
            parts = {
                "the weights": card.allocated_memory() - movable * offloads + self.casts,
                "gradients and the optimiser's state": to_come,
                "reward models": workload.reserved_bytes,
                f"the activations of {workload.longest:,} tokens": least,
            }
            raise _refusal(card, parts, free + card.allocated_memory())
        room = int(_SHARE_FOR_ACTIVATIONS * left)
        # A power of two, so that a little more or less free memory does not change the passes.
        fitting = max(_LEAST_ON_A_GPU, room // cost.stored)
        return MemoryBudget(min(GPU_BUDGET, 1 << fitting.bit_length() - 1), room, offloads)


def _refusal(card: Accelerator, parts: dict[str, int], available: int) -> DoesNotFitError:
    listed = ", ".join(f"{format_bytes(size)} for {name}" for name, size in parts.items() if size)
    return DoesNotFitError(
        f"This run needs at least {format_bytes(sum(parts.values()))}, and the {card.name} has "
        f"{format_bytes(available)} for it: {listed}. Train an adapter (peft.method=lora), choose "
        "a smaller optimizer, or shorten the sequences. thinkrl plan finds settings that fit."
    )
