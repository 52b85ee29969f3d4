"""A masked diffusion model as a policy."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from thinkrl.data.batch import Batch
from thinkrl.models.attention.packing import split_as_rectangles
from thinkrl.models.diffusion.config import DiffusionConfig, MaskingConfig
from thinkrl.models.diffusion.estimators import with_estimator_masks
from thinkrl.models.diffusion.masking import code_depths, mask_completions, with_rank_columns
from thinkrl.models.kernels.head import UNCHANGED
from thinkrl.models.kernels.logprobs import token_logprobs
from thinkrl.models.policies.base import Quantity, Scores
from thinkrl.models.policies.causal import temperature_of
from thinkrl.models.policies.transformer import TransformerPolicy, apply_scalar_head, split_rows
from thinkrl.utils.errors import InputError
from thinkrl.utils.seeding import derive_seed

_DEFAULT_RANK_MARGIN = 1e-4


class DiffusionPolicy(TransformerPolicy):
    """Gives estimates of `logprobs` and `entropy`, and with a rank head `ranks`.

    `prepare` fixes the masks of each row's passes, and a token's estimate is the weighted sum of
    its log-probs in them. Every token sees the whole row, so no prefix can be shared: all the
    passes run as one padded batch. The head runs only at scored tokens.

    Args:
        model: Dream or LLaDA, with or without a peft adapter.
        settings: The estimator.
        tokenizer: Needed only to find the depths of code.
        fast_path: False keeps the model's own forward passes for its norms and MLPs.
        **options: The other arguments of `TransformerPolicy`.
    """

    head_kind = "language"

    def __init__(
        self,
        model: PreTrainedModel,
        settings: DiffusionConfig | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        *,
        fast_path: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(model, fast_path=False, **options)
        if model.config.mask_token_id is None:
            raise InputError("A diffusion model's config needs a mask_token_id. Set it.")
        self.fast_path, self.obstacle = fast_path, "its tokens also see those after them"
        self.settings = settings or DiffusionConfig()
        self.tokenizer = tokenizer

    @property
    def head(self) -> nn.Linear:
        """The output projection."""
        head: nn.Linear = self.transformer.get_output_embeddings()
        return head

    @property
    def mask_token(self) -> int:
        """The id that stands for a token that is not written yet."""
        return int(self.model.config.mask_token_id)

    @property
    def end_tokens(self) -> list[int]:
        """The ids that end a completion. The first is the one that fills the canvas after it."""
        configs = (self.model.config, self.model.generation_config)
        declared = (config.eos_token_id for config in configs if config.eos_token_id is not None)
        return [token for ids in declared for token in (ids if isinstance(ids, list) else [ids])]

    def prepare(self, batch: Batch, seed: int) -> Batch:
        """Add `noise_seeds` `[B]`, and `masks` and `mask_weights` `[B, T, passes]`, if absent."""
        if "noise_seeds" not in batch:
            for name in sorted({"old_logprobs", "ref_logprobs"} & batch.keys()):
                raise InputError(
                    f"The batch's {name} can be compared only under the masks that gave them. "
                    "Score what policy.prepare returns, and pass its columns on."
                )
            seeds = [derive_seed(seed, row) for row in range(batch.num_rows)]
            batch = batch.with_columns(noise_seeds=batch["input_ids"].new_tensor(seeds))
        return batch if "masks" in batch else with_estimator_masks(batch, self.settings)

    def score(self, batch: Batch, want: Sequence[Quantity] = ("logprobs",)) -> Scores:
        """See `Policy.score`. `ranks` are `[B, T, passes]`, and 0 where a pass scores nothing."""
        return super().score(self._with_masks(Batch.from_mapping(batch)), want)

    def split(self, batch: Batch, max_tokens: int) -> list[list[int]]:
        """See `Policy.split`. A row counts once for each of its passes."""
        num_passes = _num_passes(self._with_masks(batch)).tolist()
        return split_rows(batch, split_as_rectangles, max_tokens, num_passes)

    def set_up_masking(self, masking: MaskingConfig) -> None:
        """Add any missing rank head, set its margin, and freeze the rest if it is trained alone.

        :meta private:
        """
        if not masking.rank_head:
            return
        model = self.transformer
        margin = masking.rank_margin or model.config.rank_margin or _DEFAULT_RANK_MARGIN
        if self.is_adapted and margin != model.config.rank_margin:
            raise InputError(
                "algorithm.masking.rank_head: an adapter cannot store a new head or margin. Train "
                "the head alone without peft first, and start from that model."
            )
        model.add_rank_head(margin)
        if masking.rank_head == "alone":
            for weight in set(model.parameters()) - set(model.rank_head.parameters()):
                weight.requires_grad_(False)

    def mask_completions(self, batch: Batch, masking: MaskingConfig) -> Batch:
        """Mask parts of the completions for SFT, and fix the `loss_weights`.

        :meta private:
        """
        if masking.needs_depths:
            if self.tokenizer is None:
                raise InputError(
                    "Code is parsed as text. Pass DiffusionPolicy(model, tokenizer=...)."
                )
            depths = code_depths(batch, self.tokenizer, masking.language, self.end_tokens)
            batch = batch.with_columns(depths=depths)
        batch = mask_completions(batch, masking, self.end_tokens, self.context_length)
        margin = self.model.config.rank_margin
        return with_rank_columns(batch, margin) if masking.rank_head else batch

    def predicting_states(self, input_ids: Tensor, attention_mask: Tensor, at: Tensor) -> Tensor:
        """Return the states `[N, hidden]` that predict the tokens where `at` is true.

        All three arguments are `[B, T]`, and padded on the right. Dream's shift lives here alone.

        :meta private:
        """
        rows, positions = at.nonzero(as_tuple=True)
        hidden = self._plain_outputs(input_ids, attention_mask)
        return hidden[rows, (positions - self.transformer.shift).clamp(min=0)]

    def ranks(self, hidden: Tensor) -> Tensor:
        """Return the rank head's values `[N]` for `predicting_states`.

        :meta private:
        """
        if not hasattr(self.transformer, "rank_head"):
            raise InputError("The model has no rank head. Train one: algorithm.masking.rank_head.")
        return apply_scalar_head(self.transformer.rank_head, hidden)

    def _with_masks(self, batch: Batch) -> Batch:
        """Give an unprepared row masks that depend on its tokens alone."""
        if "noise_seeds" not in batch:
            seeds = [derive_seed(*sequence) for sequence in batch.sequences()]
            batch = batch.with_columns(noise_seeds=batch["input_ids"].new_tensor(seeds))
        return self.prepare(batch, seed=0)

    def _plain_tokens(self, batch: Batch) -> int:
        return int(_num_passes(batch).sum()) * batch["input_ids"].shape[1]

    def _score_plain(self, batch: Batch, want: Sequence[Quantity]) -> dict[Quantity, Tensor]:
        scored = _scored(batch)
        is_run = scored.any(1)
        # Sharded ranks must all run the model, even for rows with nothing to score.
        is_run[0, 0] |= ~is_run.any()
        rows, passes = is_run.nonzero(as_tuple=True)
        noisy = batch["input_ids"][rows].masked_fill(
            batch["masks"][rows, :, passes], self.mask_token
        )
        scored = scored[rows, :, passes]
        hidden = self.predicting_states(noisy, batch["attention_mask"][rows], scored)
        copies, positions = scored.nonzero(as_tuple=True)
        place = rows[copies], positions, passes[copies]

        def by_pass(values: Tensor) -> Tensor:
            return values.new_zeros(batch["masks"].shape).index_put(place, values)

        scores: dict[Quantity, Tensor] = {}
        if "logprobs" in want or "entropy" in want:
            targets, temperature = batch["input_ids"][place[:2]], temperature_of(batch)
            read = token_logprobs(self.transformer, UNCHANGED, hidden, targets, temperature, want)
            for name, values in read.items():
                scores[name] = by_pass(values * batch["mask_weights"][place]).sum(2)
        if "ranks" in want:
            scores["ranks"] = by_pass(self.ranks(hidden))
        return {name: values[batch["loss_mask"]] for name, values in scores.items()}

    def _score_packed(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"A diffusion model is never packed: {self.obstacle}.")


def _num_passes(batch: Batch) -> Tensor:
    """Return `[B]`: how often the model runs on each row."""
    return _scored(batch).any(1).sum(1).clamp(min=1)


def _scored(batch: Batch) -> Tensor:
    """Return `[B, T, passes]`: whether a pass scores a token."""
    return (batch["mask_weights"] != 0) & batch["loss_mask"][..., None]
