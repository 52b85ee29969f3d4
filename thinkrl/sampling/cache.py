"""The keys and values of a decoding batch: one copy per prompt, and a slot per answer."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from thinkrl.models.attention import Attention, additive_mask
from thinkrl.models.head import at_least_float32

Prompt = tuple[int, ...]
KeysAndValues = tuple[Tensor, Tensor]

# A GPU's fused attention wants the rows of its mask to start at such multiples.
ALIGNMENT = 16


class Seating(NamedTuple):
    """The rows of a pass, grouped by prompt.

    Attributes:
        grid: `[P, seats]`, the row in each seat. Empty seats hold row 0, and are not read.
        prompt_of_row: `[R]`.
        seat_of_row: `[R]`.
        ends: `[P]`, the position of each prompt's last token.
    """

    grid: Tensor
    prompt_of_row: Tensor
    seat_of_row: Tensor
    ends: Tensor


def round_up(count: int, multiple: int) -> int:
    """Return the least multiple that is no smaller than `count`."""
    return count + -count % multiple


class SharedPrefixCache:
    """Holds, for each layer, the prompts' states and each answer's own.

    Prompts are `[P, Hkv, longest prompt, D]`, and answers `[rows, Hkv, max_new_tokens, D]`.
    The live answers always fill the first slots, so attention reads one dense block.

    Args:
        max_concurrent: The most answers that are written at a time.
        max_new_tokens: The most tokens in one answer.
    """

    def __init__(self, max_concurrent: int, max_new_tokens: int) -> None:
        self.prompts: list[Prompt] = []
        self._max_concurrent = max_concurrent
        self.slot_length = round_up(max_new_tokens, ALIGNMENT)
        self._shared: list[KeysAndValues] = []
        self._own: list[KeysAndValues] = []

    def add_prompts(self, prompts: Sequence[Prompt], layers: Sequence[KeysAndValues]) -> None:
        """Store prefilled prompts, with each layer's keys and values as `[P, Hkv, L, D]`."""
        if not self._own:
            self._own = [(self._allocate(keys), self._allocate(values)) for keys, values in layers]
        self.prompts += prompts
        length = round_up(max(map(len, self.prompts)), ALIGNMENT)
        for number, (keys, values) in enumerate(layers):
            keys, values = _lengthened(keys, length), _lengthened(values, length)
            if number == len(self._shared):
                self._shared.append((keys, values))
            else:
                old_keys, old_values = (_lengthened(s, length) for s in self._shared[number])
                self._shared[number] = torch.cat([old_keys, keys]), torch.cat([old_values, values])

    def keep_prompts(self, needed: Collection[Prompt]) -> None:
        """Forget every other prompt."""
        kept = [index for index, prompt in enumerate(self.prompts) if prompt in needed]
        if len(kept) < len(self.prompts):
            self.prompts = [self.prompts[index] for index in kept]
            longest = round_up(max(map(len, self.prompts), default=0), ALIGNMENT)
            self._shared = [(k[kept, :, :longest], v[kept, :, :longest]) for k, v in self._shared]

    def move_row(self, source: int, target: int, length: int) -> None:
        """Move the first `length` states of an answer to another slot."""
        for states in itertools.chain.from_iterable(self._own):
            states[target, :, :length] = states[source, :, :length]

    def clear_rows(self, slots: Sequence[int]) -> None:
        """Zero some slots. A mask hides what an earlier answer left, unless that is not finite."""
        index = torch.tensor(slots, device=self._own[0][0].device)
        for states in itertools.chain.from_iterable(self._own):
            states.index_fill_(0, index, 0)

    def seat(self, prompts: Sequence[Prompt], num_rows: int, *, in_round_sizes: bool) -> Seating:
        """Seat the slots in a grid by their prompts, for `attention`.

        Args:
            prompts: The prompt of each live slot.
            num_rows: The rows of a pass. Those beyond the live ones are idle.
            in_round_sizes: Leave seats empty, so that the shapes seldom change.
        """
        index = {prompt: number for number, prompt in enumerate(self.prompts)}
        prompt_of_row = [index[prompt] for prompt in prompts]
        taken: Counter[int] = Counter()
        seat_of_row = []
        for number in prompt_of_row:
            seat_of_row.append(taken[number])
            taken[number] += 1
        num_seats = max(taken.values())
        grid = np.zeros((len(index), round_up(num_seats, 16 if in_round_sizes else 1)), np.int64)
        grid[prompt_of_row, seat_of_row] = np.arange(len(prompts))
        idle = [0] * (num_rows - len(prompts))
        ends = [len(prompt) - 1 for prompt in self.prompts]
        parts = (grid, prompt_of_row + idle, seat_of_row + idle, ends)
        return Seating(*(torch.as_tensor(part, device=self._own[0][0].device) for part in parts))

    def attention(self, newest: Tensor, places: Tensor, seating: Seating) -> Attention:
        """Return the attention for one forward pass. It takes nothing from the host.

        Args:
            newest: `[R]`, the place in its slot of each row's newest token, which the pass stores.
            places: `0, 1, ...`, at least up to the largest of those.
            seating: What `seat` returned.
        """
        dtype, device = self._own[0][0].dtype, newest.device
        prompt_places = torch.arange(self._shared[0][0].shape[2], device=device)
        own_mask = additive_mask(places <= newest[:, None, None, None], dtype)
        shared_mask = additive_mask(prompt_places <= seating.ends[:, None, None, None], dtype)
        rows = torch.arange(len(newest), device=device)
        layers = zip(self._shared, self._own, strict=True)
        return partial(_decode_layer, layers, (rows, newest), seating, own_mask, shared_mask)

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_zeros(self._max_concurrent, like.shape[1], self.slot_length, like.shape[3])


