"""Noting what a pass's routers compute, and which experts it sends the tokens to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from thinkrl.models.patching import Forwards, forwards_replaced

Notes = dict[Any, list[Tensor]]
"""By module, an `[N, ...]` tensor for each of its calls."""


@contextmanager
def recording(experts: Sequence[nn.Module], routers: Mapping[nn.Module, int]) -> Iterator[Notes]:
    """Yield the choices `[N, k]` that the experts get, and the routers' logits `[N, E]`.

    Nothing is computed from them here: a checkpointed layer must save the same tensors when it
    runs again in the backward pass.
    """
    open_notes: list[Notes] = [defaultdict(list)]
    places = dict.fromkeys(experts) | dict(routers)
    forwards: Forwards = {m: partial(_record, open_notes, m, m.forward, places[m]) for m in places}
    try:
        with forwards_replaced(forwards):
            yield open_notes[0]
    finally:
        # The graph of a checkpointed layer holds the list, which must not hold the graph.
        open_notes.clear()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _record(
    open_notes: list[Notes],
    module: nn.Module,
    forward: Any,
    place: int | None,
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    output = forward(*args, **kw)
    if place is None:
        noted = [*args, *kw.values()][1]
    else:
        noted = output[place] if isinstance(output, tuple) else output
    if open_notes and noted is not None:
        open_notes[0][module].append(noted.flatten(0, -2))
    return output
