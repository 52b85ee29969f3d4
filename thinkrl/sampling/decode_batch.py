"""The decoding passes of a fixed set of rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from thinkrl.models.attention.interface import Attention
from thinkrl.models.attention.layers import TokenMixing
from thinkrl.models.attention.recurrent import RecurrentLayer
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.sampling.cache import PagedCache, Prefix, states_of
from thinkrl.sampling.cpu_attention import CpuDecodeAttention, block_table, suits_cpu_attention
from thinkrl.sampling.cpu_graph import has_forward_hooks
from thinkrl.sampling.decode_attention import DecodeAttention
from thinkrl.sampling.graphs import Graphs
from thinkrl.sampling.page_table import PageTable, arrange_pages
from thinkrl.sampling.routed_experts import ExpertLog


class DecodeBatch:
    """Moves each row on by one token a call, for up to `num_steps` calls, and is then closed.

    Args:
        policy: The model.
        cache: It must have the rows' pages for those steps. Idle rows take a page of each pool of
            keys and values, and a state each.
        graphs: What runs the passes.
        log: What notes their experts. It goes with `graphs`.
        rows: The prefixes.
        num_rows: The size of a pass. Further rows are idle.
        num_steps: The most calls.

    Attributes:
        rows: The prefixes, in the order of a pass's rows.
    """

    def __init__(
        self,
        policy: CausalPolicy,
        cache: PagedCache,
        graphs: Graphs,
        log: ExpertLog,
        rows: Sequence[Prefix],
        num_rows: int,
        num_steps: int,
    ) -> None:
        self._policy, self._cache, self._log = policy, cache, log
        self._num_idle = num_idle = num_rows - len(rows)
        self._idle_pages = {pool: [pool.allocate()] for pool in cache.kv_pools if num_idle}
        if states := cache.state_pool:
            idle = self._idle_pages[states] = [states.allocate() for _ in range(num_idle)]
            states.zero(idle)
            states.arrange([states_of(rows), idle])
            # A recurrent layer updates the first states of the pool in place, one for each row.
            rows = sorted(rows, key=lambda row: states_of([row])[0].index)
        self.rows = rows
        self._is_native = not (graphs.is_on or num_idle) and suits_cpu_attention(cache)
        # A recording would hold on to the recurrent states while their pool is resized.
        can_replay = self._is_native and not (policy.compiles or cache.state_pool)
        can_replay = can_replay and not has_forward_hooks(policy.model)
        self._run = graphs.on_cpu.run if can_replay else graphs.run
        self._tables: list[Tensor] = []
        self._num_regions: list[int] = []
        # For each step, the rows' positions, and their places in each pool.
        steps = np.zeros((num_steps, 1 + len(cache.kv_pools), num_rows), np.int64)
        steps[:, 0, : len(rows)] = np.arange(num_steps)[:, None] + [row.length for row in rows]
        for index, pool in enumerate(cache.kv_pools):
            if self._is_native:
                self._tables.append(block_table(rows, index))
                continue
            table = arrange_pages(cache, index, rows, num_rows, in_round_sizes=graphs.is_on)
            self._tables += table.tensors()
            self._num_regions.append(len(table.regions))
            places = [cache.places(index, r, r.length, r.length + num_steps) for r in rows]
            steps[:, 1 + index, : len(rows)] = np.stack(places, axis=1)
            if num_idle:
                steps[:, 1 + index, len(rows) :] = self._idle_pages[pool][0].index * cache.page_size
        self._steps = iter(torch.as_tensor(steps, device=policy.device).unbind())

    def __call__(self, tokens: Tensor) -> Tensor:
        """Return the logits `[R, vocabulary]` after the rows' newest tokens `[R]`."""
        padded = torch.nn.functional.pad(tokens, (0, self._num_idle))
        hidden = self._run(self._forward, padded, next(self._steps), *self._tables)
        self._log.keep_step(len(self.rows))
        for row in self.rows:
            row.length += 1
        return self._policy.logits(hidden[: len(self.rows)])

    def close(self) -> None:
        """Give back what the idle rows wrote to."""
        for pool, pages in self._idle_pages.items():
            pool.release(pages)

    def _forward(self, tokens: Tensor, step: Tensor, *tensors: Tensor) -> Tensor:
        (positions, *places), layers = step.unbind(), self._cache.states()

        def recur(layer: RecurrentLayer, hidden: Tensor) -> Tensor:
            slots = {name: states[: len(tokens)] for name, states in next(layers).items()}
            output, after = layer.run(hidden[0, :, None], slots)
            # The states stay where they are, for a CUDA graph to find.
            for name, states in slots.items():
                if after[name] is not states:
                    states.copy_(after[name])
            return output[None, :, 0]

        attention = self._attention(positions, places, tensors)
        return self._log.decode(tokens, positions, TokenMixing(attention, recur))

    def _attention(
        self, positions: Tensor, places: Sequence[Tensor], tensors: Sequence[Tensor]
    ) -> Attention:
        if self._is_native:
            return CpuDecodeAttention(self._cache, positions, tensors)
        rest = iter(tensors)
        tables = [PageTable.take(rest, count) for count in self._num_regions]
        return DecodeAttention(self._cache, positions, places, tables)
