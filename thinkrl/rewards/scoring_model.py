"""What reward models and process reward models share: lazy loading, and logits at given tokens."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.data.records import Message, Trace
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.scalar import ScalarPolicy
from thinkrl.peft.adapters import load_for_inference


class Encoded(NamedTuple):
    """A text's tokens, and the positions at which its scores are read."""

    token_ids: Sequence[int]
    ends: Sequence[int]


class ScoringModel:
    """A model whose weights load at first use, so that faults in the data are reported first."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source

    @cached_property
    def model(self) -> PreTrainedModel:
        """The weights, with the head that they were saved with."""
        return load_for_inference(self.source, self.source.head_kind)

    def logits(self, texts: Sequence[Encoded], max_tokens: int) -> Tensor:
        """Return `[N]`: a decoder's one output at each of the `ends`, in order."""
        batch = as_batch(texts)
        scores = self._policy.score_in_parts(batch, max_tokens, ("rewards",))
        return scores.rewards[batch["loss_mask"]]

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
