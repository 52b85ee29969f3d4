"""What the policies that wrap a transformers decoder share: running its trunk on either path."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.models.attention.context_parallel import ContextParallel
from thinkrl.models.attention.fast_path_check import check_paths_agree, exact_length, probe_rows
from thinkrl.models.attention.flash import find_kernel, kernel_name
from thinkrl.models.attention.inspection import inspect_layers
from thinkrl.models.attention.interface import UnsupportedLayerError
from thinkrl.models.attention.layers import MixingLayers, TokenMixing, TreeAttention
from thinkrl.models.attention.packing import PrefixTree, split_as_rectangles, split_as_trees
from thinkrl.models.attention.recurrent import scan_bytes
from thinkrl.models.attention.tree_recurrence import TreeRecurrence
from thinkrl.models.experts.mixture import Mixture
from thinkrl.models.kernels.cpu_linear import faster_linears
from thinkrl.models.kernels.fusing import cheaper_forwards, compilable_blocks, compiled_blocks
from thinkrl.models.kernels.rotary import with_fused_rotary
from thinkrl.models.loading.devices import input_device, is_spread
from thinkrl.models.loading.pretrained_config import Head, context_length
from thinkrl.models.loading.runnable import make_runnable
from thinkrl.models.patching import (
    checkpointable_layers,
    checkpointed_layers,
    dropout_off,
    forwards_replaced,
)
from thinkrl.models.policies.base import (
    BYTES_PER_FEATURE,
    ActivationBytes,
    Policy,
    Quantity,
    Scores,
)
from thinkrl.models.policies.caches import release_caches
from thinkrl.utils.accelerator import accelerator_of
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.logging import WarnOnce
from thinkrl.utils.memory import is_out_of_memory

# Checkpointing costs a third more time, which a pass that is only just too long is not worth.
_MOST_OF_THE_BUDGET = 1.25
# A layer's backward pass holds its activations, and about half as much again in their gradients.
_LAYERS_ALIVE = 1.5
# An adapter also stores its layers' inputs in its own precision.
_WITH_AN_ADAPTER = 1.2


class TransformerPolicy(Policy):
    """Scores sequences with a transformers decoder, always with dropout off.

    The fast path packs the rows as a prefix tree, and runs the head only at trained positions.
    Where that would not be exact, the policy says so once and takes the plain path: the model's
    own forward pass over padded rows. The model is left usable as before.

    Args:
        model: A transformers model, with or without a peft adapter.
        fast_path: False forces the plain path.
        compute_dtype: Run matmuls in this precision, under autocast.
        activation_checkpointing: Recompute activations in the backward pass, to save memory. By
            default, a pass does so if it would not fit, or on the fast path if it is well over an
            algorithm's token budget.
        compile: Run the MLPs and norms through `torch.compile`.

    Attributes:
        obstacle: Why the fast path is off, or None if it is on.
    """

    head_kind: ClassVar[Head]

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        fast_path: bool = True,
        compute_dtype: torch.dtype | None = None,
        activation_checkpointing: bool | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        if activation_checkpointing and not checkpointable_layers(model):
            raise InputError(
                f"{type(model).__name__} has no layers that can be checkpointed. "
                "Turn train.activation_checkpointing off."
            )
        make_runnable(model)
        self.model = model
        self.fast_path = fast_path
        self.compute_dtype = compute_dtype
        self.activation_checkpointing = activation_checkpointing
        self.compiles = compile
        self._warn = WarnOnce()
        self.mixture = Mixture(model)
        self._exact_length = exact_length(model.config)
        # Taken now, as sharding may leave the weights empty.
        self._activation_bytes = self._estimate_activations()
        self.mixing_layers = MixingLayers()
        self.context_parallel = ContextParallel()
        self.obstacle = self._find_obstacle() if fast_path else "it was turned off"
        if fast_path and self.obstacle:
            self._explain_fallback(self.obstacle)
        # The kernels are probed now, so that a faulty one is reported before the run starts.
        self.attention_kernels()
        if compile and not list(compilable_blocks(model)):
            name = type(self.transformer).__name__
            self._warn("compile", f"model.compile has no effect: {name} has no block to compile.")

    @property
    def device(self) -> torch.device:
        """See `Policy.device`. For a model on several devices, it is where the inputs go."""
        return input_device(self.model)

    @property
    def precision(self) -> torch.dtype:
        """The dtype in which matmuls run.

        :meta private:
        """
        dtype: torch.dtype = self.model.dtype
        return dtype if self.compute_dtype in (None, torch.float32) else self.compute_dtype

    @property
    def is_adapted(self) -> bool:
        """Whether the model is wrapped in a peft adapter."""
        return hasattr(self.model, "get_base_model")

    @property
    def transformer(self) -> PreTrainedModel:
        """The model without peft's wrapper. Adapters that sit in its layers still act."""
        return self.model.get_base_model() if self.is_adapted else self.model

    @property
    def num_virtual_tokens(self) -> int:
        """The length of the trained prefix that an adapter puts before every sequence.

        :meta private:
        """
        adapter = self.model.active_peft_config if self.is_adapted else None
        return getattr(adapter, "num_virtual_tokens", 0)

    @property
    def context_length(self) -> int | None:
        length = context_length(self.model.config)
        return None if length is None else length - self.num_virtual_tokens

    @property
    def activation_bytes(self) -> ActivationBytes:
        """See `Policy.activation_bytes`.

        :meta private:
        """
        return self._activation_bytes

    def attention_kernels(self) -> list[str]:
        """Name what computes attention on a GPU.

        :meta private:
        """
        if self.obstacle is not None:
            return [f"transformers' {self.model.config._attn_implementation}"]
        kinds = self.mixing_layers.attention_kinds
        return sorted({kernel_name(find_kernel(self.device, self.precision, k)) for k in kinds})

    def is_fast_for(self, length: int) -> bool:
        """Whether sequences of this length take the fast path.

        :meta private:
        """
        if self.obstacle is None and self._exact_length and length > self._exact_length:
            reason = f"its rotary frequencies change beyond {self._exact_length} tokens"
            self._explain_fallback(reason)
            return False
        return self.obstacle is None

    def require_one_path(self, reason: str) -> None:
        """Take the plain path always, if some lengths would otherwise take it and others not.

        :meta private:
        """
        if self._exact_length:
            self.obstacle = reason

    def divide_passes(self, tensor: int, context: ContextParallel) -> None:
        """Note that `tensor` ranks divide each layer, and have `context` divide the tokens.

        :meta private:
        """
        changes = self._exact_length and "its rotary frequencies depend on the length"
        if context.size > 1 and (reason := self.obstacle or changes):
            raise InputError(
                "train.context_parallel needs the fast path, which this model does not always "
                f"take, because {reason}. Remove the key."
            )
        self.context_parallel = context
        self._activation_bytes = self._activation_bytes.divided(tensor, context.size)

    @contextmanager
    def plain_path(self) -> Iterator[None]:
        """Turn the fast path off for the block.

        :meta private:
        """
        before = self.fast_path, self.obstacle
        self.fast_path, self.obstacle = False, "it was turned off"
        try:
            yield
        finally:
            self.fast_path, self.obstacle = before

    @contextmanager
    def running(self, *, is_sampling: bool = True) -> Iterator[None]:
        """Set the model up for forward passes: dropout, precision, compiling and checkpointing.

        :meta private:
        """
        if torch.is_grad_enabled() and not is_sampling:
            release_caches(self)
        if card := accelerator_of(self.device):
            card.avoid_cudnn_attention()
        with ExitStack() as stack:
            stack.enter_context(dropout_off(self.model))
            stack.enter_context(self._autocast())
            if self.compiles:
                stack.enter_context(compiled_blocks(self.model))
            elif self.fast_path:
                forwards = cheaper_forwards(self.model) | faster_linears(self.model)
                stack.enter_context(forwards_replaced(forwards))
            stack.enter_context(self.mixture.running(self.fast_path, is_sampling))
            if self.activation_checkpointing and torch.is_grad_enabled():
                stack.enter_context(checkpointed_layers(self.model))
            yield

    def hidden_states(self, token_ids: Tensor, positions: Tensor, mixing: TokenMixing) -> Tensor:
        """Return `[N, hidden]` for `[N]` tokens, which see each other as `mixing` says.

        :meta private:
        """
        layers = self.mixing_layers
        rotary = with_fused_rotary(layers.windows) if token_ids.is_cpu else {}
        with layers.using(self.model.config, mixing), forwards_replaced(rotary):
            return self._run_trunk(token_ids, positions)

    def score(self, batch: Batch, want: Sequence[Quantity] = ("logprobs",)) -> Scores:
        batch = Batch.from_mapping(batch).to(self.device)
        with self.running(is_sampling=False):
            if self.is_fast_for(_longest(batch)):
                tree = PrefixTree.build(batch.token_arrays(), self.device)
                per_token = self._score_packed(batch, tree, self._run_tree(batch, tree), want)
            else:
                with (
                    self._within_budget(self._plain_tokens(batch)),
                    self.mixture.scoring(batch, None, ContextParallel()),
                ):
                    per_token = self._score_plain(batch, want)
        if missing := [name for name in want if name not in per_token]:
            raise InputError(f"This {type(self).__name__} gives no {missing[0]}.")
        return Scores({name: _spread_over_batch(per_token[name], batch) for name in want})

    def split(self, batch: Batch, max_tokens: int) -> list[list[int]]:
        """See `Policy.split`. On the fast path, a shared prefix counts once."""
        split = split_as_trees if self.is_fast_for(_longest(batch)) else split_as_rectangles
        return split_rows(batch, split, max_tokens, [1] * batch.num_rows)

    def frozen_copy(self) -> Self:
        """Copy the weights that are trained, and share the rest: under an adapter, nearly all."""
        shared = [self._warn, *(w for w in self.parameters() if not w.requires_grad)]
        return copy.deepcopy(self, {id(item): item for item in shared}).requires_grad_(False)

    def save_pretrained(self, folder: str | Path) -> None:
        """See `Policy.save_pretrained`. Under an adapter, only the adapter is written."""
        # Left to itself, peft would ask the hub whether the embeddings have been resized.
        options = {"save_embedding_layers": False} if self.is_adapted else {}
        self.model.save_pretrained(str(folder), **options)

    @abstractmethod
    def _score_packed(
        self, batch: Batch, tree: PrefixTree, hidden: Tensor, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        """Return each quantity for the trained tokens in row order, from the tree's states."""

    @abstractmethod
    def _score_plain(self, batch: Batch, want: Sequence[Quantity]) -> dict[Quantity, Tensor]:
        """Return the same from the model's own forward pass."""

    def _plain_tokens(self, batch: Batch) -> int:
        """Return how many tokens `_score_plain` runs the model on, with the padding."""
        return batch["input_ids"].numel() + batch.num_rows * self.num_virtual_tokens

    def _plain_outputs(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Return what the probe compares, `[B, T, width]`, by the model's own forward pass."""
        output = self.transformer.base_model(
            input_ids=input_ids, attention_mask=attention_mask.long(), use_cache=False
        )
        hidden: Tensor = output.last_hidden_state
        return hidden

    def _packed_outputs(self, hidden: Tensor) -> Tensor:
        """Return what the probe compares, from the fast path's hidden states."""
        return hidden

    def _estimate_activations(self) -> ActivationBytes:
        """A token visits only a few of the experts, which are stacked."""
        text = self.model.config.get_text_config()
        visits = getattr(text, "num_experts_per_tok", None) or 1
        # bitsandbytes stores a matrix as one column of bytes, and notes its shape.
        base = (w for w in self.parameters() if not (self.is_adapted and w.requires_grad))
        holders = (getattr(weight, "quant_state", None) or weight for weight in base)
        features = sum(
            sum(shape[-2:]) * (visits if len(shape) == 3 else 1)
            for shape in (holder.shape for holder in holders)
            if len(shape) > 1 and text.vocab_size not in shape
        )
        stored = BYTES_PER_FEATURE * features * (_WITH_AN_ADAPTER if self.is_adapted else 1)
        stored += sum(map(scan_bytes, self.model.modules()))
        num_layers = len(checkpointable_layers(self.model))
        embeddings = self.transformer.get_input_embeddings().weight
        inputs = num_layers * embeddings.shape[1] * embeddings.itemsize
        return ActivationBytes(
            int(stored), inputs, int(_LAYERS_ALIVE * stored / max(1, num_layers))
        )

    @contextmanager
    def _within_budget(self, num_tokens: int, most_budgets: float = math.inf) -> Iterator[None]:
        """Checkpoint a pass that would not fit or is over `most_budgets`; offload it if need be."""
        adapter = self.model.active_peft_config if self.is_adapted else None
        # Its prefix is a KV cache, to which a recomputed layer would append once more.
        has_cache = getattr(adapter, "peft_type", None) == "PREFIX_TUNING"
        if not torch.is_grad_enabled() or self.activation_checkpointing is False or has_cache:
            yield
            return
        cost, limit = self.activation_bytes, self._token_budget
        if self._most_on_any_rank is not None:
            num_tokens = self._most_on_any_rank(num_tokens)
        is_too_long = limit and (
            num_tokens > most_budgets * limit or num_tokens * cost.stored > self._room
        )
        with ExitStack() as stack:
            if is_too_long and not self.activation_checkpointing:
                stack.enter_context(checkpointed_layers(self.model))
            is_checkpointed = is_too_long or self.activation_checkpointing
            if is_checkpointed and num_tokens * (cost.checkpoints + cost.layer) > self._room:
                # Inside a layer, checkpointing decides what is saved. So these are the inputs.
                stack.enter_context(torch.autograd.graph.save_on_cpu())
            yield

    def _run_tree(self, batch: Batch, tree: PrefixTree) -> Tensor:
        """Return `[N, hidden]` for the nodes of a batch's tree."""
        context, length = self.context_parallel, len(tree.token_ids)
        # Finding the segments takes a while, and most models have no recurrent layer.
        recurrence = cache(partial(TreeRecurrence, tree))
        mixing = TokenMixing(TreeAttention(tree, self.precision), lambda *x: recurrence()(*x))
        inputs = context.own(tree.token_ids), context.own(tree.positions)
        with (
            self._within_budget(length, _MOST_OF_THE_BUDGET),
            self.mixture.scoring(batch, tree, context),
        ):
            hidden = self.hidden_states(*inputs, context.mixing(mixing, length))
        return context.gather(hidden, length)

    def _run_trunk(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        output = self.transformer.base_model(
            input_ids=token_ids[None], position_ids=positions[None], use_cache=False
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _autocast(self) -> AbstractContextManager[None]:
        if self.compute_dtype in (None, torch.float32):
            return nullcontext()
        return torch.autocast(self.device.type, self.compute_dtype)

    def _find_obstacle(self) -> str | None:
        if self.num_virtual_tokens:
            return "its adapter adds virtual tokens"
        if is_spread(self.model):
            return "a device map has spread its layers"
        try:
            with dropout_off(self.model):
                self._probe()
        except UnsupportedLayerError as error:
            return str(error)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # Whatever a model that we have never seen may raise, the plain path still works.
            return f"it does not run on packed sequences ({first_line(error)})"
        return None

    def _probe(self) -> None:
        with self._autocast():
            self.mixing_layers = inspect_layers(self.transformer)
        # The weights' precision is the finer test, but recurrent layers' GPU kernels may refuse it.
        narrows = bool(self.mixing_layers.recurrent) and self.device.type != "cpu"
        rows = probe_rows(self.model.config).to(self.device)
        tree = PrefixTree.build(rows.tolist(), self.device)
        # In float32 none of a GPU's flash kernels is chosen. Those have a probe of their own.
        mixing = TokenMixing(TreeAttention(tree, torch.float32), TreeRecurrence(tree, min_shared=2))
        with torch.no_grad(), self._autocast() if narrows else nullcontext():
            hidden = self.hidden_states(tree.token_ids, tree.positions, mixing)
            packed = self._packed_outputs(hidden)[tree.nodes]
            plain = self._plain_outputs(rows, torch.ones_like(rows))
            check_paths_agree(packed, plain, self.precision if narrows else self.model.dtype)

    def _explain_fallback(self, reason: str) -> None:
        name = type(self.transformer).__name__
        self._warn("fallback", f"{name} takes the plain path, which is slower, because {reason}.")


def split_rows(
    batch: Batch, split: Callable[..., list[list[int]]], max_tokens: int, copies: Sequence[int]
) -> list[list[int]]:
    """Split the rows, each counted `copies` times. Those of one `unit_ids` value stay together."""
    unit_ids = batch["unit_ids"].tolist() if "unit_ids" in batch else range(batch.num_rows)
    rows_by_unit: dict[int, list[int]] = {}
    for row, unit_id in enumerate(unit_ids):
        rows_by_unit.setdefault(unit_id, []).append(row)
    units, sequences = list(rows_by_unit.values()), batch.token_arrays()
    costs = [[sequences[row] for row in unit for _ in range(copies[row])] for unit in units]
    return [[row for index in part for row in units[index]] for part in split(costs, max_tokens)]


def _spread_over_batch(values: Tensor, batch: Batch) -> Tensor:
    """From `[N, ...]` at the trained tokens to `[B, T, ...]`, with 0 elsewhere."""
    mask = batch["loss_mask"]
    return values.new_zeros(mask.shape + values.shape[1:]).index_put((mask,), values)


def before_trained_tokens(column: Tensor, batch: Batch) -> Tensor:
    """The causal shift, which lives here alone: the output at t - 1 predicts token t."""
    rows, positions = batch["loss_mask"].nonzero(as_tuple=True)
    return column[rows, positions - 1]


def apply_scalar_head(head: nn.Module, hidden: Tensor) -> Tensor:
    """Return `[N]` from `[N, hidden]` in the head's own precision: bfloat16 is too coarse."""
    with torch.autocast(hidden.device.type, enabled=False):
        scalars: Tensor = head(hidden.to(next(head.parameters()).dtype))[:, 0]
    return scalars


def _longest(batch: Batch) -> int:
    return int(max(batch.lengths.tolist(), default=0))
