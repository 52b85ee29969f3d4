"""Router replay (R3, arXiv 2510.11370): sending tokens to the experts that their sampler chose.

Rounding can flip a router's top-k, which moves a log-prob far more than the rounding itself did.
Only that choice is replaced. The router's own code goes on to weigh the experts by its logits, and
so keeps its gradient.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from thinkrl.data.batch import Batch
from thinkrl.models.attention.context_parallel import ContextParallel
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.experts.finding import RoutedLayer, find_routed_layers
from thinkrl.models.experts.recording import Notes, recording
from thinkrl.models.patching import forwards_replaced
from thinkrl.utils.logging import logger

ROUTED_EXPERTS = "routed_experts"
"""The `[B, T, layers, k]` column of the sampler's choices."""

# By layer, the `[N, k]` experts that its router would have chosen, and those that it was given.
_Answers = dict[int, tuple[Tensor, Tensor]]


class RouterReplay:
    """Takes a model's choices of experts from a sampler, and imposes them when it scores.

    Attributes:
        layers: Those with experts, in the order of `Trace.routed_experts`.
        is_on: Whether samplers report their choices, and scoring follows them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.layers = find_routed_layers(model)
        self.is_on = False
        self._is_verified = self._has_warned = False

    def turn_on(self) -> None:
        """Replay from now on, if the model has experts. A frozen copy must be made before."""
        self.is_on = bool(self.layers)

    @property
    def dtype(self) -> type[np.signedinteger]:
        """The narrowest type for the experts' numbers. A step can hold billions of them."""
        return np.int8 if all(layer.num_experts <= 128 for layer in self.layers) else np.int16

    @contextmanager
    def noting(self, num_tokens: int) -> Iterator[list[Tensor]]:
        """Yield a list that gets the `[N, layers, k]` choices of the pass in the block.

        It stays empty unless each layer has routed each token once, which loops do not.
        """
        choices: list[Tensor] = []
        with recording([layer.experts for layer in self.layers], {}) as notes:
            yield choices
        calls = [notes.get(layer.experts, []) for layer in self.layers]
        shapes = {own[0].shape if len(own) == 1 else None for own in calls}
        if len(shapes) == 1 and (shape := shapes.pop()) and shape[0] == num_tokens:
            choices.append(torch.stack([own[0] for own in calls], 1).short())
        else:
            self._say_once("its layers do not each route every token once, to equally many experts")

    def from_server(
        self, reported: NDArray[np.integer], num_hidden_layers: int, length: int
    ) -> NDArray[np.signedinteger] | None:
        """Return a server's `[tokens, layers, k]` as a trace of `length` tokens holds them.

        Its layers are all of the model's, dense ones included, or only those with experts.
        """
        if reported.shape[1] == num_hidden_layers != len(self.layers):
            reported = reported.take([layer.number for layer in self.layers], axis=1)
        reported = reported[: length - 1]
        fits = reported.shape[:2] == (length - 1, len(self.layers))
        if not fits or reported.max() >= max(layer.num_experts for layer in self.layers):
            self._say_once("what the server reports does not fit its layers and experts")
            return None
        experts = np.empty((length, *reported.shape[1:]), self.dtype)
        experts[:-1], experts[-1] = reported, -1
        return experts

    @contextmanager
    def scoring(
        self, batch: Batch, tree: PrefixTree | None, context: ContextParallel
    ) -> Iterator[list[Tensor]]:
        """Replay a batch's choices in the block. `Mixture.scoring` describes the arguments.

        Yields:
            A list that then gets `[N, 2]` for this rank's tokens, if any layer was replayed: in how
            many layers the router would have chosen otherwise, and how many were replayed.
        """
        counts: list[Tensor] = []
        if not self.is_on or ROUTED_EXPERTS not in batch:
            yield counts
            return
        choices = _choices_of_tokens(batch, tree, context)
        open_answers: list[_Answers] = [{}]
        forwards = {
            router: partial(_route, router.forward, layer, choices[:, index], index, open_answers)
            for index, layer in enumerate(self.layers)
            if (router := layer.router) is not None
        }
        watched = [] if self._is_verified else [layer.experts for layer in self.layers]
        try:
            with forwards_replaced(dict(forwards)), recording(watched, {}) as notes:
                yield counts
        finally:
            # A checkpointed layer runs again in the backward pass, and must not count again.
            answers = open_answers.pop()
        if missed := len(self.layers) - len(answers):
            self._say_once(
                f"{missed} of its {len(self.layers)} routers take no top-k of a pass's tokens"
            )
        if not answers:
            return
        if not self._is_verified:
            self._verify(answers, notes, len(choices if tree is None else tree.token_ids), context)
        if self.is_on:
            differs = [(a.sort().values != b.sort().values).any(1) for a, b in answers.values()]
            is_replayed = choices[:, list(answers), 0] >= 0
            counts.append(torch.stack([torch.stack(differs).sum(0), is_replayed.sum(1)], 1))

    def _verify(
        self, answers: _Answers, notes: Notes, num_tokens: int, context: ContextParallel
    ) -> None:
        """See that the experts got what the top-k returned. It waits for the device, so once."""
        arrived = []
        for index, (_, given) in answers.items():
            got = torch.cat(notes.get(self.layers[index].experts) or [given[:0]])
            if got.shape != given.shape:
                got = torch.full_like(given, -1)
            arrived.append((got.sort().values == given.sort().values).all(1))
        # Ranks that share a pass must come to the same verdict.
        self._is_verified = bool(context.gather(torch.stack(arrived, 1).int(), num_tokens).all())
        if not self._is_verified:
            self.is_on = False
            self._say_once("its experts do not get the choice of their router's top-k")

    def _say_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Router replay does not fully work with this model: {reason}. Training goes on, "
                "and there the trainer chooses the experts itself."
            )


