"""What a policy does for the experts and the routers of its model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.experts.balancing import BalancingLoss, asked_loss, count_choices, is_own_loss
from thinkrl.models.experts.finding import find_experts, find_routers, takes_choices
from thinkrl.models.experts.recording import Notes, recording, token_repeats
from thinkrl.models.experts.tally import Tally
from thinkrl.models.experts.weights import ExpertWeights
from thinkrl.models.loading.outputs import extra_outputs_off
from thinkrl.models.patching import forwards_replaced
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

Repeats = Callable[[tuple[int, ...]], Tensor | None]


class Mixture:
    """The experts and the routers of a model. A dense model has none."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._experts = list(find_experts(model).values())
        self._choosing = list(filter(takes_choices, self._experts))
        self._routers = find_routers(model)
        self._weights = ExpertWeights()
        self._tally: Tally | None = None

    @property
    def is_dense(self) -> bool:
        """Whether no token is routed."""
        return not self._experts and not self._routers

    def balancing_loss(self) -> BalancingLoss | None:
        """Return the loss to train the routers with: the model's own, if its config asks for it."""
        asked = asked_loss(self._model)
        if asked is None or is_own_loss(self._routers):
            return asked
        logger.warning(
            "The config sets output_router_logits and a weight for the routers' balancing loss, "
            f"but {self._model.config.model_type} models do not define the usual one, so none is "
            "added. Watch experts/max_load."
        )
        return None

    @contextmanager
    def running(self, *, fast_path: bool) -> Iterator[None]:
        """Set the experts up for the forward passes in the block.

        Args:
            fast_path: False leaves a router's adapter to peft's own forward pass, which is slower.
        """
        modules = [*self._experts, *(self._routers if fast_path else ())]
        forwards = self._weights.forwards(self._model, modules) if modules else {}
        with extra_outputs_off(self._model), forwards_replaced(forwards), self._keeping({}):
            yield

    @contextmanager
    def scoring(self, batch: Batch, tree: PrefixTree | None) -> Iterator[None]:
        """Enclose the pass that scores `batch`: as `tree`, or without one as padded rows."""
        tally = self._tally
        rows = None if tally is None else tally.claim(batch)
        # One pass uses each weight once, so a copy would only take memory.
        with self._keeping(None):
            if tally is None or rows is None:
                yield
                return
            routers = self._routers if tally.loss or not self._choosing else {}
            with recording(self._choosing, routers) as (choices, logits):
                yield
        repeats_of = cache(partial(token_repeats, batch, tree, rows))
        self._add_load(tally, choices, logits, repeats_of)
        if tally.loss:
            _add_sums(tally, tally.loss, logits, repeats_of)

    @contextmanager
    def tallying(self, tally: Tally) -> Iterator[None]:
        """Add the routing of the batches that are scored in the block to `tally`."""
        before, self._tally = self._tally, tally
        try:
            yield
        finally:
            self._tally = before

    @contextmanager
    def _keeping(self, kept: dict[nn.Module, dict[str, Tensor]] | None) -> Iterator[None]:
        before, self._weights.kept = self._weights.kept, kept
        try:
            yield
        finally:
            self._weights.kept = before

    def _add_load(self, tally: Tally, choices: Notes, logits: Notes, repeats_of: Repeats) -> None:
        """Go by what the experts were given: a bias or a group can overrule a router's logits."""
        for layer, module in enumerate(self._choosing or self._routers):
            if module in choices:
                calls, num_experts = choices[module], int(module.num_experts)  # type: ignore[arg-type]
            elif module in logits and isinstance(top_k := getattr(module, "top_k", None), int):
                calls = [scores.topk(top_k).indices for scores in logits[module]]
                num_experts = logits[module][0].shape[1]
            else:
                continue
            if (repeats := repeats_of(tuple(map(len, calls)))) is not None:
                tally.add_load(layer, count_choices(torch.cat(calls), repeats, num_experts))


def _add_sums(tally: Tally, loss: BalancingLoss, logits: Notes, repeats_of: Repeats) -> None:
    for calls in logits.values():
        if (repeats := repeats_of(tuple(map(len, calls)))) is None:
            raise InputError(
                "A router of this model sees other tokens than a batch's, so its balancing loss "
                "cannot be taken. Set output_router_logits to false in the model's config.json."
            )
        tally.add_sums(*loss.sums(torch.cat(calls), repeats))
