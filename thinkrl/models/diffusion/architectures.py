"""Dream (arXiv 2508.15487) and LLaDA (arXiv 2502.09992): Qwen2 and Llama without a causal mask."""

from typing import Any, NoReturn

from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen2Config,
    Qwen2ForCausalLM,
    Qwen2Tokenizer,
)
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from thinkrl.models.loading.model_classes import StrictModel
from thinkrl.utils.errors import InputError

_LLADA_KEYS = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "mlp_hidden_size": "intermediate_size",
    "max_sequence_length": "max_position_embeddings",
    "embedding_size": "vocab_size",
    "weight_tying": "tie_word_embeddings",
}
# LLaDA's config can describe other blocks too. These values make it Llama's.
_LLADA_BLOCK = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    "alibi": False,
    "include_bias": False,
    "input_emb_norm": False,
    "scale_logits": False,
}
_LLADA_TENSORS = {"wte": "model.embed_tokens", "ln_f": "model.norm", "ff_out": "lm_head"} | {
    rf"blocks\.(\d+)\.{public}": rf"model.layers.\1.{own}"
    for public, own in {
        "attn_norm": "input_layernorm",
        "q_proj": "self_attn.q_proj",
        "k_proj": "self_attn.k_proj",
        "v_proj": "self_attn.v_proj",
        "attn_out": "self_attn.o_proj",
        "ff_norm": "post_attention_layernorm",
        "ff_proj": "mlp.gate_proj",
        "up_proj": "mlp.up_proj",
        "ff_out": "mlp.down_proj",
    }.items()
}


class DreamConfig(Qwen2Config):  # type: ignore[misc]
    """Qwen2's config, and more.

    Attributes:
        mask_token_id: The token that stands for one that is not written yet.
        rank_margin: The gap within which the rank head's values tie; None for no such head.
    """

    model_type = "Dream"
    is_causal: bool = False
    mask_token_id: int | None = None
    rank_margin: float | None = None

    def __post_init__(self, **others: Any) -> None:
        others.pop("auto_map", None)  # It names code that is not saved with the model.
        super().__post_init__(**others)

    def to_dict(self) -> dict[str, Any]:
        """Also write `rope_theta`, for which Dream's own code would silently take a default."""
        return {**super().to_dict(), "rope_theta": self.rope_parameters["rope_theta"]}


class LLaDAConfig(LlamaConfig):  # type: ignore[misc]
    """Llama's config, which also reads and writes LLaDA's keys. It adds what `DreamConfig` does."""

    model_type = "llada"
    is_causal: bool = False
    mask_token_id: int | None = None
    rank_margin: float | None = None

    def __post_init__(self, **others: Any) -> None:
        others.pop("auto_map", None)  # As for Dream.
        for key, value in _LLADA_BLOCK.items():
            if others.get(key, value) != value:
                raise InputError(f"its {key} is {others[key]!r}, but LLaDA's is {value!r}.")
        for public, own in _LLADA_KEYS.items():
            if (given := others.pop(public, None)) is not None:
                setattr(self, own, given)
        super().__post_init__(**others)

    def to_dict(self) -> dict[str, Any]:
        """Also write the keys that LLaDA's own code reads."""
        public = {key: getattr(self, own) for key, own in _LLADA_KEYS.items()}
        rope_theta = self.rope_parameters["rope_theta"]
        return {**super().to_dict(), **_LLADA_BLOCK, **public, "rope_theta": rope_theta}

    def to_diff_dict(self) -> dict[str, Any]:
        """Leave out of `config.json` what LLaDA's own config derives, and refuses to be given."""
        derived = ("hidden_size", "num_hidden_layers", "num_attention_heads")
        return {key: value for key, value in super().to_diff_dict().items() if key not in derived}


class MaskedDiffusionModel(StrictModel):
    """What turns a causal model, which comes after it among a class's bases, into a denoiser.

    Attributes:
        shift: The output at t - shift predicts token t. As in the public code, `forward` does not
            undo it.
        rank_head: If the config has a `rank_margin`, a layer that gives deeper code larger values.
    """

    shift: int
    # The first keeps the head from being quantised, and the second from bfloat16.
    _keep_in_fp32_modules = _keep_in_fp32_modules_strict = ("rank_head",)

    def __init__(self, config: DreamConfig | LLaDAConfig) -> None:
        super().__init__(config)
        # The public pad token is EOS, which fills much of a canvas. Its embedding must learn too.
        self.get_input_embeddings().padding_idx = None
        if config.rank_margin is not None:
            self.add_rank_head(config.rank_margin)

    def add_rank_head(self, margin: float) -> None:
        """Set the margin, and add a head that ranks all tokens alike unless there is one."""
        self.config.rank_margin = margin
        if not hasattr(self, "rank_head"):
            self.rank_head = nn.Linear(self.config.hidden_size, 1, bias=False, device=self.device)
            nn.init.zeros_(self.rank_head.weight)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Return logits `[B, T, vocabulary]`. Padding takes up no position, wherever it is."""
        if options.get("labels") is not None:
            raise InputError("labels would give a causal model's loss. Train with thinkrl's sft.")
        if position_ids is None and attention_mask is not None and attention_mask.ndim == 2:
            position_ids = (attention_mask.long().cumsum(1) - 1).clamp(min=0)
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
        return super().forward(input_ids=input_ids, **inputs, **options | {"use_cache": False})

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse: decoding from left to right would give nonsense."""
        raise InputError(
            f"{type(self).__name__} is a diffusion model, which cannot write from left to right. "
            "Use thinkrl generate, or thinkrl.sampling.DenoisingSampler."
        )


class DreamModel(MaskedDiffusionModel, Qwen2ForCausalLM):  # type: ignore[misc]
    """Dream, and DiffuCoder. They began as causal models, and kept those models' shift."""

    config_class = DreamConfig
    shift = 1


class LLaDAModelLM(MaskedDiffusionModel, LlamaForCausalLM):  # type: ignore[misc]
    """LLaDA. Its modules have Llama's names, and its files the public ones."""

    config_class = LLaDAConfig
    shift = 0


class DreamTokenizer(Qwen2Tokenizer):  # type: ignore[misc]
    """Qwen2's tokenizer, under the name that Dream's files ask for."""

    def save_pretrained(self, *args: Any, **options: Any) -> Any:
        """Write the tokenizer, without the name of the code that it came with."""
        self.init_kwargs.pop("auto_map", None)
        return super().save_pretrained(*args, **options)


for _model in (DreamModel, LLaDAModelLM):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModel.register(_model.config_class, _model, exist_ok=True)
    AutoModelForCausalLM.register(_model.config_class, _model, exist_ok=True)
AutoTokenizer.register(DreamConfig, DreamTokenizer, exist_ok=True)
register_checkpoint_conversion_mapping(
    LLaDAConfig.model_type,
    [
        WeightRenaming(rf"^model\.transformer\.{public}\.", f"{own}.")
        for public, own in _LLADA_TENSORS.items()
    ],
)
