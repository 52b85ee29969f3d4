"""What a policy does for the experts and the routers of its model."""

from contextlib import AbstractContextManager, nullcontext

from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.packing import PrefixTree


class Mixture:
    """The experts and the routers of a model. A dense model has none."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def running(self, *, fast_path: bool) -> AbstractContextManager[None]:
        """Set the experts up for the forward passes in the block."""
        return nullcontext()

    def scoring(self, batch: Batch, tree: PrefixTree | None) -> AbstractContextManager[None]:
        """Enclose the pass that scores `batch`: as `tree`, or without one as padded rows."""
        return nullcontext()
