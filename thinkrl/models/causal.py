"""Any transformers causal language model as a policy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.attention import UnsupportedAttentionError
from thinkrl.models.head import at_least_float32, chunked_logprobs
from thinkrl.models.packing import PrefixTree
from thinkrl.models.policy import Quantity
from thinkrl.models.transformer import (
    TransformerPolicy,
    apply_scalar_head,
    at_trained_tokens,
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

    @property
    def head(self) -> nn.Linear:
        """The output projection."""
        head: nn.Linear = self.transformer.get_output_embeddings()
        return head

    def _score_packed(
        self, batch: Batch, tree: PrefixTree, hidden: Tensor, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        # Rows that agree up to and including a token share its node, which is scored once.
        nodes, node_of_token = at_trained_tokens(tree.nodes, batch).unique(return_inverse=True)
        parents = torch.empty_like(nodes)
        parents[node_of_token] = before_trained_tokens(tree.nodes, batch)
        hidden = hidden.index_select(0, parents)
        scores: dict[Quantity, Tensor] = {}
        if "logprobs" in want or "entropy" in want:
            scores["logprobs"], entropy = chunked_logprobs(
                hidden.to(self.compute_dtype or hidden.dtype),
                self.head,
                tree.token_ids[nodes],
                temperature_of(batch),
                with_entropy="entropy" in want,
            )
            if entropy is not None:
                scores["entropy"] = entropy
        if "values" in want and self.value_head is not None:
            scores["values"] = apply_scalar_head(self.value_head, hidden)
        return {name: values.index_select(0, node_of_token) for name, values in scores.items()}

    def _score_plain(self, batch: Batch, want: Sequence[Quantity]) -> dict[Quantity, Tensor]:
        input_ids, head_inputs = batch["input_ids"], []
        with self.head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            logits = self._plain_outputs(input_ids, batch["attention_mask"])
        logits = at_least_float32(before_trained_tokens(logits, batch))
        logprobs = (logits / temperature_of(batch)).log_softmax(-1)
        targets = at_trained_tokens(input_ids, batch)
        scores: dict[Quantity, Tensor] = {"logprobs": logprobs.gather(1, targets[:, None])[:, 0]}
        if "entropy" in want:
            scores["entropy"] = -(logprobs.exp() * logprobs).sum(-1)
        if "values" in want and self.value_head is not None:
            hidden = before_trained_tokens(head_inputs[0][:, -input_ids.shape[1] :], batch)
            scores["values"] = apply_scalar_head(self.value_head, hidden)
        return scores

    def _plain_outputs(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.model(
            input_ids=input_ids, attention_mask=attention_mask.long(), use_cache=False
        )
        # An adapter's virtual tokens may come first.
        logits: Tensor = output.logits[:, -input_ids.shape[1] :]
        return logits

    def _packed_outputs(self, hidden: Tensor) -> Tensor:
        if type(self.head) is not nn.Linear:
            raise UnsupportedAttentionError("its output head is not a plain linear layer")
        # A cap barely shows in the probe's small logits, and not at all in bfloat16.
        if getattr(self.model.config.get_text_config(), "final_logit_softcapping", None):
            raise UnsupportedAttentionError("its logits are soft-capped")
        return nn.functional.linear(hidden, self.head.weight, self.head.bias)


def temperature_of(batch: Batch) -> float:
    """Return the temperature at which a batch is scored."""
    if "temperature" not in batch:
        return 1.0
    values = batch["temperature"].unique().tolist()
    if len(values) != 1 or values[0] <= 0:
        raise InputError(f"A batch needs one temperature above 0, but has {values}.")
    return float(values[0])
