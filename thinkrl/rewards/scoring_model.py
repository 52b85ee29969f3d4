"""What reward models and process reward models share: lazy loading, and logits at given tokens."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.data.records import Message, Trace
from thinkrl.engine.layout import Meshes
from thinkrl.engine.microbatching import DataParallel
from thinkrl.engine.ranks import Ranks
from thinkrl.engine.sharding import Sharding
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.model_classes import classifier_class
from thinkrl.models.loading.quantization import quantization_method
from thinkrl.models.loading.sharded import loading_sharded
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.scalar import ScalarPolicy, is_scalar_decoder
from thinkrl.peft.adapters import adapter_method, load_for_inference


class Encoded(NamedTuple):
    """A text's tokens, and the positions at which its scores are read."""

    token_ids: Sequence[int]
    ends: Sequence[int]


class ScoringModel:
    """A model whose weights load at first use, so that faults in the data are reported first."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self._ranks = DataParallel()

    @cached_property
    def model(self) -> PreTrainedModel:
        """The weights, with the head that they were saved with."""
        return load_for_inference(self.source, self.source.head_kind)

    def shard(self, meshes: Meshes, ranks: Ranks) -> bool:
        """Load a decoder with each rank holding a share, and return whether it is one that can be.

        All ranks must then call `logits` together, with the same texts.
        """
        source, architecture = self.source, self.source.architecture
        settings, kind = source.settings, meshes.world.device_type
        is_placed = settings.device_map or settings.device not in ("auto", kind)
        is_placed = is_placed or source.device.type != kind
        if is_placed or quantization_method(architecture) or adapter_method(source) == "qlora":
            return False
        if source.adapter_dir is not None:
            # The head is the adapter's, and the base's config says nothing of it.
            architecture = copy.deepcopy(architecture)
            architecture.num_labels = 1
        if not is_scalar_decoder(source.skeleton(classifier_class(architecture), architecture)):
            return False
        with loading_sharded(meshes.world):
            Sharding(meshes, source.device).shard(self._policy)
        self._ranks = DataParallel(ranks, in_lockstep=True)
        return True

    def logits(self, texts: Sequence[Encoded], max_tokens: int) -> Tensor:
        """Return `[N]`: a decoder's one output at each of the `ends`, in order."""
        batch = as_batch(texts)
        scores = self._ranks.score(self._policy, batch, max_tokens, ("rewards",))
        return scores.rewards.cpu()[batch["loss_mask"]]

    @cached_property
    def _policy(self) -> ScalarPolicy:
        return ScalarPolicy(self.model)


def open_source(model: str | Path, **settings: Any) -> ModelSource:
    """Open the `model` option of a scorer. `settings` are keys of `ModelConfig`."""
    return ModelSource.open(ModelConfig(name=str(model), **settings), key="its model")


def as_batch(texts: Sequence[Encoded]) -> Batch:
    """Return a batch whose loss mask marks the `ends`."""
    traces = []
    for token_ids, ends in texts:
        marked = set(ends)
        traces.append(Trace(tuple(token_ids), tuple(t in marked for t in range(len(token_ids)))))
    return Batch.from_traces(traces)


def as_text(messages: Sequence[Message]) -> str:
    """Join a conversation's turns, for a model that has no chat template."""
    return "\n\n".join(str(message["content"]) for message in messages)
