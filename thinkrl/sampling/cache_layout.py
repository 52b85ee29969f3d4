"""Finding out what a model caches, by watching one short forward pass."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from thinkrl.models.attention.interface import AttentionOptions
from thinkrl.models.attention.layers import TokenMixing
from thinkrl.models.attention.recurrent import RecurrentLayer, States
from thinkrl.models.policies.causal import CausalPolicy


class LayerPlace(NamedTuple):
    """An attention layer's pool, and its keys among that pool's tensors. Its values come next."""

    pool: int
    keys: int


@dataclass(frozen=True)
class CacheLayout:
    """The shapes of a model's cache. The attention layers with one window share a pool of pages.

    Attributes:
        windows: That of each pool.
        keys_and_values: For each pool, its tensors without tokens, `[0, Hkv, D]`.
        layers: For each call of attention. Layers that reuse an earlier one's keys share its place.
        states: For each recurrent layer, its states without rows.
    """

    windows: list[int | None]
    keys_and_values: list[list[Tensor]]
    layers: list[LayerPlace]
    states: list[States]


def find_layout(policy: CausalPolicy) -> CacheLayout:
    """Run the policy on two tokens. It must be `running`."""
    layout = CacheLayout([], [], [], [])
    seen: list[tuple[Tensor, Tensor, LayerPlace]] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.window not in layout.windows:
            layout.windows.append(options.window)
            layout.keys_and_values.append([])
        pool = layout.windows.index(options.window)
        tensors = layout.keys_and_values[pool]
        reused = (at for k, v, at in seen if v is value and at.pool == pool and k.equal(key))
        layout.layers.append(place := next(reused, LayerPlace(pool, len(tensors))))
        if place.keys == len(tensors):
            seen.append((key, value, place))
            tensors += [s.new_empty(0, s.shape[1], s.shape[3]) for s in (key, value)]
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def recur(layer: RecurrentLayer, hidden: Tensor) -> Tensor:
        output, states = layer.run(hidden, {})
        layout.states.append({name: s.new_empty(0, *s.shape[1:]) for name, s in states.items()})
        return output

    positions = torch.arange(2, device=policy.device)
    policy.hidden_states(positions, positions, TokenMixing(attend, recur))
    return layout
