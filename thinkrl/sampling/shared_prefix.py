"""The fast decoding path: each distinct prefix is computed once, and no row is padded."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from thinkrl.models.attention.layers import TokenMixing, TreeAttention
from thinkrl.models.attention.packing import PrefixTree, split_as_trees
from thinkrl.models.attention.tree_recurrence import TreeRecurrence
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.cache import (
    ALIGNMENT,
    Prefill,
    Prompt,
    RecurrentStates,
    SharedPrefixCache,
    round_up,
)
from thinkrl.sampling.decode_attention import PrefixGroupIndex
from thinkrl.sampling.graphs import Graphs
from thinkrl.sampling.token_sampler import SequenceState, TokenSampler, draw_next

# Tokens drawn for each row before the host reads them. A read makes the host wait for a GPU, which
# then idles until more work is queued. On a CPU it is free.
_CPU_INTERVAL, _GPU_INTERVAL = 1, 16
_ROWS_AT_A_TIME = 64


class SharedPrefixDecoder:
    """Decodes by continuous batching. Finished rows leave the batch, and waiting ones take over.

    On a GPU, drawn tokens feed the next pass without leaving the device, and the host checks for
    stops only every few tokens. What a row draws after its end is dropped. Passes are replayed as
    CUDA graphs. `LocalSampler` describes the limits.
    """

    def __init__(
        self,
        policy: CausalPolicy,
        seqs: Sequence[SequenceState],
        max_concurrent: int,
        max_tokens: int,
    ) -> None:
        self._policy = policy
        self._max_concurrent = min(max_concurrent, len(seqs))
        self._max_tokens = max_tokens
        self._device = policy.device
        self._context_length = policy.context_length or sys.maxsize
        self._interval = _CPU_INTERVAL if self._device.type == "cpu" else _GPU_INTERVAL
        # Sorted, so that rows with a common prefix start together.
        self._waiting = deque(sorted(seqs, key=_prompt))
        self._live: list[SequenceState] = []
        longest = max(seq.request.params.max_new_tokens for seq in seqs)
        self._cache = SharedPrefixCache(self._max_concurrent, longest, self._device)
        self._states = RecurrentStates(self._max_concurrent)
        self._graphs = Graphs(self._device)
        self._last_hidden: dict[Prompt, Tensor] = {}

    def run(self) -> None:
        """Decode until every sequence has finished."""
        while self._live or self._waiting:
            if count := self._num_to_admit():
                hidden = [self._start_decoding()(self._newest_tokens())] if self._live else []
                hidden += self._admit(count)
                draw_next(self._live, self._policy.logits(torch.cat(hidden)))
            else:
                self._extend()
            self._retire()

    def _extend(self) -> None:
        """Draw until a row finishes. The host waits for the device only between runs of tokens."""
        decode, tokens = self._start_decoding(), self._newest_tokens()
        room = min(map(self._room, self._live))
        while room and not any(seq.finish_reason for seq in self._live):
            num_steps = min(self._interval, room)
            sampler = TokenSampler(self._live, num_steps, self._device)
            for _ in range(num_steps):
                tokens = sampler.draw(self._policy.logits(decode(tokens)))
            sampler.commit()
            room -= num_steps

    def _room(self, seq: SequenceState) -> int:
        """Return the tokens to draw blindly: none beyond the row's slot or the model's context."""
        limit = min(seq.request.params.max_new_tokens, self._context_length - len(_prompt(seq)))
        return max(1, limit - len(seq.tokens))

    def _newest_tokens(self) -> Tensor:
        return torch.tensor([seq.tokens[-1] for seq in self._live], device=self._device)

    def _start_decoding(self) -> Callable[[Tensor], Tensor]:
        """Return a function from the rows' newest tokens `[R]` to hidden states `[R, hidden]`.

        Each call is one position further on. It serves until a row joins or leaves.
        """
        # A graph serves one set of shapes, so under graphs all sizes are rounded up.
        num_live, is_rounded = len(self._live), self._graphs.is_on
        num_rows = min(
            round_up(num_live, _ROWS_AT_A_TIME if is_rounded else 1), self._max_concurrent
        )
        prompts = [_prompt(seq) for seq in self._live]
        groups = self._cache.group_by_prompt(prompts, num_rows, in_round_sizes=is_rounded)
        lengths = [len(seq.tokens) for seq in self._live]
        idle = [(0, 0, 0)] * (num_rows - num_live)
        live = [(n - 1, len(p) + n - 1, 1) for p, n in zip(prompts, lengths, strict=True)]
        newest, positions, pace = torch.tensor(live + idle, device=self._device).T
        steps = itertools.count()

        def decode(tokens: Tensor) -> Tensor:
            step = next(steps)
            width = round_up(max(lengths) + step, ALIGNMENT)
            if is_rounded:
                width = min(max(256, 1 << (width - 1).bit_length()), self._cache.slot_length)
            hidden = self._graphs.run(
                self._forward,
                torch.nn.functional.pad(tokens, (0, len(idle))),
                positions.add(pace, alpha=step),
                newest.add(pace, alpha=step),
                torch.arange(width, device=self._device),
                *groups,
            )
            return hidden[:num_live]

        return decode

    def _forward(
        self, tokens: Tensor, positions: Tensor, newest: Tensor, places: Tensor, *groups: Tensor
    ) -> Tensor:
        attention = self._cache.attention(newest, len(places), PrefixGroupIndex(*groups))
        mixing = TokenMixing(attention, self._states.recurrence())
        return self._policy.hidden_states(tokens, positions, mixing)

    def _num_to_admit(self) -> int:
        count = min(self._max_concurrent - len(self._live), len(self._waiting))
        # A prefill is a forward pass of its own, so wait until it is worth one.
        return count if count >= min(self._max_concurrent // 4, len(self._waiting)) else 0

    def _admit(self, count: int) -> list[Tensor]:
        """Start waiting rows, and return the hidden state `[1, hidden]` that ends each prompt."""
        admitted = [self._waiting.popleft() for _ in range(count)]
        self._live += admitted
        new = [p for p in dict.fromkeys(map(_prompt, admitted)) if p not in self._last_hidden]
        if new:
            self._graphs.forget()
            self._drop_unused_prompts()
        for part in split_as_trees([[prompt] for prompt in new], self._max_tokens):
            self._prefill([new[index] for index in part])
        for slot, seq in enumerate(admitted, len(self._live) - count):
            self._states.start_row(slot, _prompt(seq))
        return [self._last_hidden[_prompt(seq)] for seq in admitted]

    def _prefill(self, prompts: list[Prompt]) -> None:
        tree = PrefixTree.build(prompts, self._device)
        ends = tree.nodes[range(len(prompts)), [len(prompt) - 1 for prompt in prompts]]
        prefill = Prefill(tree, TreeAttention(tree, self._policy.precision))
        recurrence = TreeRecurrence(tree, ends.tolist())
        mixing = TokenMixing(prefill, recurrence)
        hidden = self._policy.hidden_states(tree.token_ids, tree.positions, mixing)
        self._cache.add_prompts(prompts, prefill)
        self._states.add_prompts(prompts, recurrence.final_states)
        self._last_hidden.update(zip(prompts, hidden[ends].split(1), strict=True))

    def _retire(self) -> None:
        """Fill each finished row's slot with the last live row, and drop unused prompts."""
        finished = [slot for slot, seq in enumerate(self._live) if seq.finish_reason]
        if finished and self._interval > 1:
            # No one has checked that what a row computed after its end is finite.
            self._cache.clear_rows(finished)
        for slot in reversed(finished):
            last = self._live.pop()
            if slot < len(self._live):
                self._cache.move_row(len(self._live), slot, len(last.tokens))
                self._states.move_row(len(self._live), slot)
                self._live[slot] = last
        # Moving the other prompts would void the graphs, so with those it waits for an admission.
        if finished and not self._graphs.is_on:
            self._drop_unused_prompts()

    def _drop_unused_prompts(self) -> None:
        needed = {_prompt(seq) for seq in self._live}
        if self._waiting:
            needed.add(_prompt(self._waiting[0]))
        self._cache.keep_prompts(needed)
        self._states.keep_prompts(needed)
        self._last_hidden = {p: self._last_hidden[p] for p in self._cache.prompts}


def _prompt(seq: SequenceState) -> Prompt:
    return seq.request.prompt_ids
