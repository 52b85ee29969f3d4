"""Any transformers causal language model as a policy."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.attention import (
    Attention,
    TreeAttention,
    UnsupportedAttentionError,
    use_attention,
)
from thinkrl.models.exactness import exact_length, find_obstacle
from thinkrl.models.head import at_least_float32, chunked_logprobs
from thinkrl.models.modes import checkpointable_layers, checkpointed_layers, dropout_off
from thinkrl.models.packing import PrefixTree, split_as_rectangles, split_as_trees
from thinkrl.models.policy import Policy, Quantity, Scores
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce


class CausalPolicy(Policy):
    """Scores sequences with a causal language model, always with dropout off.

    The fast path packs the rows as a prefix tree, and runs the output head in chunks and only at
    trained positions. Where that would not be exact, the policy says so once and takes the plain
    path: the model's own forward pass over padded rows. The model is left usable as before.

    Args:
        model: A transformers model with a language-model head.
        fast_path: False forces the plain path.
        compute_dtype: Run matrix products in this precision, under autocast.
        activation_checkpointing: Recompute activations in the backward pass, to save memory.

    Attributes:
        obstacle: Why the fast path is off, or None if it is on.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        fast_path: bool = True,
        compute_dtype: torch.dtype | None = None,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        if activation_checkpointing and not checkpointable_layers(model):
            raise InputError(
                f"{type(model).__name__} has no layers that can be checkpointed. "
                "Turn train.activation_checkpointing off."
            )
        self.model = model
        self.compute_dtype = compute_dtype
        self.activation_checkpointing = activation_checkpointing
        self._warn = WarnOnce()
        self._exact_length = exact_length(model.config)
        self.obstacle: str | None = "it was turned off"
        if fast_path:
            with dropout_off(model):
                self.obstacle = find_obstacle(model.config, self._probe_packed, self._probe_plain)
            if self.obstacle:
                self._explain_fallback(self.obstacle)

    @property
    def head(self) -> nn.Linear:
        """The output projection."""
        head: nn.Linear = self.model.get_output_embeddings()
        return head

    def is_fast_for(self, length: int) -> bool:
        """Whether sequences of this length take the fast path."""
        if self.obstacle is None and self._exact_length and length > self._exact_length:
            self._explain_fallback(f"its attention changes beyond {self._exact_length} tokens")
            return False
        return self.obstacle is None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set the model up for forward passes: dropout, precision and checkpointing."""
        with ExitStack() as stack:
            stack.enter_context(dropout_off(self.model))
            if self.compute_dtype not in (None, torch.float32):
                stack.enter_context(torch.autocast(self.device.type, self.compute_dtype))
            if self.activation_checkpointing and torch.is_grad_enabled():
                stack.enter_context(checkpointed_layers(self.model))
            yield

    def hidden_states(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Return `[N, hidden]` for `[N]` tokens, which see each other as `attention` says."""
        with use_attention(self.model.config, attention):
            output = self.model.base_model(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def score(self, batch: Batch, want: Sequence[Quantity] = ("logprobs",)) -> Scores:
        """See `Policy.score`."""
        batch = Batch.from_mapping(batch).to(self.device)
        rows, positions = batch["loss_mask"].nonzero(as_tuple=True)
        score = self._score_packed if self.is_fast_for(_longest(batch)) else self._score_plain
        with self.running():
            per_token = score(batch, rows, positions, want)
        shape = batch["input_ids"].shape
        return Scores(
            {
                name: values.new_zeros(shape).index_put((rows, positions), values)
                for name, values in per_token.items()
                if name in want and values is not None
            }
        )

    def split(self, batch: Batch, max_tokens: int) -> list[list[int]]:
        """See `Policy.split`. On the fast path, a shared prefix counts once."""
        unit_ids = batch["unit_ids"].tolist() if "unit_ids" in batch else range(batch.num_rows)
        rows_by_unit: dict[int, list[int]] = {}
        for row, unit_id in enumerate(unit_ids):
            rows_by_unit.setdefault(unit_id, []).append(row)
        units, sequences = list(rows_by_unit.values()), batch.sequences()
        split = split_as_trees if self.is_fast_for(_longest(batch)) else split_as_rectangles
        parts = split([[sequences[row] for row in unit] for unit in units], max_tokens)
        return [[row for index in part for row in units[index]] for part in parts]

    def frozen_copy(self) -> "CausalPolicy":
        """See `Policy.frozen_copy`."""
        return copy.deepcopy(self, {id(self._warn): self._warn}).requires_grad_(False)

    def save(self, folder: Path) -> None:
        """See `Policy.save`."""
        self.model.save_pretrained(folder)

    def _score_packed(
        self, batch: Batch, rows: Tensor, positions: Tensor, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor | None]:
        tree = PrefixTree.build(batch.sequences(), self.device)
        hidden = self.hidden_states(tree.token_ids, tree.positions, TreeAttention(tree))
        # Rows that agree up to and including a token share its node, which is scored once.
        nodes, node_of_token = tree.nodes[rows, positions].unique(return_inverse=True)
        parents = torch.empty_like(nodes)
        parents[node_of_token] = tree.nodes[rows, _predicting(positions)]
        hidden = hidden.index_select(0, parents)
        logprobs, entropy = chunked_logprobs(
            hidden.to(self.compute_dtype or hidden.dtype),
            self.head,
            tree.token_ids[nodes],
            _temperature(batch),
            with_entropy="entropy" in want,
        )
        return {
            "logprobs": logprobs.index_select(0, node_of_token),
            "entropy": None if entropy is None else entropy.index_select(0, node_of_token),
        }

    def _score_plain(
        self, batch: Batch, rows: Tensor, positions: Tensor, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor | None]:
        logits = self._plain_logits(batch["input_ids"], batch["attention_mask"])
        logits = at_least_float32(logits[rows, _predicting(positions)])
        logprobs = (logits / _temperature(batch)).log_softmax(-1)
        return {
            "logprobs": logprobs.gather(1, batch["input_ids"][rows, positions, None])[:, 0],
            "entropy": -(logprobs.exp() * logprobs).sum(-1) if "entropy" in want else None,
        }

    def _plain_logits(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.model(
            input_ids=input_ids, attention_mask=attention_mask.long(), use_cache=False
        )
        logits: Tensor = output.logits
        return logits

    def _probe_plain(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        input_ids = torch.tensor(sequences, device=self.device)
        return self._plain_logits(input_ids, torch.ones_like(input_ids))

    def _probe_packed(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        if type(self.head) is not nn.Linear:
            raise UnsupportedAttentionError("its output head is not a plain linear layer")
        tree = PrefixTree.build(sequences, self.device)
        attention, num_calls = TreeAttention(tree), 0

        def counted(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            nonlocal num_calls
            num_calls += 1
            return attention(query, key, value, scale)

        hidden = self.hidden_states(tree.token_ids, tree.positions, counted)
        if num_calls < getattr(self.model.config.get_text_config(), "num_hidden_layers", 1):
            raise UnsupportedAttentionError("not all its layers use the attention interface")
        return nn.functional.linear(hidden, self.head.weight, self.head.bias)[tree.nodes]

    def _explain_fallback(self, reason: str) -> None:
        name = type(self.model).__name__
        self._warn("fallback", f"{name} takes the plain path, which is slower, because {reason}.")


def _predicting(positions: Tensor) -> Tensor:
    """The causal shift, which lives here alone: the output at t - 1 predicts token t."""
    return positions - 1


def _longest(batch: Batch) -> int:
    return int(max(batch["attention_mask"].sum(1).tolist(), default=0))


def _temperature(batch: Batch) -> float:
    if "temperature" not in batch:
        return 1.0
    values = batch["temperature"].unique().tolist()
    if len(values) != 1 or values[0] <= 0:
        raise InputError(f"A batch needs one temperature above 0, but has {values}.")
    return float(values[0])
