"""Noting what the layers of one pass route, and which of the rows' tokens that was."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinkrl.data.batch import Batch
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.patching import forwards_replaced

Notes = dict[Any, list[Tensor]]
"""By module, an `[N, ...]` tensor for each of its calls."""


@contextmanager
def recording(
    experts: Sequence[nn.Module], routers: Mapping[nn.Module, int]
) -> Iterator[tuple[Notes, Notes]]:
    """Yield the choices `[N, k]` that the experts get, and the routers' logits `[N, E]`.

    Nothing is computed from them here: a checkpointed layer must save the same tensors when it
    runs again in the backward pass.
    """
    recorder = _Recorder()
    forwards = {module: partial(recorder.run_experts, module, module.forward) for module in experts}
    for router, place in routers.items():
        forwards[router] = partial(recorder.run_router, router, router.forward, place)
    try:
        with forwards_replaced(forwards):
            yield recorder.notes or ({}, {})
    finally:
        # The graph of a checkpointed layer holds the recorder, which must not hold the graph.
        recorder.notes = None


class _Recorder:
    def __init__(self) -> None:
        self.notes: tuple[Notes, Notes] | None = defaultdict(list), defaultdict(list)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run_experts(
        self, experts: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.notes is not None:
            choices = [*args, *kwargs.values()][1]
            self.notes[0][experts].append(choices.flatten(0, -2))
        return forward(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run_router(
        self, router: nn.Module, forward: Callable[..., Any], place: int, /, *args: Any, **kw: Any
    ) -> Any:
        output = forward(*args, **kw)
        logits = output[place] if isinstance(output, tuple) else output
        if self.notes is not None and logits is not None:
            self.notes[1][router].append(logits.flatten(0, -2))
        return output


def token_repeats(
    batch: Batch, tree: PrefixTree | None, rows: Tensor, sizes: Sequence[int]
) -> Tensor | None:
    """Return, for each token that a module has seen, how many of the counting rows hold it.

    Args:
        batch: The rows of the pass.
        tree: Their prefix tree, or None on the plain path.
        rows: `[B]`, whether each counts.
        sizes: The number of tokens in each call of the module.

    Returns:
        `[sum(sizes)]`; or None if those were not the rows' tokens, as in a vision tower.
    """
    mask = (batch["attention_mask"].bool() & rows[:, None]).long()
    if tree is not None:
        if set(sizes) != {len(tree.token_ids)}:
            return None
        nodes, mask = tree.nodes.flatten(), mask[:, : tree.nodes.shape[1]].flatten()
        return mask.new_zeros(sizes[0]).scatter_add_(0, nodes, mask).repeat(len(sizes))
    if len(sizes) == len(rows) > 1 and min(sizes) < mask.numel():
        # Rows with images are run one at a time.
        return rows.long().repeat_interleave(mask.new_tensor(sizes), output_size=sum(sizes))
    num_virtual, remainder = divmod(sizes[0] - mask.numel(), len(mask))
    if remainder or num_virtual < 0 or len(set(sizes)) > 1:
        return None
    # An adapter's virtual tokens come first, and are routed like any other.
    virtual = rows[:, None].expand(-1, num_virtual).long()
    return torch.cat([virtual, mask], 1).flatten().repeat(len(sizes))
