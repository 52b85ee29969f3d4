"""Prefill: computing the tokens of prompts that the cache does not hold."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from thinkrl.models.attention.interface import Attention, AttentionOptions
from thinkrl.models.attention.layers import TokenMixing, TreeAttention
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.attention.recurrent import RecurrentLayer, States
from thinkrl.models.attention.tree_recurrence import TreeRecurrence
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.cache import Counts, PagedCache, Prefix, states_of
from thinkrl.sampling.prefill_attention import ContinuingAttention
from thinkrl.sampling.prefix_cache import Match, PrefixCache, Tokens
from thinkrl.sampling.routed_experts import ExpertLog
from thinkrl.utils.sequences import common_prefix_length

# Fewer tokens than this are not worth a pass and a state of their own.
_LEAST_BEFORE_A_BRANCH = 16

_Work = Mapping[Prefix, Tokens]
"""The tokens to add to each prefix."""


class Prefiller:
    """Computes prompts into the cache, at most `max_tokens` of one in a pass."""

    def __init__(
        self, policy: CausalPolicy, prefixes: PrefixCache, max_tokens: int, log: ExpertLog
    ) -> None:
        self._log = log
        self._policy, self._prefixes, self._max_tokens = policy, prefixes, max_tokens
        self._cache: PagedCache = prefixes.cache

    def num_shared(self, prompt: Tokens, match: Match, earlier: Mapping[Tokens, Match]) -> int:
        """Return how many tokens a prompt gets from the `earlier` ones of the same call."""
        before = next((other for other in reversed([*earlier]) if not earlier[other].length), None)
        if match.length or before is None:
            return 0
        chunks = self._chunk(prompt, match, 0), self._chunk(before, earlier[before], 0)
        return common_prefix_length(*chunks)

    def cost(self, prompt: Tokens, match: Match, num_shared: int = 0) -> Counts:
        """Return the most pages that computing a prompt takes."""
        cache = self._cache
        if match.length == len(prompt):
            return cache.counts()
        new = cache.num_pages(len(prompt)) - (match.length + num_shared) // cache.page_size
        kv_pages = []
        for window in cache.layout.windows:
            in_sight = cache.num_pages(window or len(prompt)) + 1
            # What is kept at a branch holds on to its own window.
            kept = in_sight if _branch(match) else 0
            kv_pages.append(min(new, in_sight + cache.num_pages(self._max_tokens) + kept))
        return cache.counts(kv_pages, 1) + bool(_branch(match))

    def __call__(self, matches: Mapping[Tokens, Match]) -> dict[Tokens, Prefix]:
        """Return a new prefix for each of these prompts, whose `cost` must be reserved."""
        cache = self._cache
        sources = {p: (m.prefix, m.length) for p, m in matches.items() if m.prefix}
        forks = dict(zip(sources, cache.fork([*sources.values()]), strict=True))
        prefixes = {prompt: forks.get(prompt) or cache.empty() for prompt in matches}
        while todo := {p: prefix for p, prefix in prefixes.items() if prefix.length < len(p)}:
            fresh: dict[Prefix, Tokens] = {}
            continued: dict[Prefix, Tokens] = {}
            for prompt, prefix in todo.items():
                chunk = self._chunk(prompt, matches[prompt], prefix.length)
                (continued if prefix.length else fresh)[prefix] = chunk
            for work, compute in ((fresh, self._start), (continued, self._continue)):
                if work:
                    for prefix, hidden in zip(work, compute(work).split(1), strict=True):
                        prefix.length += len(work[prefix])
                        prefix.hidden = hidden.clone()
                        cache.trim(prefix, prefix.length)
            for prompt, prefix in todo.items():
                if prefix.length == _branch(matches[prompt]):
                    self._prefixes.add(
                        prompt[: prefix.length], *cache.fork([(prefix, prefix.length)])
                    )
        return prefixes

    def _chunk(self, prompt: Tokens, match: Match, start: int) -> Tokens:
        branch = _branch(match)
        return prompt[
            start : min(start + self._max_tokens, branch if start < branch else len(prompt))
        ]

    def _start(self, work: _Work) -> Tensor:
        """Compute the first tokens of prompts as a tree, and return their last hidden states."""
        cache, unshared, before = self._cache, {}, None
        for prefix, tokens in work.items():
            count = common_prefix_length(tokens, work[before]) // cache.page_size if before else 0
            if before:
                cache.share(before, prefix, count)
            cache.extend([(prefix, len(tokens))], clear=False)
            unshared[prefix], before = range(count * cache.page_size, len(tokens)), prefix
        tree = PrefixTree.build([*work.values()], self._policy.device)
        nodes = [tree.nodes[row, own.start : own.stop] for row, own in enumerate(unshared.values())]
        ends = tree.nodes[range(len(work)), [len(tokens) - 1 for tokens in work.values()]]
        attention: Attention = TreeAttention(tree, self._policy.precision)
        attention = self._storing(unshared, attention, torch.cat(nodes))
        recurrence = TreeRecurrence(tree, ends.tolist())
        mixing = TokenMixing(attention, recurrence)
        hidden, experts = self._log.prefill(tree.token_ids, tree.positions, mixing)
        if experts is not None:
            for (prefix, tokens), own in zip(work.items(), tree.nodes.cpu().numpy(), strict=True):
                prefix.experts = experts[own[: len(tokens)]]
        if pool := self._cache.state_pool:
            index = pool.index(states_of([*work]))
            for stored, after in zip(self._cache.states(), recurrence.final_states, strict=True):
                _store_states(stored, index, after)
        return hidden[ends]

    def _continue(self, work: _Work) -> Tensor:
        """Likewise for later tokens, which are laid end to end."""
        device, counts = self._policy.device, [len(tokens) for tokens in work.values()]
        token_ids = [token for tokens in work.values() for token in tokens]
        spans = {p: range(p.length, p.length + len(tokens)) for p, tokens in work.items()}
        self._cache.extend([(prefix, span.stop) for prefix, span in spans.items()], clear=False)
        positions = [position for span in spans.values() for position in span]
        ends = list(accumulate(counts))
        # A state is wanted after a row's last token, so only rows of one length share a call.
        alike: dict[int, dict[Prefix, range]] = {}
        for prefix, count, end in zip(work, counts, ends, strict=True):
            alike.setdefault(count, {})[prefix] = range(end - count, end)
        batches = [
            (pool.index(states_of([*rows])), torch.tensor([*rows.values()], device=device))
            for rows in alike.values()
            if (pool := self._cache.state_pool)
        ]
        layers = self._cache.states()

        def recur(layer: RecurrentLayer, hidden: Tensor) -> Tensor:
            stored, outputs = next(layers), []
            for index, rows in batches:
                before = {name: states[index] for name, states in stored.items()}
                output, after = layer.run(hidden[0, rows], before)
                _store_states(stored, index, after)
                outputs.append(output.flatten(0, 1))
            order = torch.cat([rows.flatten() for _, rows in batches]).argsort()
            return torch.cat(outputs)[None, order]

        attention = self._storing(spans, ContinuingAttention(self._cache, [*work], counts), None)
        inputs = torch.tensor([token_ids, positions], device=device)
        hidden, experts = self._log.prefill(inputs[0], inputs[1], TokenMixing(attention, recur))
        if experts is not None:
            for prefix, own in zip(work, np.split(experts, ends[:-1]), strict=True):
                if prefix.experts is not None:
                    prefix.experts = np.concatenate([prefix.experts, own])
        return hidden[torch.tensor(ends, device=device) - 1]

    def _storing(
        self, spans: Mapping[Prefix, range], attention: Attention, nodes: Tensor | None
    ) -> Attention:
        """Make an attention first store its keys and values, or those at `nodes`, in `spans`."""
        cache, layers, places = self._cache, iter(self._cache.layout.layers), []
        for pool in range(len(cache.kv_pools)):
            own = [cache.places(pool, p, span.start, span.stop) for p, span in spans.items()]
            places.append(torch.as_tensor(np.concatenate(own), device=self._policy.device))

        def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            layer = next(layers)
            new = (s if nodes is None else s.index_select(2, nodes) for s in (key, value))
            cache.store(layer, places[layer.pool], *new)
            return attention(query, key, value, options)

        return attend


def _branch(match: Match) -> int:
    """Return where a prompt leaves an earlier sequence, if a prefix should be kept there, or 0.

    That is where a template rewrote the last turn, or a system prompt ends. Later prompts are
    likely to pass the same point, and a window or a recurrent state cannot be taken back to it.
    """
    return match.num_seen if match.num_seen - match.length >= _LEAST_BEFORE_A_BRANCH else 0


def _store_states(stored: States, index: Tensor, new: States) -> None:
    for name, states in stored.items():
        states.index_copy_(0, index, new[name].to(states.dtype))
