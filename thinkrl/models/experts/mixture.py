"""What a policy does for its model's experts and routers: running them, and noting the routing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.attention.context_parallel import ContextParallel
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.experts.balancing import BalancingLoss, asked_loss, count_choices, is_own_loss
from thinkrl.models.experts.finding import find_experts, find_routers, takes_choices
from thinkrl.models.experts.recording import recording
from thinkrl.models.experts.replay import RouterReplay
from thinkrl.models.experts.tally import Tally
from thinkrl.models.experts.weights import expert_forwards
from thinkrl.models.loading.runnable import extra_outputs_off
from thinkrl.models.patching import forwards_replaced, overridden
from thinkrl.utils.logging import logger


class Mixture:
    """The experts and the routers of a model. A dense model has none.

    Attributes:
        replay: Once it is turned on, scoring follows the experts that a batch's sampler chose.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._experts = list(find_experts(model).values())
        self._choosing = list(filter(takes_choices, self._experts))
        # Under expert parallelism, a module comes to count only those that its rank holds.
        self._num_experts = {module: getattr(module, "num_experts", 0) for module in self._experts}
        self._routers = find_routers(model)
        self._tally: Tally | None = None
        self.replay = RouterReplay(model)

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
    def running(self, fast_path: bool, is_sampling: bool) -> Iterator[None]:
        """Set the experts up. The plain path leaves a router's adapter to peft, which is slower."""
        modules = [*self._experts, *(self._routers if fast_path else ())]
        # Scoring uses each weight once, so to keep a copy would only take memory.
        forwards = expert_forwards(self._model, modules, keep=is_sampling) if modules else {}
        with extra_outputs_off(self._model), forwards_replaced(forwards):
            yield

    @contextmanager
    def scoring(
        self, batch: Batch, tree: PrefixTree | None, context: ContextParallel
    ) -> Iterator[None]:
        """Enclose the pass that scores `batch`: as `tree`, or without one as padded rows.

        The layers see only the slice of the tree's nodes that `context` gives this rank.
        """
        tally = self._tally
        rows = None if tally is None else tally.claim(batch)
        if tally is None or rows is None:
            with self.replay.scoring(batch, tree, context):
                yield
            return
        routers = self._routers if tally.loss or not self._choosing else {}
        with (
            self.replay.scoring(batch, tree, context) as replayed,
            recording(self._choosing, routers) as notes,
        ):
            yield
        if tree is not None:
            length = len(tree.token_ids)
            notes = {m: [context.gather(c, length) for c in calls] for m, calls in notes.items()}
            replayed = [context.gather(counts, length) for counts in replayed]
        repeats_of = cache(partial(_token_repeats, batch, tree, rows))
        for counts in replayed:
            if (repeats := repeats_of((len(counts),))) is not None:
                tally.replayed = tally.replayed + (counts * repeats[:, None]).sum(0)
        # The load goes by what the experts got: a bias or a group can overrule a router's logits.
        for layer, module in enumerate(self._choosing or self._routers):
            if (calls := notes.get(module)) and module not in routers:
                num_experts = self._num_experts[module]
            elif calls and isinstance(top_k := getattr(module, "top_k", None), int):
                num_experts, calls = calls[0].shape[1], [c.topk(top_k).indices for c in calls]
            else:
                continue
            if (repeats := repeats_of(tuple(map(len, calls)))) is not None:
                tally.add_load(layer, count_choices(torch.cat(calls), repeats, num_experts))
        for module, calls in notes.items():
            if tally.loss and module in routers:
                tally.add_router(tally.loss, torch.cat(calls), repeats_of(tuple(map(len, calls))))

    def tallying(self, tally: Tally) -> AbstractContextManager[None]:
        """Add the routing of the batches that are scored in the block to `tally`."""
        return overridden([(self, "_tally", tally)])


def _token_repeats(
    batch: Batch, tree: PrefixTree | None, rows: Tensor, sizes: Sequence[int]
) -> Tensor | None:
    """Return, for each token that a module has seen, how many of the counting rows hold it.

    `rows` `[B]` says which count, and `sizes` holds the number of tokens in each call of the
    module. None means that those were not the rows' tokens, as in a vision tower.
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
