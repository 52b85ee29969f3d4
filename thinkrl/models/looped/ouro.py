"""Ouro (arXiv 2510.25741): a Llama-like stack of layers that runs several times over."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Cache,
    DynamicCache,
    DynamicLayer,
    GenerationMixin,
    LlamaConfig,
    LlamaForCausalLM,
)
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import (
    GenericForSequenceClassification,
    GradientCheckpointingLayer,
)
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaMLP,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)

from thinkrl.models.config import ExitRule, LoopedConfig
from thinkrl.models.kernels.head import at_least_float32
from thinkrl.models.loading.model_classes import StrictModel
from thinkrl.models.policies.transformer import apply_scalar_head

# transformers renamed this argument within the versions that we support.
_HAS_NEW_NAME = "cache" in inspect.signature(LlamaForCausalLM.forward).parameters
_CACHE = "cache" if _HAS_NEW_NAME else "past_key_values"


class OuroConfig(LlamaConfig):  # type: ignore[misc]
    """Llama's settings, and those of the loop. The defaults are Ouro-1.4B's.

    Attributes:
        total_ut_steps: How many times the layers run.
        early_exit_step: Always exit after this loop, counted from 0.
        early_exit_threshold: Otherwise, if this is below 1, exit after the first loop by which the
            exit distribution adds up to it.
        use_weighted_exit: Otherwise, average the loops' logits under that distribution.
    """

    model_type = "ouro"
    default_theta = 1e6

    vocab_size: int = 49152
    hidden_size: int = 2048
    intermediate_size: int = 5632
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    max_position_embeddings: int = 65536
    total_ut_steps: int = 4
    early_exit_step: int | None = None
    early_exit_threshold: float | None = 1.0
    use_weighted_exit: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        layer_types = set(kwargs.pop("layer_types", None) or ())
        if kwargs.pop("use_sliding_window", False) or layer_types - {"full_attention"}:
            raise ValueError("Ouro runs only with full attention, as its public checkpoints do.")
        # An unused window would still shorten the cache, and the code is not saved with the model.
        for key in ("sliding_window", "max_window_layers", "auto_map"):
            kwargs.pop(key, None)
        if not 1 <= self.depth <= self.total_ut_steps:
            raise ValueError("total_ut_steps must be at least 1, and above any early_exit_step.")
        super().__post_init__(**kwargs)

    @property
    def depth(self) -> int:
        """The loops that run. Those after a fixed exit could change nothing."""
        return self.total_ut_steps if self.early_exit_step is None else self.early_exit_step + 1

    @property
    def exit_rule(self) -> ExitRule:
        """What a token is predicted from. See `LoopedConfig.exit`."""
        if self.early_exit_step is not None:
            return "last"
        # A saturated gate can reach 1 early by rounding, so 1 stands for the last loop.
        if self.early_exit_threshold is not None and self.early_exit_threshold < 1:
            return self.early_exit_threshold
        return "weighted" if self.use_weighted_exit else "last"

    def follow(self, settings: LoopedConfig) -> None:
        """Take on the depth and the exit rule, where `settings` give them."""
        depth, rule = settings.depth or self.depth, settings.exit or self.exit_rule
        self.total_ut_steps, self.early_exit_step = depth, None
        self.early_exit_threshold = 1.0 if isinstance(rule, str) else rule
        self.use_weighted_exit = rule == "weighted"


@dataclass(frozen=True)
class LoopCache:
    """A loop attends only to its own slots of a plain KV cache, so `generate` needs no change."""

    cache: Cache
    first_slot: int

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        """Store a layer's new states, and return all that it has in this loop."""
        return self.cache.update(keys, values, self.first_slot + layer, *args, **kwargs)


def split_by_loop(cache: Cache, num_layers: int, depth: int) -> list[LoopCache]:
    """Return each loop's slots. A new cache has them only for one, and gets the rest here."""
    if len(cache.layers) == num_layers:
        cache.layers += [_duplicate(slot) for _ in range(depth - 1) for slot in cache.layers]
    return [LoopCache(cache, loop * num_layers) for loop in range(depth)]


def _duplicate(slot: Any) -> Any:
    # A dynamic slot never writes in place, and may hold an adapter's prefix, which has a gradient.
    return copy.copy(slot) if isinstance(slot, DynamicLayer) else copy.deepcopy(slot)


def exit_distribution(gate_logits: Tensor) -> Tensor:
    """Return p `[..., loops]`, the chance of exiting at each loop, in float32 or wider.

    With lam the sigmoid of the gate, p_t = lam_t prod_{j<t} (1 - lam_j). The last loop takes what
    is left, so its own gate is unused.
    """
    logits = at_least_float32(gate_logits)[..., :-1]
    log_reached = nn.functional.pad(nn.functional.logsigmoid(-logits).cumsum(-1), (1, 0))
    return (log_reached + nn.functional.pad(nn.functional.logsigmoid(logits), (0, 1))).exp()


