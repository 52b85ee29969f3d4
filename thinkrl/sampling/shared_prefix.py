"""The fast decoding path: each distinct prefix is computed once, and no row is padded."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing

import torch

from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.cache import Counts, Prefix, next_power_of_two, round_up, states_of
from thinkrl.sampling.decode_batch import DecodeBatch
from thinkrl.sampling.graphs import Graphs
from thinkrl.sampling.prefill import Prefiller
from thinkrl.sampling.prefix_cache import NO_MATCH, Match, PrefixCache, Tokens
from thinkrl.sampling.routed_experts import ExpertLog, joined
from thinkrl.sampling.token_sampler import SequenceState, TokenSampler, draw_next
from thinkrl.utils.memory import OutOfMemoryError

# Tokens drawn for each row before the host reads them. A read makes the host wait for a GPU, which
# then idles until more work is queued. On a CPU it is free.
_CPU_INTERVAL, _GPU_INTERVAL = 1, 16
_STEPS_AT_A_TIME = 16
_ROWS_AT_A_TIME = 64
# Enough for a group that starts in two parts, and for the system prompt.
_PROMPTS_KEPT_FOR_WAITING_ROWS = 4


class SharedPrefixDecoder:
    """Decodes by continuous batching. Finished rows leave the batch, and waiting ones take over.

    A row waits while the cache is full. If the rows outgrow it, the newest are preempted, and
    later computed again. All this depends on the order of the calls, and never on their timing.

    On a GPU, drawn tokens feed the next pass without leaving the device, and the host checks for
    stops only every few tokens. What a row draws after its end is dropped. Passes are replayed as
    CUDA graphs.

    Args:
        policy: The model, which must be `running` for as long as this is used.
        prefixes: The cache.
        max_concurrent: The most rows in a pass.
        max_tokens: The most prompt tokens in a pass.
        keeps_completions: Whether finished rows stay in the cache.
        when_full: Called when a row must wait for memory.
    """

    def __init__(
        self,
        policy: CausalPolicy,
        prefixes: PrefixCache,
        max_concurrent: int,
        max_tokens: int,
        *,
        keeps_completions: bool,
        when_full: Callable[[], None],
    ) -> None:
        self._policy, self._prefixes, self._cache = policy, prefixes, prefixes.cache
        self._max_concurrent, self._max_tokens = max_concurrent, max_tokens
        self._keeps_completions, self._when_full = keeps_completions, when_full
        self._device = policy.device
        self._context_length = policy.context_length or sys.maxsize
        self._interval = _CPU_INTERVAL if self._device.type == "cpu" else _GPU_INTERVAL
        # A recurrent state cannot be taken back over the tokens drawn after a row's end.
        self._saves_states = keeps_completions and self._interval > 1
        self._log = ExpertLog(policy, max_concurrent)
        self._prefill = Prefiller(policy, prefixes, max_tokens, self._log)
        self._graphs, self._num_resizes = Graphs(self._device), self._cache.num_resizes
        self._waiting: deque[SequenceState] = deque()
        self._live: dict[Prefix, SequenceState] = {}
        self._ended: list[SequenceState] = []

    def add(self, seqs: Sequence[SequenceState]) -> None:
        """Queue sequences. They are sorted, so that those with a common prefix start together."""
        self._waiting += sorted(seqs, key=_context)

    def step(self) -> list[SequenceState]:
        """Start waiting rows, or else decode a few tokens, and return the sequences that ended.

        One that can never fit ends with an `error`.
        """
        # A prefill is a forward pass of its own, so wait until it is worth one.
        is_worth = self._max_concurrent - len(self._live) >= max(
            1, min(self._max_concurrent // 4, len(self._waiting))
        )
        if self._waiting and is_worth and self._admit():
            while self._admit():
                pass
        elif num_steps := self._reserve_steps():
            self._decode(num_steps)
        ended, self._ended = self._ended, []
        return ended

    def close(self) -> None:
        """Drop the rows that are being decoded."""
        while self._live:
            self._cache.release(self._live.popitem()[0])

    def rehearse(self, seq: SequenceState, num_prompts: int, group_size: int) -> int:
        """See `LocalSampler.rehearse`. `seq` stands for every completion."""
        cache, prompt = self._cache, seq.request.prompt_ids
        length = len(prompt) + max(0, seq.request.params.max_new_tokens - 2)
        while len(self._live) < min(self._max_concurrent, num_prompts * group_size):
            row = cache.empty()
            row.length = length
            if len(self._live) % group_size:
                cache.share(next(reversed(self._live)), row, len(prompt) // cache.page_size)
            needed = cache.missing([(row, length + 1)])
            if not cache.has_room(needed + self._spare(len(self._live) + 1)):
                cache.release(row)
                break
            cache.reserve(needed)
            cache.extend([(row, length + 1)])
            self._live[row] = seq
        if not (count := len(self._live)):
            raise self._too_long(length + 2)
        cache.reserve(self._spare(count))
        with closing(self._batch(1)) as batch:
            tokens = torch.zeros(count, dtype=torch.long, device=self._device)
            TokenSampler([seq] * count, 1, self._device).draw(batch(tokens))
        self.close()
        chunk, matches = prompt[: self._max_tokens], dict[Tokens, Match]()
        needed = cache.counts()
        for first in range(min(-(-count // group_size), self._max_tokens // len(chunk))):
            cost = self._prefill.cost(chunk, NO_MATCH)
            if cache.has_room(needed + cost):
                distinct = (first % self._policy.head.out_features, *chunk[1:])
                needed, matches[distinct] = needed + cost, NO_MATCH
        cache.reserve(needed)
        self._prefill(matches)
        return count

    def _admit(self) -> bool:
        """Start the waiting rows that one prefill serves, and return whether there were any."""
        matches: dict[Tokens, Match] = {}
        admitted: list[SequenceState] = []
        needed, num_tokens = self._cache.counts(), 0
        while self._waiting and (count := len(self._live) + len(admitted)) < self._max_concurrent:
            prompt, cost, num_new = _context(self._waiting[0]), self._cache.counts(1, 1), 0
            if (match := matches.get(prompt)) is None:
                match = self._prefixes.match(prompt)
                num_shared = self._prefill.num_shared(prompt, match, matches)
                num_new = len(prompt) - match.length - num_shared
                if matches and num_tokens + num_new > self._max_tokens:
                    break
                cost += self._prefill.cost(prompt, match, num_shared)
            # Room for every row's next page, or the newcomer would be preempted at once.
            headroom = self._spare(count + 1) + self._cache.counts(count)
            in_use = {match.prefix, *(other.prefix for other in matches.values())}
            can_fit = self._fits_alone(prompt)
            if can_fit and self._prefixes.make_room(needed + cost + headroom, in_use):
                needed, num_tokens, matches[prompt] = needed + cost, num_tokens + num_new, match
                admitted.append(self._waiting.popleft())
            elif can_fit and count:
                self._when_full()
                break
            elif can_fit and match.num_seen:
                # Going on from another prefix takes a few more pages than starting afresh.
                self._prefixes.keep_newest(0)
            else:
                self._refuse(self._waiting.popleft(), len(prompt))
        if admitted:
            self._cache.reserve(needed)
            self._start(admitted, matches)
        return bool(admitted)

    def _fits_alone(self, prompt: Tokens) -> bool:
        cost = self._prefill.cost(prompt, NO_MATCH) + self._cache.counts(1, 1) + self._spare(1)
        return self._cache.bytes_of(cost) <= self._cache.max_bytes

    def _start(self, seqs: Sequence[SequenceState], matches: dict[Tokens, Match]) -> None:
        prompts = [_context(seq) for seq in seqs]
        # Forked first, as adding to the prefix cache may evict what was matched.
        whole = {p: m.prefix for p, m in matches.items() if m.prefix and m.length == len(p)}
        hidden = {prompt: prefix.hidden for prompt, prefix in whole.items()}
        early = self._fork([i for i, p in enumerate(prompts) if p in whole], prompts, whole)
        new = self._prefill({p: match for p, match in matches.items() if p not in whole})
        rows = early | self._fork([i for i, p in enumerate(prompts) if p in new], prompts, new)
        for prompt, prefix in new.items():
            hidden[prompt] = prefix.hidden
            self._prefixes.add(prompt, prefix)
        if not self._keeps_completions:
            self._prefixes.keep_newest(_PROMPTS_KEPT_FOR_WAITING_ROWS if self._waiting else 0)
        self._live |= {rows[index]: seq for index, seq in enumerate(seqs)}
        for index, seq in enumerate(seqs):
            if (experts := rows[index].experts) is not None:
                seq.experts.append((0, experts))
        last = torch.cat([state for p in prompts if (state := hidden[p]) is not None])
        draw_next(seqs, self._policy.logits(last))
        self._retire()

    def _fork(
        self, indices: list[int], prompts: Sequence[Tokens], prefixes: dict[Tokens, Prefix]
    ) -> dict[int, Prefix]:
        sources = [(prefixes[prompts[index]], len(prompts[index])) for index in indices]
        return dict(zip(indices, self._cache.fork(sources), strict=True))

    def _reserve_steps(self) -> int:
        """Give the rows the pages for their next tokens, and return how many tokens that is."""
        for row in self._live:
            self._cache.trim(row, row.length + _STEPS_AT_A_TIME)
        while self._live:
            num_steps = min(_STEPS_AT_A_TIME, *map(self._room, self._live.values()))
            if self._interval == 1:
                # A CPU would lose more by reading pages ahead of need than by a new page table.
                size = self._cache.page_size
                num_steps = min(num_steps, *(size - row.length % size for row in self._live))
            targets = [(row, row.length + num_steps) for row in self._live]
            needed = self._cache.missing(targets) + self._spare(len(targets))
            if self._prefixes.make_room(needed):
                self._cache.reserve(needed)
                self._cache.extend(targets)
                return num_steps
            row, seq = self._live.popitem()
            self._cache.release(row)
            if self._live:
                self._when_full()
                self._waiting.appendleft(seq)
            else:
                self._refuse(seq, row.length + num_steps)
        return 0

    def _decode(self, num_steps: int) -> None:
        """Draw until a row finishes. The host waits for the device only between runs of tokens."""
        states = self._cache.state_pool if self._saves_states else None
        saved = {row: states.allocate() for row in self._live} if states else {}
        with closing(self._batch(num_steps)) as batch:
            seqs = [self._live[row] for row in batch.rows]
            tokens = torch.tensor([seq.tokens[-1] for seq in seqs], device=self._device)
            while num_steps and not any(seq.finish_reason for seq in seqs):
                run = min(self._interval, num_steps)
                if states:
                    states.copy(states_of([*saved]), [*saved.values()])
                sampler = TokenSampler(seqs, run, self._device)
                for _ in range(run):
                    tokens = sampler.draw(batch(tokens))
                sampler.commit()
                num_steps -= run
        for row, seq, experts in zip(batch.rows, seqs, self._log.take_steps(), strict=False):
            seq.experts.append((row.length - len(experts), experts))
        for row, seq in self._live.items():
            # A row's last token has not been through the model.
            if row.length > (length := len(seq.request.prompt_ids) + len(seq.tokens) - 1):
                if row.state and saved:
                    row.state, saved[row], length = saved[row], row.state, row.length - run
                row.length = length
        if states:
            states.release(saved.values())
        self._retire()

    def _batch(self, num_steps: int) -> DecodeBatch:
        if self._num_resizes != self._cache.num_resizes:
            self._num_resizes = self._cache.num_resizes
            self._graphs.forget()
        rows, size = [*self._live], self._pass_size(len(self._live))
        return DecodeBatch(
            self._policy, self._cache, self._graphs, self._log, rows, size, num_steps
        )

    def _retire(self) -> None:
        for row in [row for row, seq in self._live.items() if seq.finish_reason]:
            self._ended.append(seq := self._live.pop(row))
            if self._keeps_completions and row.length > len(seq.request.prompt_ids):
                row.experts = joined(seq.experts, row.length + 1)
                self._prefixes.add(_context(seq)[: row.length], row)
            else:
                self._cache.release(row)

    def _room(self, seq: SequenceState) -> int:
        """Return the tokens to draw blindly: none beyond the row's limit or the model's context."""
        request = seq.request
        limit = min(request.params.max_new_tokens, self._context_length - len(request.prompt_ids))
        return max(1, limit - len(seq.tokens))

    def _pass_size(self, num_live: int) -> int:
        """A graph serves one set of shapes, so under graphs the rows are rounded up."""
        if not self._graphs.is_on:
            return num_live
        size = min(round_up(num_live, _ROWS_AT_A_TIME), self._max_concurrent)
        # An idle row's recurrent state takes memory.
        return min(size, next_power_of_two(num_live)) if self._cache.state_pool else size

    def _spare(self, num_live: int) -> Counts:
        """Return the pages that decoding so many rows takes besides their own."""
        num_idle = self._pass_size(num_live) - num_live
        return self._cache.counts(min(num_idle, 1), num_idle + num_live * self._saves_states)

    def _refuse(self, seq: SequenceState, length: int) -> None:
        seq.error = self._too_long(length)
        self._ended.append(seq)

    def _too_long(self, length: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"The KV cache cannot hold even one sequence of {length:,} tokens in its "
            f"{self._cache.max_bytes / 2**30:.3g} GiB. Shorten the prompt or lower "
            "rollout.max_new_tokens. If the device has more memory to spare, raise "
            "rollout.max_cache_gb."
        )


def _context(seq: SequenceState) -> Tokens:
    """Return the prompt, and after a preemption also what had been sampled."""
    return tuple(seq.request.prompt_ids) + tuple(seq.tokens)
