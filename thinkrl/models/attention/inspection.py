"""Finding out what a model's layers do, by watching one short forward pass.

Nothing here depends on a model's name. The checks are exact, with no tolerance, so they hold in
half precision and for fresh random weights, whose layers barely affect the output.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel

from thinkrl.models.attention.interface import (
    AttentionKind,
    UnsupportedLayerError,
    dispatch,
    use_attention,
)
from thinkrl.models.attention.layers import MixingLayers, attention_options
from thinkrl.models.attention.recurrent import RecurrentLayer, StateCache

_WITH_MASKS = "thinkrl_inspection"
_NUM_TOKENS = 3
_STATE_METHODS = {name for name in vars(StateCache) if not name.startswith("_")}
# The tensors that a layer may pass to its attention. The function ignores the positions.
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}


def inspect_layers(model: PreTrainedModel) -> MixingLayers:
    """Return the layers of the model's trunk that mix tokens.

    The first token's embedding is NaN, and each layer that is recognised gives zeros. So a NaN at
    a later token has come through some layer that is not.

    Raises:
        UnsupportedLayerError: A layer does something that the fast path cannot.
    """
    trunk, embeddings, observer = model.base_model, model.get_input_embeddings(), _Observer()
    positions = torch.arange(_NUM_TOKENS, device=model.device)[None]
    with torch.no_grad(), ExitStack() as stack:
        stack.enter_context(use_attention(model.config, observer.attend, _WITH_MASKS))
        stack.enter_context(embeddings.register_forward_hook(_spoil_first_token))
        for module in trunk.modules():
            stack.enter_context(module.register_forward_pre_hook(observer.enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(observer.leave))
        output = trunk(input_ids=positions, position_ids=positions, use_cache=True)
    if output.last_hidden_state[:, 1:].isnan().any():
        raise UnsupportedLayerError(
            "it mixes tokens outside transformers' attention interface and cache"
        )
    recurrent = [_probed(layer, torch.zeros_like(x)) for layer, x in observer.recurrent.values()]
    return MixingLayers(observer.windows, list(dict.fromkeys(observer.kinds)), recurrent)


@dataclass
class _Call:
    """One call of a module, with the calls of its children."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    children: list["_Call"] = field(default_factory=list)
    output: Any = None
    attends: bool = False
    has_states: bool = False


class _Observer:
    def __init__(self) -> None:
        self.windows: dict[nn.Module, int | None] = {}
        self.kinds: list[AttentionKind] = []
        self.recurrent: dict[nn.Module, tuple[RecurrentLayer, Tensor]] = {}
        self._calls: list[_Call] = []
        self._cache: Cache | None = None

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls.append(_Call(module, args, dict(kwargs)))
        for cache in (*args, *kwargs.values()):
            if isinstance(cache, Cache) and self._cache is None:
                self._cache = cache
                for name, function in inspect.getmembers(type(cache), inspect.isfunction):
                    if not name.startswith("_") and name != "update":
                        setattr(cache, name, partial(self._use_cache, name, function, cache))

    def leave(self, _: nn.Module, __: Any, output: Any) -> Tensor | None:
        call = self._calls.pop()
        call.output = output
        if self._calls:
            self._calls[-1].children.append(call)
            self._calls[-1].attends |= call.attends
        if not call.has_states:
            return None
        if call.attends or not isinstance(output, Tensor):
            raise UnsupportedLayerError("a recurrent state is part of its attention")
        self.recurrent[call.module] = _describe(call, self._cache)
        return torch.zeros_like(output)

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **keywords: Any,
    ) -> Tensor:
        for name, option in keywords.items():
            if isinstance(option, Tensor) and name not in _KNOWN_TENSORS:
                raise UnsupportedLayerError(f"its attention takes {name}")
        window = keywords.get("sliding_window")
        if attention_mask is not None:
            # A model may pass on a slice of the mask.
            mask = attention_mask if attention_mask._base is None else attention_mask._base
            if not hasattr(mask, "window"):
                raise UnsupportedLayerError("it builds an attention mask of its own")
            # The plain path follows the mask, and some models say nothing else of their window.
            window = mask.window
        if self.windows.setdefault(module, window) != window:
            raise UnsupportedLayerError("one of its attention modules has several windows")
        options = attention_options(query, window, keywords)
        self.kinds.append(AttentionKind.of(query, key, value, options))
        self._calls[-1].attends = True
        return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def _use_cache(
        self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        call = self._calls[-1]
        if name in _STATE_METHODS:
            call.has_states = True
        elif not isinstance(call.module, PreTrainedModel):
            # Such as the length, in place of the position ids, or an index for sparse attention.
            raise UnsupportedLayerError(f"its layers depend on the cache's {name}")
        return method(*args, **kwargs)


def _mask_with_window(
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    device: torch.device,
    local_size: int | None = None,
    **_: Any,
) -> Tensor:
    """Stand in for transformers' masks with one that tells its window."""
    if local_size is not None and local_size > 1:
        first, query = torch.tensor([0, local_size], device=device)
        # A window reaches back over a multiple of its size, and a chunk does not.
        if not mask_function(first, first, query, query - 1):
            raise UnsupportedLayerError("it attends in chunks")
    mask = torch.ones(1, 1, q_length, kv_length, dtype=torch.bool, device=device)
    mask.window = local_size  # type: ignore[attr-defined]
    return mask


AttentionInterface.register(_WITH_MASKS, dispatch)
AttentionMaskInterface.register(_WITH_MASKS, _mask_with_window)


def _spoil_first_token(_: nn.Module, __: Any, embeddings: Tensor) -> None:
    embeddings[..., 0, :] = torch.nan


def _describe(call: _Call, cache: Cache | None) -> tuple[RecurrentLayer, Tensor]:
    """Return the layer that made a call, and its input."""
    parameters = list(inspect.signature(type(call.module).forward).parameters)[1:]
    arguments = dict(zip(parameters, call.args, strict=False)) | call.kwargs
    hidden = arguments[parameters[0]]
    cache_name = next(name for name, value in arguments.items() if value is cache)
    # Masks and positions describe padded rows. If the layer needs them, the probe will fail.
    others = {n: v if isinstance(v, int | float | str) else None for n, v in arguments.items()}
    names = {child: name for name, child in call.module.named_children()}
    called = [child.module for child in call.children]
    linears = [
        child
        for child in call.children
        if hasattr(child.module, "in_features")
        and child.module in names
        and called.count(child.module) == 1
    ]
    inputs = tuple(names[c.module] for c in linears if c.args and c.args[0] is hidden)
    output = next((names[c.module] for c in linears if c.output is call.output), None)
    return RecurrentLayer(call.module, parameters[0], cache_name, others, inputs, output), hidden


@torch.no_grad()
def _probed(layer: RecurrentLayer, hidden: Tensor) -> RecurrentLayer:
    """Check that the layer reads its states, and find out whether it takes a chunk size."""
    # Mamba's first version, for one, starts afresh whenever it is given several tokens.
    states = layer.run(hidden, {})[1]
    for name, state in states.items():
        output, _ = layer.run(hidden, states | {name: torch.full_like(state, torch.nan)})
        if not output.isnan().any():
            raise UnsupportedLayerError("its recurrent layers cannot go on from a given state")
    # The signature does not tell, as a layer passes its keywords on to its kernels.
    taking = replace(layer, takes_chunk_size=True)
    try:
        taking.run(hidden, {})
    except TypeError:
        return layer
    return taking
