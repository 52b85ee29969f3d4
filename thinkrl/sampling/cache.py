"""The keys and values of a decoding batch: one copy per prompt, and a slot per answer."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from thinkrl.models.attention import Attention, additive_mask

Prompt = tuple[int, ...]
KeysAndValues = tuple[Tensor, Tensor]
_Seating = tuple[Tensor, Tensor, Tensor]
"""The row in each seat `[P, seats]`, and each row's prompt `[R]` and seat `[R]`."""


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

    def clear_rows(self, slots: Sequence[int]) -> None:
        """Zero some slots. A mask hides what an earlier answer left, unless that is not finite."""
        index = torch.tensor(slots, device=self._own[0][0].device)
        for states in itertools.chain.from_iterable(self._own):
            states.index_fill_(0, index, 0)

    def decoding_attentions(
        self, prompts: Sequence[Prompt], lengths: Sequence[int]
    ) -> Iterator[Attention]:
        """Yield the attention for each forward pass over the newest tokens of the same answers.

        Only the first takes anything from the host.

        Args:
            prompts: The prompt of each slot.
            lengths: The tokens of each slot at the first pass. They count the newest, whose
                states that pass stores.
        """
        sample = self._own[0][0]
        rows = torch.arange(len(lengths), device=sample.device)
        newest = rows.new_tensor(lengths) - 1
        ends = [len(prompt) - 1 for prompt in self.prompts]
        shared_mask = _mask_after(rows.new_tensor(ends), max(ends) + 1, sample.dtype)
        seating = self._seat_rows(prompts, sample.device)
        for longest in itertools.count(max(lengths)):
            own_mask = _mask_after(newest, longest, sample.dtype)
            layers = zip(self._shared, self._own, strict=True)
            yield partial(_decode_layer, layers, (rows, newest), seating, own_mask, shared_mask)
            newest = newest + 1

    def _seat_rows(self, prompts: Sequence[Prompt], device: torch.device) -> _Seating:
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


def _mask_after(ends: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return `[len(ends), 1, 1, width]`, which hides the positions after each end."""
    visible = torch.arange(width, device=ends.device) <= ends[:, None]
    return additive_mask(visible, torch.promote_types(dtype, torch.float32))[:, None, None]


def _decode_layer(
    layers: Iterator[tuple[KeysAndValues, KeysAndValues]],
    newest: tuple[Tensor, Tensor],
    seating: _Seating,
    own_mask: Tensor,
    shared_mask: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
) -> Tensor:
    """Store the next layer's newest states, and attend. See `Attention` for the last four."""
    shared, own = next(layers)
    (rows, positions), (grid, prompt_of_row, seat_of_row) = newest, seating
    for states, new in zip(own, (key, value), strict=True):
        states[rows, :, positions] = new[0].transpose(0, 1)
    # [R, Hkv, H / Hkv, D]: the query heads that share a key head are rows of one product.
    queries = (query[0].transpose(0, 1) * scale).unflatten(1, (key.shape[1], -1))
    keys, values = (states[: len(rows), :, : own_mask.shape[-1]] for states in own)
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


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the log of its softmax's denominator."""
    if keys.dtype == torch.float16:
        # Scores can exceed float16's range. The trainer's fused kernels keep them in float32 too.
        with torch.autocast(keys.device.type, enabled=False):
            scores = queries.float() @ keys.float().mT + mask
    else:
        scores = queries @ keys.mT + mask
    weights = scores.softmax(-1)
    log_mass = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(values.dtype) @ values, log_mass
