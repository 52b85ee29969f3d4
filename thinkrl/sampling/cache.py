"""The KV cache and recurrent states of a decoding batch: once per prompt, and once per slot."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from thinkrl.models.attention.interface import Attention, AttentionOptions
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.attention.recurrent import Recurrence, RecurrentLayer, States
from thinkrl.sampling.decode_attention import (
    DecodeAttention,
    KeysAndValues,
    LayerCache,
    PrefixGroupIndex,
)

Prompt = tuple[int, ...]

# A GPU's fused attention wants the rows of its mask to start at such multiples.
ALIGNMENT = 16


def round_up(count: int, multiple: int) -> int:
    """Return the least multiple that is no smaller than `count`."""
    return count + -count % multiple


class _Prefilled(NamedTuple):
    """A layer's keys and values over a tree of prompts, each `[1, Hkv, N, D]`."""

    keys: Tensor
    values: Tensor
    window: int | None


@dataclass
class Prefill:
    """An `Attention` over a tree of prompts that records each layer's keys and values.

    Attributes:
        tree: The prompts.
        attention: What computes the attention.
        layers: The distinct keys and values so far.
        sources: For each layer, its entry in `layers`. Some models reuse an earlier layer's.
    """

    tree: PrefixTree
    attention: Attention
    layers: list[_Prefilled] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        reused = (
            index
            for index, layer in enumerate(self.layers)
            if layer.values is value and layer.window == options.window and layer.keys.equal(key)
        )
        self.sources.append(next(reused, len(self.layers)))
        if self.sources[-1] == len(self.layers):
            self.layers.append(_Prefilled(key, value, options.window))
        return self.attention(query, key, value, options)


class SharedPrefixCache:
    """Holds, for each attention layer, the prompts' keys and values and each completion's own.

    The live completions always fill the first slots, so attention reads one dense block. A layer
    with a window holds no more than that of a prompt, and of a completion.
    """

    def __init__(self, max_concurrent: int, max_new_tokens: int, device: torch.device) -> None:
        self.prompts: list[Prompt] = []
        self.slot_length = round_up(max_new_tokens, ALIGNMENT)
        self._max_concurrent = max_concurrent
        self._device = device
        self._layers: list[LayerCache] = []
        self._sources: list[int] = []

    def add_prompts(self, prompts: Sequence[Prompt], prefill: Prefill) -> None:
        """Store the prompts of a finished prefill."""
        if not self._layers:
            self._layers = [self._new_layer(*layer) for layer in prefill.layers]
            self._sources = prefill.sources
        self.prompts += prompts
        lengths = torch.tensor([[len(prompt)] for prompt in prompts], device=self._device)
        for layer, (keys, values, window) in zip(self._layers, prefill.layers, strict=True):
            width = self._prompt_width(window)
            first = (lengths - (window or lengths)).clamp(min=0)
            positions = (first + torch.arange(width, device=self._device)).minimum(lengths - 1)
            nodes = prefill.tree.nodes.gather(1, positions)
            keys, values = (
                torch.cat([_lengthened(old, width), new[0][:, nodes].transpose(0, 1)])
                for old, new in zip(layer.prompts, (keys, values), strict=True)
            )
            layer.prompts = keys, values

    def keep_prompts(self, needed: Collection[Prompt]) -> None:
        """Forget every other prompt."""
        kept = [index for index, prompt in enumerate(self.prompts) if prompt in needed]
        if len(kept) < len(self.prompts):
            self.prompts = [self.prompts[index] for index in kept]
            for layer in self._layers:
                (keys, values), width = layer.prompts, self._prompt_width(layer.window)
                layer.prompts = keys[kept, :, :width], values[kept, :, :width]

    def move_row(self, source: int, target: int, length: int) -> None:
        """Move the first `length` states of a completion to another slot."""
        for states in self._slots():
            states[target, :, :length] = states[source, :, :length]

    def clear_rows(self, slots: Sequence[int]) -> None:
        """Zero some slots. A mask hides what an earlier row left, unless that is not finite."""
        index = torch.tensor(slots, device=self._device)
        for states in self._slots():
            states.index_fill_(0, index, 0)

    def group_by_prompt(
        self, prompts: Sequence[Prompt], num_rows: int, *, in_round_sizes: bool
    ) -> PrefixGroupIndex:
        """Group the live slots by their `prompts`, for `attention`. The further rows are idle.

        `in_round_sizes` pads the groups, so that the shapes seldom change.
        """
        index = {prompt: number for number, prompt in enumerate(self.prompts)}
        prompt_of_row = [index[prompt] for prompt in prompts]
        taken: Counter[int] = Counter()
        rank_in_group = []
        for number in prompt_of_row:
            rank_in_group.append(taken[number])
            taken[number] += 1
        group_size = max(taken.values())
        grid = np.zeros((len(index), round_up(group_size, 16 if in_round_sizes else 1)), np.int64)
        grid[prompt_of_row, rank_in_group] = np.arange(len(prompts))
        idle = [0] * (num_rows - len(prompts))
        parts = (grid, prompt_of_row + idle, rank_in_group + idle, [*map(len, self.prompts)])
        return PrefixGroupIndex(*(torch.as_tensor(part, device=self._device) for part in parts))

    def attention(self, newest: Tensor, width: int, groups: PrefixGroupIndex) -> Attention:
        """Return the attention for one forward pass. `DecodeAttention` describes the arguments."""
        return DecodeAttention([self._layers[i] for i in self._sources], newest, width, groups)

    def _slots(self) -> Iterator[Tensor]:
        return (states for layer in self._layers for states in layer.completions)

    def _prompt_width(self, window: int | None) -> int:
        longest = max(map(len, self.prompts), default=0)
        return round_up(min(longest, window or longest), ALIGNMENT)

    def _new_layer(self, keys: Tensor, values: Tensor, window: int | None) -> LayerCache:
        def zeros(rows: int, length: int) -> KeysAndValues:
            k, v = (s.new_zeros(rows, s.shape[1], length, s.shape[3]) for s in (keys, values))
            return k, v

        length = min(self.slot_length, round_up(window or self.slot_length, ALIGNMENT))
        return LayerCache(zeros(0, 0), zeros(self._max_concurrent, length), window)


def _lengthened(states: Tensor, length: int) -> Tensor:
    return nn.functional.pad(states, (0, 0, 0, length - states.shape[2]))


class RecurrentStates:
    """Holds the states of each recurrent layer. Its slots are those of `SharedPrefixCache`."""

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
