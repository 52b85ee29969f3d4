"""From a `model` section to a tokenizer and weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from thinkrl.models.config import ModelConfig
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.tokenizer import find_stop_tokens, load_tokenizer

_CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@dataclass(frozen=True)
class ModelSource:
    """All that is known of a model before its weights load: enough to check the data against."""

    settings: ModelConfig
    architecture: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    device: torch.device
    compute_dtype: torch.dtype

    @classmethod
    def open(cls, settings: ModelConfig) -> "ModelSource":
        """Read the model's config and tokenizer, and choose its device and precision."""
        device = choose_device(settings.device)
        location, options = _locate(settings)
        try:
            architecture = AutoConfig.from_pretrained(location, **options)  # nosec B615
        except (OSError, ValueError) as error:
            raise InputError(
                f"model.name: could not load '{settings.name}' as a folder or a hub model: "
                f"{first_line(error)}"
            ) from error
        tokenizer = load_tokenizer(
            location,
            chat_template=settings.chat_template,
            special_tokens=settings.special_tokens,
            **options,
        )
        return cls(settings, architecture, tokenizer, device, choose_dtype(settings.dtype, device))

    @property
    def context_length(self) -> int | None:
        """The most tokens in one sequence, or None for a model without a limit."""
        text = self.architecture.get_text_config()
        lengths = (getattr(text, key, None) for key in _CONTEXT_LENGTH_KEYS)
        return next((length for length in lengths if length and length > 0), None)

    def load(self, *, trainable: bool) -> PreTrainedModel:
        """Load the weights, in eval mode. Only safetensors files are read: they cannot run code.

        Args:
            trainable: Keep the weights in float32, whatever the precision of the computation.
        """
        location, options = _locate(self.settings)
        try:
            model, report = AutoModelForCausalLM.from_pretrained(  # nosec B615
                location,
                dtype=torch.float32 if trainable else self.compute_dtype,
                use_safetensors=True,
                output_loading_info=True,
                **options,
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"model.name: could not load '{self.settings.name}' as a causal language model "
                f"with safetensors weights: {first_line(error)}"
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"model.name: '{self.settings.name}' lacks {len(missing)} of the model's tensors, "
                f"such as {missing[0]}. They would be random. Name a whole causal language model."
            )
        if len(self.tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(self.tokenizer))
        # Stored with the model, so that it stops at the same tokens wherever it is served.
        configs = [model.generation_config, model.config.get_text_config()]
        stop_tokens = sorted(find_stop_tokens(self.tokenizer, configs))
        model.generation_config.eos_token_id = stop_tokens or None
        return model.to(self.device).eval()


def _locate(settings: ModelConfig) -> tuple[str, dict[str, Any]]:
    options = {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
    folder = Path(settings.name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            inner = folder / "model"
            hint = f"Did you mean {inner}?" if inner.is_dir() else "Name a saved model's folder."
            raise InputError(f"model.name: {folder} holds no config.json. {hint}")
        return str(folder), options
    if settings.name.startswith((".", "/", "~")) or len(folder.parts) > 2:
        raise InputError(f"model.name: there is no folder {folder.absolute()}. Check the path.")
    return settings.name, options


def choose_device(name: str) -> torch.device:
    """Resolve `model.device`."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"model.device: '{name}' is not available ({first_line(error)}). Use auto or cpu."
        ) from error


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `model.dtype`. Most CPUs emulate bfloat16, at a tenth of float32's speed."""
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]