def _choices_of_tokens(batch: Batch, tree: PrefixTree | None, context: ContextParallel) -> Tensor:
    """Return `[N, layers, k]` for the tokens that the layers see.

    A node that several rows share is computed once, and follows the first that has a choice for it.
    """
    column = batch[ROUTED_EXPERTS]
    if tree is None:
        return column.flatten(0, 1)
    width, none = tree.nodes.shape[1], tree.nodes.numel()
    has_choice = (column[:, :width, 0, 0] >= 0) & batch["attention_mask"][:, :width].bool()
    places = torch.arange(none, device=column.device).masked_fill(~has_choice.flatten(), none)
    first = torch.full_like(tree.token_ids, none)
    first = first.scatter_reduce(0, tree.nodes.flatten(), places, "amin")
    first, is_found = context.own(first % none), context.own((first < none).int())
    return column[first // width, first % width].masked_fill(is_found[:, None, None] == 0, -1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _route(
    forward: Callable[..., Any],
    layer: RoutedLayer,
    choices: Tensor,
    index: int,
    open_answers: list[_Answers],
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    with _GivenTopK(choices, layer.num_experts) as mode:
        output = forward(*args, **kw)
    if open_answers and mode.answer is not None:
        open_answers[0][index] = mode.answer
    return output


class _GivenTopK(TorchFunctionMode):
    """Answers a top-k over the experts with `choices` `[N, k]`, wherever those are not -1.

    A top-k over groups of experts, or within one, has another shape, and is left alone.
    """

    def __init__(self, choices: Tensor, num_experts: int) -> None:
        super().__init__()
        self._choices, self._num_experts = choices, num_experts
        self._masked: list[tuple[Tensor, Tensor]] = []
        self.answer: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if args and function in (torch.masked_fill, Tensor.masked_fill):
            self._masked.append((result, args[0]))
        elif args and function in (torch.topk, Tensor.topk):
            scores, own = args[0], result.indices.flatten(0, -2)
            if scores.shape[-1] >= self._num_experts and own.shape == self._choices.shape:
                given = torch.where(self._choices < 0, own, self._choices)
                self.answer, indices = (own, given), given.view_as(result.indices)
                # The sampler's expert may be in a group that the trainer has masked out.
                scores = next((plain for masked, plain in self._masked if masked is scores), scores)
                return torch.return_types.topk((scores.gather(-1, indices), indices))
        return result
