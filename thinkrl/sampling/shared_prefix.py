"""The fast decoding path: each distinct prefix is computed once, and no row is padded."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from thinkrl.models.attention import TreeAttention
from thinkrl.models.causal import CausalPolicy
from thinkrl.models.packing import PrefixTree, split_as_trees
from thinkrl.sampling.cache import KeysAndValues, Prompt, SharedPrefixCache
from thinkrl.sampling.drawing import Draft, extend_drafts


class SharedPrefixDecoder:
    """Writes drafts to their end. Finished rows leave the batch, and waiting ones take over.

    Args:
        policy: The model.
        drafts: The answers to write.
        max_rows: The most answers that are written at a time.
        max_tokens: The most prompt tokens in one forward pass.
    """

    def __init__(
        self, policy: CausalPolicy, drafts: Sequence[Draft], max_rows: int, max_tokens: int
    ) -> None:
        self._policy = policy
        self._max_rows = min(max_rows, len(drafts))
        self._max_tokens = max_tokens
        # Sorted, so that rows with a common prefix start together.
        self._waiting = deque(sorted(drafts, key=_prompt))
        self._live: list[Draft] = []
        longest = max(draft.request.params.max_new_tokens for draft in drafts)
        self._cache = SharedPrefixCache(self._max_rows, longest)
        self._last_hidden: dict[Prompt, Tensor] = {}

    def run(self) -> None:
        """Decode until every draft has finished."""
        while self._live or self._waiting:
            hidden = [self._decode()] if self._live else []
            hidden += self._admit()
            extend_drafts(self._live, self._policy.head(torch.cat(hidden)))
            self._retire()

    def _decode(self) -> Tensor:
        """Feed each live row its newest token, and return the hidden states `[R, hidden]`."""
        prompts = [_prompt(draft) for draft in self._live]
        lengths = [len(draft.tokens) for draft in self._live]
        tokens = [draft.tokens[-1] for draft in self._live]
        positions = [len(p) + length - 1 for p, length in zip(prompts, lengths, strict=True)]
        token_ids, position_ids = torch.tensor([tokens, positions], device=self._policy.device)
        attention = self._cache.decoding_attention(prompts, lengths)
        return self._policy.hidden_states(token_ids, position_ids, attention)

    def _admit(self) -> list[Tensor]:
        """Start waiting rows, and return the hidden state `[1, hidden]` that ends each prompt."""
        count = min(self._max_rows - len(self._live), len(self._waiting))
        # A prefill is a forward pass of its own, so wait until it is worth one.
        if count == 0 or count < min(self._max_rows // 4, len(self._waiting)):
            return []
        admitted = [self._waiting.popleft() for _ in range(count)]
        self._live += admitted
        new = [p for p in dict.fromkeys(map(_prompt, admitted)) if p not in self._last_hidden]
        for part in split_as_trees([[prompt] for prompt in new], self._max_tokens):
            self._prefill([new[index] for index in part])
        return [self._last_hidden[_prompt(draft)] for draft in admitted]

    def _prefill(self, prompts: list[Prompt]) -> None:
        tree = PrefixTree.build(prompts, self._policy.device)
        attention = TreeAttention(tree)
        layers: list[KeysAndValues] = []

        def by_prompt(states: Tensor) -> Tensor:
            return states[0][:, tree.nodes].transpose(0, 1).contiguous()

        def attend_and_record(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            layers.append((by_prompt(key), by_prompt(value)))
            return attention(query, key, value, scale)

        hidden = self._policy.hidden_states(tree.token_ids, tree.positions, attend_and_record)
        self._cache.add_prompts(prompts, layers)
        for prompt, nodes in zip(prompts, tree.nodes, strict=True):
            self._last_hidden[prompt] = hidden.index_select(0, nodes[len(prompt) - 1, None])

    def _retire(self) -> None:
        """Fill each finished row's slot with the last live row, and drop unused prompts."""
        finished = [slot for slot, draft in enumerate(self._live) if draft.finish_reason]
        for slot in reversed(finished):
            last = self._live.pop()
            if slot < len(self._live):
                self._cache.move_row(len(self._live), slot, len(last.tokens))
                self._live[slot] = last
        if finished:
            needed = {_prompt(draft) for draft in self._live}
            if self._waiting:
                needed.add(_prompt(self._waiting[0]))
            self._cache.keep_prompts(needed)
            self._last_hidden = {p: self._last_hidden[p] for p in self._cache.prompts}


def _prompt(draft: Draft) -> Prompt:
    return draft.request.prompt_ids
