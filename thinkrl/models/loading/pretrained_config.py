"""Finding a model, and reading its config and its tokenizer."""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from thinkrl.models.config import ModelConfig
from thinkrl.models.loading import scratch
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.tokenizer import load_tokenizer

ADAPTER_CONFIG = "adapter_config.json"


class Opened(NamedTuple):
    """What a `model` section names. See `ModelSource` for the fields."""

    settings: ModelConfig
    location: str
    adapter_dir: Path | None
    architecture: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase


def open_model(settings: ModelConfig, key: str) -> Opened:
    """Read a saved model, or describe a new one. `key` is the config key that named it."""
    return (_read_saved if settings.from_scratch is None else _read_new)(settings, key)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Return the config of a saved peft adapter."""
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{folder / ADAPTER_CONFIG} is damaged: {error}") from error


def hub_options(settings: ModelConfig) -> dict[str, Any]:
    """Return the arguments that every `from_pretrained` of this model takes."""
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


def _read_saved(settings: ModelConfig, key: str) -> Opened:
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
    tokenizer = _tokenizer(tokenizer_location, settings)
    return Opened(settings, location, adapter_dir, architecture, tokenizer)


def _read_new(settings: ModelConfig, key: str) -> Opened:
    location = os.path.expanduser(settings.name)
    scratch.check_holds_no_weights(location)
    if location == scratch.CHARACTERS:
        with TemporaryDirectory() as folder:
            scratch.character_tokenizer().save_pretrained(folder)
            tokenizer = _tokenizer(folder, settings)
    else:
        tokenizer = _tokenizer(location, settings)
    architecture = scratch.new_architecture(
        settings.from_scratch or {}, tokenizer, takes_images=settings.vision is not None
    )
    return Opened(settings, location, None, architecture, tokenizer)


def _tokenizer(location: str, settings: ModelConfig) -> PreTrainedTokenizerBase:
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
