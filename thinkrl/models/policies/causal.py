"""Any transformers causal language model as a policy."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.attention.interface import UnsupportedLayerError
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.kernels.head import LogitTransform
from thinkrl.models.kernels.logprobs import (
    find_logit_transform,
    logprobs_from_logits,
    token_logprobs,
)
from thinkrl.models.patching import dropout_off
from thinkrl.models.policies.base import Quantity
from thinkrl.models.policies.transformer import (
    TransformerPolicy,
    apply_scalar_head,
    before_trained_tokens,
)
from thinkrl.utils.errors import InputError


class CausalPolicy(TransformerPolicy):
    """A causal language model. It gives `logprobs` and `entropy`, and with a value head `values`.

    The arguments are those of `TransformerPolicy`.

    Attributes:
        value_head: An optional critic that reads the states which the output head reads.
    """

    head_kind = "language"

    def __init__(self, model: PreTrainedModel, **options: Any) -> None:
        if not getattr(model.config, "is_causal", True):
            raise InputError(
                f"{type(model).__name__} also attends to later tokens, but a causal model is "
                "needed here. Name one."
            )
        super().__init__(model, **options)
        self.value_head: nn.Module | None = None
        # It runs the model, which a single rank cannot once the weights are sharded.
        _ = self._transform

    @property
    def head(self) -> nn.Linear:
        """The output projection."""
        head: nn.Linear = self.transformer.get_output_embeddings()
        return head

    def logits(self, hidden: Tensor) -> Tensor:
        """Return `[N, vocabulary]` for what `hidden_states` gave.

        :meta private:
        """
        if self._transform is None:
            raise UnsupportedLayerError("it does more to its logits than scale or cap them")
        return self._transform(self.head(self._head_input(hidden)))

    @cached_property
    def _transform(self) -> LogitTransform | None:
        with dropout_off(self.model), self._autocast():
            return find_logit_transform(self.transformer, self.device)

    def _head_input(self, hidden: Tensor) -> Tensor:
        scale = self._transform.input_scale if self._transform else 1
        return hidden if scale == 1 else hidden * scale

    def _score_packed(
        self, batch: Batch, tree: PrefixTree, hidden: Tensor, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        # Rows that agree up to and including a token share its node, which is scored once.
        nodes, node_of_token = tree.nodes[batch["loss_mask"]].unique(return_inverse=True)
        parents = torch.empty_like(nodes)
        parents[node_of_token] = before_trained_tokens(tree.nodes, batch)
        context = self.context_parallel
        hidden = self._head_input(hidden.index_select(0, context.own(parents)))
        scores = self._read(hidden, context.own(tree.token_ids[nodes]), batch, want)
        return {
            name: context.gather(values, len(nodes)).index_select(0, node_of_token)
            for name, values in scores.items()
        }

    def _score_plain(self, batch: Batch, want: Sequence[Quantity]) -> dict[Quantity, Tensor]:
        input_ids, head_inputs = batch["input_ids"], []

        def take_input(_: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
            # Without a known transform, each chunk of logits would take another pass of the model.
            if inputs[0].ndim != 3 or (self._transform is None and self._most_on_any_rank):
                return None
            head_inputs.append(inputs[0])
            return inputs[0][:1, -1:]

        with self.head.register_forward_pre_hook(take_input):
            logits = self._plain_outputs(input_ids, batch["attention_mask"])
        # An adapter's virtual tokens may come first. Under a device map, the head may be elsewhere.
        outputs = (head_inputs[0] if head_inputs else logits)[:, -input_ids.shape[1] :]
        outputs = before_trained_tokens(outputs.to(self.device), batch)
        targets = input_ids[batch["loss_mask"]]
        if head_inputs:
            return self._read(outputs, targets, batch, want)
        # The head's input was not taken, so the model has made all the logits.
        return logprobs_from_logits(outputs, targets, temperature_of(batch), want)

    def _read(
        self, hidden: Tensor, targets: Tensor, batch: Batch, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        """Return each quantity `[N]` from the head's inputs `[N, hidden]`."""
        scores: dict[Quantity, Tensor] = {}
        if "logprobs" in want or "entropy" in want:
            model, temperature = self.transformer, temperature_of(batch)
            scores = token_logprobs(model, self._transform, hidden, targets, temperature, want)
        if "values" in want and self.value_head is not None:
            scores["values"] = apply_scalar_head(self.value_head, hidden)
        return scores

    def _plain_outputs(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.model(
            input_ids=input_ids, attention_mask=attention_mask.long(), use_cache=False
        )
        logits: Tensor = output.logits
        return logits

    def _packed_outputs(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden)


def temperature_of(batch: Batch) -> float:
    """Return the temperature at which a batch is scored."""
    if "temperature" not in batch:
        return 1.0
    values = batch["temperature"].unique().tolist()
    if len(values) != 1 or values[0] <= 0:
        raise InputError(f"A batch needs one temperature above 0, but has {values}.")
    return float(values[0])
