"""Sampling in the trainer's own process, from the very weights that it trains."""

import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from thinkrl.data.records import Trace
from thinkrl.models.policies.caches import release_before_training
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.budget import default_cache_bytes, plain_cache_bytes
from thinkrl.sampling.cache import PagedCache
from thinkrl.sampling.cache_layout import CacheLayout, find_layout
from thinkrl.sampling.fingerprint import checksum, settings_of
from thinkrl.sampling.in_process import InProcessSampler
from thinkrl.sampling.local_queue import LocalQueue
from thinkrl.sampling.padding_probe import Batching, probe_batching
from thinkrl.sampling.plain import generate_with, plain_batches
from thinkrl.sampling.prefix_cache import PrefixCache
from thinkrl.sampling.queues import RequestQueue
from thinkrl.sampling.sampler import Request
from thinkrl.sampling.shared_prefix import SharedPrefixDecoder
from thinkrl.sampling.token_sampler import SequenceState, TokenSampler
from thinkrl.utils.logging import logger
from thinkrl.utils.tokenizer import decode

# Tokens in a page. Attention has a cost for each page, and a row leaves half of its last one empty.
_CPU_PAGE_SIZE, _GPU_PAGE_SIZE = 32, 128


class LocalSampler(InProcessSampler[CausalPolicy]):
    """A `Sampler` that runs the policy itself, on the fast path where the policy takes it.

    There the KV cache outlives a call, so a prompt that goes on from an earlier prompt or
    completion computes only its new tokens. The cache is dropped when the weights or the adapters
    change, with or without `sync_weights`, and when the policy scores with gradients.

    Args:
        policy: The model.
        tokenizer: Its tokenizer, for stop tokens and stop strings.
        stop_tokens: The ids that end a completion, in place of those that the model declares.
        max_concurrent: The most completions in flight. By default it suits the device.
        max_tokens: The most prompt tokens in one forward pass of the fast path. Likewise.
        max_cache_gb: The most GiB for the KV cache. By default it follows the free memory.
    """

    def __init__(
        self,
        policy: CausalPolicy,
        tokenizer: PreTrainedTokenizerBase,
        *,
        stop_tokens: Collection[int] | None = None,
        max_concurrent: int | None = None,
        max_tokens: int | None = None,
        max_cache_gb: float | None = None,
    ) -> None:
        super().__init__(
            policy,
            tokenizer,
            stop_tokens=stop_tokens,
            max_concurrent=max_concurrent,
            max_tokens=max_tokens,
        )
        self._max_cache_gb, self._is_reused = max_cache_gb, True
        self._prefixes: PrefixCache | None = None
        self._layout: CacheLayout | None = None
        self._checksum: Tensor | None = None
        self._settings: list[object] = []
        self._lock, self._has_been_full = threading.RLock(), False
        release_before_training(policy, self)

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        self._check(requests)
        if not requests:
            return []
        failed: list[Future[Trace]] = []
        with self.serving() as queue:
            futures = [queue.submit(request) for request in requests]
            for future in futures:
                future.add_done_callback(
                    lambda done: failed.append(done) if done.exception() else None
                )
            while not failed and queue.step():
                pass
            return [future.result() for future in failed or futures]

    def sync_weights(self, version: int) -> dict[str, float]:
        """Mark later traces with `version`. The weights are shared, so nothing is copied."""
        self.release_cache()
        return super().sync_weights(version)

    def release_cache(self) -> None:
        """Free the memory of the KV cache."""
        self._prefixes = self._checksum = None

    @contextmanager
    def serving(self) -> Iterator[RequestQueue]:
        """Yield a queue that requests join while others decode. The weights must stay as they are.

        :meta private:
        """
        with self._lock:
            if settings_of(self._policy) != self._settings:
                self._layout = self._prefixes = None
            queue = LocalQueue(
                self._policy, self._version, self._start, self._decoder, self._batches
            )
            try:
                with torch.no_grad(), self._policy.running(), closing(queue):
                    yield queue
            except BaseException:
                # A signal or a failed allocation may have come in the middle of a change.
                self.release_cache()
                self._settings = []
                raise
            if not self._is_reused:
                self.release_cache()
            # Taken afterwards, as some modules set attributes in their first pass.
            self._settings = settings_of(self._policy)

    @contextmanager
    def keeping_cache(self, *, is_reused: bool = True) -> Iterator[None]:
        """Begin and end a block without a cache, so that nothing before it affects its rounding.

        Unless the cache `is_reused`, each call frees it, which spares the checksum of the weights.

        :meta private:
        """
        self.release_cache()
        before, self._is_reused = self._is_reused, is_reused
        try:
            yield
        finally:
            self._is_reused = before
            self.release_cache()

    def rehearse(self, request: Request, num_prompts: int, group_size: int) -> int:
        """Take the peak memory of a step of such requests, in a few passes, and free it again.

        Returns:
            The completions that are in flight then, each at its full length.

        :meta private:
        """
        seq = self._start(request)
        with self.keeping_cache(is_reused=False), self.serving():
            if self._policy.is_fast_for(len(request.prompt_ids) + request.params.max_new_tokens):
                return self._decoder().rehearse(seq, num_prompts, group_size)
            return self._rehearse_plain([seq] * (num_prompts * group_size))

    def _rehearse_plain(self, seqs: Sequence[SequenceState]) -> int:
        """`generate` cannot skip ahead, so a tensor stands for the rest of its cache."""
        policy, request, held = self._policy, seqs[0].request, list[Tensor]()
        batch = next(
            plain_batches(policy, seqs, self._max_concurrent, self._budget(), can_pad=True)
        )
        width = len(request.prompt_ids)
        rest = plain_cache_bytes(policy, width + request.params.max_new_tokens)
        rest -= plain_cache_bytes(policy, width)

        def choose(logits: Tensor) -> list[int]:
            if not held:
                held.append(logits.new_empty(len(batch) * rest // logits.element_size()))
            TokenSampler(batch, 1, logits.device).draw(logits)
            return [0] * len(batch)

        num_tokens = min(2, request.params.max_new_tokens)
        prompts = [request.prompt_ids] * len(batch)
        generate_with(policy, prompts, choose, padding=0, max_new_tokens=num_tokens)
        return len(batch)

    def _start(self, request: Request) -> SequenceState:
        self._check([request])
        return SequenceState(request, self._stop_tokens, partial(decode, self._tokenizer))

    def _decoder(self) -> SharedPrefixDecoder:
        policy, earlier = self._policy, self._checksum
        self._checksum = checksum(policy) if self._is_reused else None
        if earlier is None or self._checksum is None or not earlier.equal(self._checksum):
            self._prefixes = None
        if self._prefixes is None:
            # Before the first pass, in which autocast makes the copies that the budget allows for.
            max_bytes = self._budget()
            self._layout = self._layout or find_layout(policy)
            page_size = _CPU_PAGE_SIZE if policy.device.type == "cpu" else _GPU_PAGE_SIZE
            self._prefixes = PrefixCache(PagedCache(self._layout, page_size, max_bytes))
        return SharedPrefixDecoder(
            policy,
            self._prefixes,
            self._max_concurrent,
            self._max_tokens,
            keeps_completions=self._is_reused,
            when_full=partial(self._note_full_cache, self._prefixes.cache.max_bytes),
        )

    def _batches(self, seqs: Sequence[SequenceState]) -> Iterator[list[SequenceState]]:
        max_bytes, (can_batch, can_pad) = self._budget(), self._batching
        max_rows = self._max_concurrent if can_batch else 1
        return plain_batches(self._policy, seqs, max_rows, max_bytes, can_pad=can_pad)

    @cached_property
    def _batching(self) -> Batching:
        return probe_batching(self._policy)

    def _budget(self) -> int:
        if self._max_cache_gb is not None:
            return int(self._max_cache_gb * 2**30)
        return default_cache_bytes(self._policy, self._max_concurrent, self._max_tokens)

    def _note_full_cache(self, max_bytes: int) -> None:
        if self._max_cache_gb is None and not self._has_been_full:
            self._has_been_full = True
            logger.info(
                f"The KV cache is full at {max_bytes / 2**30:.3g} GiB, so some completions wait. "
                "That figure follows the free memory. To repeat this run exactly whatever is free, "
                "set rollout.max_cache_gb."
            )
