"""Any transformers causal language model as a policy."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.attention.interface import UnsupportedLayerError
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.kernels.divergence import TeacherOutput, token_divergences
from thinkrl.models.kernels.head import LinearHead, LogitTransform
from thinkrl.models.kernels.logprobs import (
    OutputHead,
    find_logit_transform,
    logprobs_from_logits,
    token_logprobs,
)
from thinkrl.models.kernels.truncation import Truncation
from thinkrl.models.patching import dropout_off, overridden
from thinkrl.models.policies.base import Quantity, Scores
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
    _teacher: TeacherOutput | None = None
    _head_inputs: list[Tensor] | None = None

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

    @torch.no_grad()
    def head_inputs(self, batch: Batch) -> Tensor:
        """Return `[N, hidden]`: the states that predict the trained tokens, in row order.

        :meta private:
        """
        with overridden([(self, "_head_inputs", taken := list[Tensor]())]):
            self.score(batch, ())
        if not taken:
            raise InputError(f"The head of {type(self.transformer).__name__} cannot be run apart.")
        return taken[0].to(self.precision)

    def output_head(self, whole: Callable[[Tensor], Tensor]) -> OutputHead:
        """Return what turns those into logits. If it is linear, `whole` is given its weights.

        :meta private:
        """
        head, transform = self.head, self._transform
        if transform is None or type(head) is not nn.Linear:
            return OutputHead(self.transformer, transform, None)
        bias = None if head.bias is None else whole(head.bias)
        weights = LinearHead(whole(head.weight), bias, transform)
        return OutputHead(self.transformer, transform, weights, is_copy=True)

    def score_against(
        self, teacher: TeacherOutput, batch: Batch, want: Sequence[Quantity] = ()
    ) -> Scores:
        """Like `score`, and also give `divergence` and `teacher_kl`.

        :meta private:
        """
        with overridden([(self, "_teacher", teacher)]):
            return self.score(batch, (*want, "divergence", "teacher_kl"))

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
        before = before_trained_tokens(tree.nodes, batch)
        if self._head_inputs is not None:
            self._head_inputs.append(self._head_input(hidden.index_select(0, before)))
            return {}

        def once_each(
            keys: Tensor, read: Callable[[Tensor, Tensor], dict[Quantity, Tensor]]
        ) -> dict[Quantity, Tensor]:
            """Give `read` the states and the numbers of one trained token for each key."""
            distinct, key_of_token = keys.unique(return_inverse=True)
            tokens = torch.empty_like(distinct)
            tokens[key_of_token] = torch.arange(len(keys), device=keys.device)
            own = self.context_parallel.own(tokens)
            scores = read(self._head_input(hidden.index_select(0, before[own])), own)
            return {
                name: self.context_parallel.gather(own, len(tokens)).index_select(0, key_of_token)
                for name, own in scores.items()
            }

        # Rows that agree up to and including a token share its node.
        nodes = tree.nodes[batch["loss_mask"]]
        targets = tree.token_ids[nodes]
        scores = once_each(nodes, lambda states, n: self._read(states, targets[n], batch, want))
        if (teacher := self._teacher) is None:
            return scores
        # A divergence does not depend on the token that was drawn.
        keys = (
            torch.arange(len(before), device=before.device) if teacher.has_own_prompts else before
        )
        return scores | once_each(
            keys,
            lambda states, n: self._compare(
                states, replace(teacher, hidden=teacher.hidden[n]), batch
            ),
        )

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
        if not head_inputs:
            # The head's input was not taken, so the model has made all the logits.
            temperature, truncation = temperature_of(batch), _truncation_of(batch)
            return logprobs_from_logits(outputs, targets, temperature, want, truncation)
        if self._head_inputs is not None:
            self._head_inputs.append(outputs)
        compared = self._compare(outputs, self._teacher, batch) if self._teacher else {}
        return self._read(outputs, targets, batch, want) | compared

    def _compare(
        self, hidden: Tensor, teacher: TeacherOutput, batch: Batch
    ) -> dict[Quantity, Tensor]:
        head = OutputHead.of(self.transformer, self._transform, hidden.device)
        divergence, kl = token_divergences(hidden, head, teacher, temperature_of(batch))
        return {"divergence": divergence, "teacher_kl": kl}

    def _read(
        self, hidden: Tensor, targets: Tensor, batch: Batch, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        """Return each quantity `[N]` from the head's inputs `[N, hidden]`."""
        scores: dict[Quantity, Tensor] = {}
        if "logprobs" in want or "entropy" in want:
            head, temperature = (self.transformer, self._transform), temperature_of(batch)
            scores = token_logprobs(
                *head, hidden, targets, temperature, want, _truncation_of(batch)
            )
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


def _truncation_of(batch: Batch) -> Truncation:
    given = {name: batch[name].unique().tolist() for name in Truncation._fields if name in batch}
    if mixed := [name for name, values in given.items() if len(values) != 1]:
        raise InputError(f"A batch needs one {mixed[0]}, but has {given[mixed[0]]}.")
    return Truncation(**{name: values[0] for name, values in given.items()})
