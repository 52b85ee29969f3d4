"""The keys and values of a decoding batch: one copy per prompt, and a slot per answer."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from thinkrl.models.attention import Attention, additive_mask

Prompt = tuple[int, ...]
KeysAndValues = tuple[Tensor, Tensor]


class SharedPrefixCache:
    """Holds, for each layer, the prompts' states and each answer's own.

    Prompts are `[P, Hkv, longest prompt, D]`, and answers `[max_rows, Hkv, max_new_tokens, D]`.
    The live answers always fill the first slots, so attention reads one dense block.

    Args:
        max_rows: The most answers that are written at a time.
        max_new_tokens: The most tokens in one answer.
    """

    def __init__(self, max_rows: int, max_new_tokens: int) -> None:
        self.prompts: list[Prompt] = []
        self._max_rows = max_rows
        self._max_new_tokens = max_new_tokens
        self._shared: list[KeysAndValues] = []
        self._own: list[KeysAndValues] = []

    def add_prompts(self, prompts: Sequence[Prompt], layers: Sequence[KeysAndValues]) -> None:
        """Store prefilled prompts, with each layer's keys and values as `[P, Hkv, L, D]`."""
        if not self._own:
            self._own = [(self._allocate(keys), self._allocate(values)) for keys, values in layers]
        if self.prompts:
            layers = [
                (_join(old[0], new[0]), _join(old[1], new[1]))
                for old, new in zip(self._shared, layers, strict=True)
            ]
        self._shared = list(layers)
        self.prompts += prompts

    def keep_prompts(self, needed: Collection[Prompt]) -> None:
        """Forget every other prompt."""
        kept = [index for index, prompt in enumerate(self.prompts) if prompt in needed]
        if len(kept) < len(self.prompts):
            self.prompts = [self.prompts[index] for index in kept]
            longest = max(map(len, self.prompts), default=0)
            self._shared = [(k[kept, :, :longest], v[kept, :, :longest]) for k, v in self._shared]

    def move_row(self, source: int, target: int, length: int) -> None:
        """Move the first `length` states of an answer to another slot."""
        for states in itertools.chain.from_iterable(self._own):
            states[target, :, :length] = states[source, :, :length]

    def decoding_attention(self, prompts: Sequence[Prompt], lengths: Sequence[int]) -> Attention:
        """Return the attention for one forward pass over the newest token of each live answer.

        Args:
            prompts: The prompt of each slot.
            lengths: The tokens of each slot, counting the newest, whose states this pass stores.
        """
        sample = self._own[0][0]
        device, num_rows, longest = sample.device, len(lengths), max(lengths)
        rows = torch.arange(num_rows, device=device)
        newest = torch.tensor(lengths, device=device) - 1
        own_mask = _length_mask(lengths, sample)
        shared_mask = _length_mask([len(prompt) for prompt in self.prompts], sample)
        grid, prompt_of_row, seat_of_row = self._seat_rows(prompts, device)
        layers = zip(self._shared, self._own, strict=True)

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            shared, own = next(layers)
            for states, new in zip(own, (key, value), strict=True):
                states[rows, :, newest] = new[0].transpose(0, 1)
            # [R, Hkv, H / Hkv, D]: the query heads that share a key head are rows of one product.
            queries = (query[0].transpose(0, 1) * scale).unflatten(1, (key.shape[1], -1))
            keys, values = (states[:num_rows, :, :longest] for states in own)
            output, log_mass = _attend(queries, keys, values, own_mask)
            # [P, Hkv, seats * H / Hkv, D]: so are all the answers to one prompt.
            grouped = queries[grid].transpose(1, 2).flatten(2, 3)
            shared_output, shared_log_mass = (
                part.unflatten(2, (grid.shape[1], -1))[prompt_of_row, :, seat_of_row]
                for part in _attend(grouped, *shared, shared_mask)
            )
            # A softmax over both sets of keys is the two softmaxes, mixed by their masses.
            share = (shared_log_mass - log_mass).sigmoid().to(output.dtype)
            return output.lerp(shared_output, share).flatten(1, 2)[None]

        return attend

    def _seat_rows(
        self, prompts: Sequence[Prompt], device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Seat the rows in a `[P, seats]` grid by prompt. Empty seats hold row 0, unread."""
        index = {prompt: number for number, prompt in enumerate(self.prompts)}
        prompt_of_row = [index[prompt] for prompt in prompts]
        taken: Counter[int] = Counter()
        seat_of_row = []
        for number in prompt_of_row:
            seat_of_row.append(taken[number])
            taken[number] += 1
        grid = torch.zeros(len(index), max(taken.values()), dtype=torch.long, device=device)
        grid[prompt_of_row, seat_of_row] = torch.arange(len(prompts), device=device)
        return grid, grid.new_tensor(prompt_of_row), grid.new_tensor(seat_of_row)

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_zeros(self._max_rows, like.shape[1], self._max_new_tokens, like.shape[3])


def _join(first: Tensor, second: Tensor) -> Tensor:
    length = max(first.shape[2], second.shape[2])
    return torch.cat(
        [nn.functional.pad(s, (0, 0, 0, length - s.shape[2])) for s in (first, second)]
    )


def _length_mask(lengths: Sequence[int], like: Tensor) -> Tensor:
    """Return `[len(lengths), 1, 1, longest]`, which hides what lies beyond each length."""
    positions = torch.arange(max(lengths), device=like.device)
    visible = positions < positions.new_tensor(lengths)[:, None]
    return additive_mask(visible, torch.promote_types(like.dtype, torch.float32))[:, None, None]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the log of its softmax's denominator."""
    scores = queries @ keys.mT + mask
    weights = scores.softmax(-1)
    log_mass = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(values.dtype) @ values, log_mass
