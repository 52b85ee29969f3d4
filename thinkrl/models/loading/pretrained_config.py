"""Finding a model, and reading its config and its tokenizer."""

import json
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from thinkrl.data.processor import Processor
from thinkrl.models.config import ModelConfig
from thinkrl.models.loading import scratch
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.tokenizer import load_tokenizer

ADAPTER_CONFIG = "adapter_config.json"
_CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")

Head = Literal["language", "scalar", "classifier"]
"""What sits on the trunk: the language-model head, one score (new if the checkpoint has none),
or the checkpoint's own classification head."""

stand_in_weights: ContextVar[Callable[[nn.Module], dict[str, Tensor]] | None] = ContextVar(
    "stand_in_weights", default=None
)
"""While it is set, no checkpoint is read: it gives the tensors for a model on the meta device."""


@dataclass(frozen=True)
class ModelInfo:
    """The part of a `ModelSource` that a family reads. That class describes the fields."""

    settings: ModelConfig
    key: str
    location: str
    adapter_dir: Path | None
    architecture: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    processor: Processor | None = None


def read_model(settings: ModelConfig, key: str) -> ModelInfo:
    """Read a saved model, or describe a new one. `key` is the config key that named it."""
    return (_read_saved if settings.from_scratch is None else _read_new)(settings, key)


def context_length(architecture: PreTrainedConfig) -> int | None:
    """Return the most tokens in one sequence, or None for a model without a limit."""
    text = architecture.get_text_config()
    lengths = (getattr(text, key, None) for key in _CONTEXT_LENGTH_KEYS)
    return next((length for length in lengths if length and length > 0), None)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Return the config of a saved peft adapter."""
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{folder / ADAPTER_CONFIG} is damaged: {error}") from error


def hub_options(settings: ModelConfig) -> dict[str, Any]:
    """Return the arguments that every `from_pretrained` of this model takes."""
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


def _read_saved(settings: ModelConfig, key: str) -> ModelInfo:
    if settings.name == scratch.CHARACTERS:
        raise InputError(f"{key}: {settings.name} is only a tokenizer. Set model.from_scratch.")
    location = tokenizer_location = _locate(settings.name, key)
    adapter_dir = Path(location) if Path(location, ADAPTER_CONFIG).is_file() else None
    if adapter_dir is not None:
        saved = read_adapter_config(adapter_dir)
        base, revision = saved.get("base_model_name_or_path"), saved.get("revision")
        settings = settings.model_copy(update={"revision": settings.revision or revision})
        location = _locate(base or "./", f"{key}: the base of the adapter {adapter_dir}")
        if not (adapter_dir / "tokenizer_config.json").is_file():
            tokenizer_location = location
    try:
        architecture = AutoConfig.from_pretrained(location, **hub_options(settings))  # nosec B615
    except (OSError, ValueError) as error:
        raise InputError(
            f"{key}: could not load '{location}' as a folder or a hub model: {first_line(error)}"
        ) from error
    try:
        tokenizer = _tokenizer(tokenizer_location, settings)
    except InputError:
        # Sizes follow from the config alone.
        if stand_in_weights.get() is None:
            raise
        tokenizer = _tokenizer(scratch.CHARACTERS, settings)
    return ModelInfo(settings, key, location, adapter_dir, architecture, tokenizer)


def _read_new(settings: ModelConfig, key: str) -> ModelInfo:
    location = os.path.expanduser(settings.name)
    # A config may have inherited the key, which would silently discard a trained model.
    if any(Path(location).glob("*.safetensors")):
        raise InputError(
            f"model.from_scratch would discard the weights in {location}. To use them, set "
            "model.from_scratch=null; otherwise name a folder that holds only the tokenizer."
        )
    tokenizer = _tokenizer(location, settings)
    architecture = scratch.new_architecture(
        settings.from_scratch or {}, tokenizer, takes_images=settings.vision is not None
    )
    return ModelInfo(settings, key, location, None, architecture, tokenizer)


def _tokenizer(location: str, settings: ModelConfig) -> PreTrainedTokenizerBase:
    if settings.tokenizer is not None:
        own = settings.model_copy(update={"tokenizer": None, "revision": None})
        return _tokenizer(os.path.expanduser(settings.tokenizer), own)
    if location == scratch.CHARACTERS:
        with TemporaryDirectory() as folder:
            scratch.character_tokenizer().save_pretrained(folder)
            return _tokenizer(folder, settings)
    return load_tokenizer(
        location,
        chat_template=settings.chat_template,
        special_tokens=settings.special_tokens,
        **hub_options(settings),
    )


def _locate(name: str, key: str) -> str:
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not any((folder / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
            inner = folder / "model"
            hint = f"Did you mean {inner}?" if inner.is_dir() else "Name a saved model's folder."
            raise InputError(f"{key}: {folder} holds no config.json. {hint}")
        # An adapter records this as its base, and may be loaded from another working folder.
        return str(folder.resolve())
    if name.startswith((".", "/", "~")) or len(folder.parts) > 2:
        raise InputError(f"{key}: there is no folder {folder.absolute()}. Check the path.")
    return name