class OuroDecoderLayer(GradientCheckpointingLayer):  # type: ignore[misc]
    """Llama's layer, with a second norm on what the attention and the MLP put out."""

    def __init__(self, config: OuroConfig, index: int) -> None:
        super().__init__()
        size, eps = config.hidden_size, config.rms_norm_eps
        self.self_attn = LlamaAttention(config, index)
        self.mlp = LlamaMLP(config)
        self.input_layernorm = LlamaRMSNorm(size, eps)
        self.input_layernorm_2 = LlamaRMSNorm(size, eps)
        self.post_attention_layernorm = LlamaRMSNorm(size, eps)
        self.post_attention_layernorm_2 = LlamaRMSNorm(size, eps)

    def forward(
        self, hidden: Tensor, rope: Any, mask: Any, cache: LoopCache | None, **options: Any
    ) -> Tensor:
        """Return the next `[B, T, hidden]`. `rope` is the rotary embedding's output."""
        attended, _ = self.self_attn(self.input_layernorm(hidden), rope, mask, cache, **options)
        hidden = hidden + self.input_layernorm_2(attended)
        added: Tensor = self.post_attention_layernorm_2(
            self.mlp(self.post_attention_layernorm(hidden))
        )
        return hidden + added


class OuroPreTrainedModel(StrictModel):
    """What Ouro's classes share."""

    config_class = OuroConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["OuroDecoderLayer"]
    # The first keeps the gate from being quantised, and the second from bfloat16.
    _keep_in_fp32_modules = _keep_in_fp32_modules_strict = ("early_exit_gate",)
    _supports_sdpa = _supports_flash_attn = _supports_attention_backend = True


class OuroModel(OuroPreTrainedModel):
    """The trunk: h_t = norm(layers(h_{t-1})), with the same positions and mask in every loop."""

    def __init__(self, config: OuroConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            OuroDecoderLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.early_exit_gate = nn.Linear(config.hidden_size, 1)
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        **options: Any,
    ) -> BaseModelOutputWithPast:
        """Run the loops. The arguments, the cache among them, are those of transformers' Llama.

        Returns:
            As `last_hidden_state`, what the exit rule picks. As `hidden_states`, if they are
            asked for, the embeddings and then the state after each loop.
        """
        config, cache = self.config, options.pop(_CACHE, None)
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            cache = None  # The backward pass would write to it again.
        elif cache is None and (config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache(config=config)
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if position_ids is None:
            start = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(hidden.shape[1], device=hidden.device)[None] + start
        mask = create_causal_mask(config, hidden, attention_mask, cache, position_ids)
        rope = self.rotary_emb(hidden, position_ids)
        caches = [] if cache is None else split_by_loop(cache, len(self.layers), config.depth)
        states = [hidden]
        for loop in range(config.depth):
            own = caches[loop] if caches else None
            for layer in self.layers:
                hidden = layer(hidden, rope, mask, own, position_ids=position_ids, **options)
            hidden = self.norm(hidden)
            states.append(hidden)
        if config.exit_rule != "last":
            hidden = self._exit_early(torch.stack(states[1:], dim=-2))
        return BaseModelOutputWithPast(
            last_hidden_state=hidden,
            hidden_states=tuple(states) if output_hidden_states else None,
            **{_CACHE: cache},
        )

    def exit_probs(self, states: Tensor) -> Tensor:
        """Return the exit distribution `[..., loops]` of states `[..., loops, hidden]`."""
        logits = apply_scalar_head(self.early_exit_gate, states.flatten(0, -2))
        return exit_distribution(logits.view(states.shape[:-1]))

    def _exit_early(self, states: Tensor) -> Tensor:
        """The output head is linear, so a mean of states gives the same mean of logits."""
        weights, rule = self.exit_probs(states).to(states.device), self.config.exit_rule
        if rule != "weighted":
            first = (weights.cumsum(-1)[..., :-1] < rule).sum(-1)
            weights = nn.functional.one_hot(first, states.shape[-2])
        return (states * weights[..., None]).sum(-2).to(states.dtype)


class OuroForCausalLM(OuroPreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """The language model. Its logits, and its loss on `labels`, follow the exit rule."""

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: OuroConfig) -> None:
        super().__init__(config)
        self.model = OuroModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    forward = LlamaForCausalLM.forward


class OuroForSequenceClassification(
    GenericForSequenceClassification,  # type: ignore[misc]
    OuroPreTrainedModel,
):
    """A looped critic or reward model."""


AutoConfig.register(OuroConfig.model_type, OuroConfig, exist_ok=True)
AutoModel.register(OuroConfig, OuroModel, exist_ok=True)
AutoModelForCausalLM.register(OuroConfig, OuroForCausalLM, exist_ok=True)
AutoModelForSequenceClassification.register(
    OuroConfig, OuroForSequenceClassification, exist_ok=True
)