def _lengthened(states: Tensor, length: int) -> Tensor:
    return nn.functional.pad(states, (0, 0, 0, length - states.shape[2]))


def _decode_layer(
    layers: Iterator[tuple[KeysAndValues, KeysAndValues]],
    newest: tuple[Tensor, Tensor],
    seating: Seating,
    own_mask: Tensor,
    shared_mask: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
) -> Tensor:
    """Store the next layer's newest states, and attend. See `Attention` for the last four."""
    shared, own = next(layers)
    (rows, positions), (grid, prompt_of_row, seat_of_row, _) = newest, seating
    for states, new in zip(own, (key, value), strict=True):
        states[rows, :, positions] = new[0].transpose(0, 1)
    # [R, Hkv, H / Hkv, D]: the query heads that share a key head are rows of one product.
    queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
    keys, values = (states[: len(rows), :, : own_mask.shape[-1]] for states in own)
    output, log_mass = _attend(queries, keys, values, own_mask, scale)
    # [P, Hkv, seats * H / Hkv, D]: so are all the answers to one prompt.
    grouped = queries[grid].transpose(1, 2).flatten(2, 3)
    shared_output, shared_log_mass = (
        part.unflatten(2, (grid.shape[1], -1))[prompt_of_row, :, seat_of_row]
        for part in _attend(grouped, *shared, shared_mask, scale)
    )
    # A softmax over both sets of keys is the two softmaxes, mixed by their masses.
    share = (shared_log_mass - log_mass).sigmoid().to(output.dtype)
    return output.lerp(shared_output, share).flatten(1, 2)[None]


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the log of its softmax's denominator."""
    # The kernels behind scaled_dot_product_attention, which itself returns no denominator.
    sizes_suit = keys.shape[3] % 8 == 0 and values.shape[3] % 8 == 0
    if keys.is_cuda and sizes_suit and keys.dtype != torch.float64:
        bias = mask.expand(*queries.shape[:3], -1)
        output, log_mass, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            queries, keys, values, bias, compute_log_sumexp=True, scale=scale
        )
        return output, log_mass[:, :, : queries.shape[2], None]
    if keys.is_cpu and keys.dtype == torch.float32 and keys.shape == values.shape:
        output, log_mass = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, attn_mask=mask, scale=scale
        )
        return output, log_mass[..., None]
    # Half precision is too coarse for scores. The trainer's fused kernels avoid it too.
    with torch.autocast(keys.device.type, enabled=False):
        scores = (at_least_float32(queries) * scale) @ at_least_float32(keys).mT + mask
    weights = scores.softmax(-1)
    log_mass = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(values.dtype) @ values, log_mass
