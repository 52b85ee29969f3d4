"""The recurrent states of a decoding batch: those after each prompt, and a slot per completion."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from thinkrl.models.attention.recurrent import Recurrence, RecurrentLayer, States
from thinkrl.sampling.cache import Prompt


class RecurrentStates:
    """Holds the states of each recurrent layer. Its slots are those of `SharedPrefixCache`.

    Args:
        max_concurrent: The most completions that are written at a time.
    """

    def __init__(self, max_concurrent: int) -> None:
        self._max_concurrent = max_concurrent
        self._layers: list[States] = []
        self._after_prompt: dict[Prompt, list[Tensor]] = {}

    def add_prompts(self, prompts: Sequence[Prompt], layers: Sequence[States]) -> None:
        """Store each layer's states `[P, ...]` after these prompts."""
        self._layers = self._layers or [
            {name: s.new_zeros(self._max_concurrent, *s.shape[1:]) for name, s in layer.items()}
            for layer in layers
        ]
        for row, prompt in enumerate(prompts):
            self._after_prompt[prompt] = [states[row] for states in _tensors(layers)]

    def keep_prompts(self, needed: Collection[Prompt]) -> None:
        """Forget every other prompt."""
        self._after_prompt = {p: s for p, s in self._after_prompt.items() if p in needed}

    def start_row(self, slot: int, prompt: Prompt) -> None:
        """Put a slot into the state after a prompt."""
        if self._layers:
            torch._foreach_copy_(self._of_slot(slot), self._after_prompt[prompt])

    def move_row(self, source: int, target: int) -> None:
        """Move a completion's states to another slot."""
        if self._layers:
            torch._foreach_copy_(self._of_slot(target), self._of_slot(source))

    def recurrence(self) -> Recurrence:
        """Return the recurrence for one forward pass, which moves each row on by a token."""
        layers = iter(self._layers)

        def step(layer: RecurrentLayer, hidden: Tensor) -> Tensor:
            slots = {name: states[: hidden.shape[1]] for name, states in next(layers).items()}
            output, after = layer.run(hidden[0, :, None], slots)
            # The slots stay where they are, for a CUDA graph to find.
            for name, states in slots.items():
                if after[name] is not states:
                    states.copy_(after[name])
            return output[None, :, 0]

        return step

    def _of_slot(self, slot: int) -> list[Tensor]:
        return [states[slot] for states in _tensors(self._layers)]


def _tensors(layers: Sequence[States]) -> Iterator[Tensor]:
    return (states for layer in layers for states in layer.values())
