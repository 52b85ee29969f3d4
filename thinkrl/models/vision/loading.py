"""Telling a vision-language checkpoint, and reading its processor or just the processor's files."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils import cached_file

from thinkrl.data.processor import Processor
from thinkrl.models.config import ModelConfig, VisionConfig
from thinkrl.models.loading.pretrained_config import ModelInfo, hub_options
from thinkrl.models.loading.scratch import CHARACTERS
from thinkrl.models.vision.tower import has_tower
from thinkrl.utils.errors import InputError, first_line, suggest
from thinkrl.utils.imports import require_extra
from thinkrl.utils.logging import logger

# Set in the config of a model that could also load as a text model, and saved with it.
_MARK = "thinkrl_takes_images"
# Beside an adapter, a processor says that it takes images, unless this file is there too.
TEXT_MARK = "trained_on_text"
_PROCESSOR_CONFIG = "processor_config.json"
_CONFIGS = (
    _PROCESSOR_CONFIG,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def takes_images(architecture: PreTrainedConfig) -> bool:
    """Whether a model runs with its tower. One that also loads for text does so only if marked."""
    name = architecture.model_type
    return name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and (
        name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or getattr(architecture, _MARK, False)
    )


def open_processor(info: ModelInfo) -> tuple[Processor | None, dict[str, bytes]]:
    """Return the processor of a model that is to take images, and the files of any processor.

    `model.vision` demands a processor. Without that section, one that cannot be loaded leaves the
    model to be used for text. The processor gets the tokenizer, which gets its chat template.
    """
    settings, adapter_dir, architecture = info.settings, info.adapter_dir, info.architecture
    if architecture.model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return None, {}
    has_own = adapter_dir is not None and (adapter_dir / _PROCESSOR_CONFIG).is_file()
    is_for_text = adapter_dir is not None and (adapter_dir / TEXT_MARK).exists()
    location = str(adapter_dir) if has_own else info.location
    # A server needs these to load the model. They are read without any image library.
    names = () if location == CHARACTERS else _CONFIGS
    files = {n: data for n in names if (data := _read(location, n, settings.revision)) is not None}
    is_asked = settings.vision is not None
    if (is_asked or (has_own and not is_for_text)) and not takes_images(architecture):
        setattr(architecture, _MARK, True)
    if is_asked:
        return _open(location, info), files
    if files and takes_images(architecture) and not is_for_text:
        try:
            return _open(location, info), files
        except InputError as error:
            if not has_tower(architecture):
                raise
            logger.info(f"{settings.name} takes only text here. For images: {error}")
    if not info.tokenizer.chat_template:
        info.tokenizer.chat_template = _read_processor_template(location, settings.revision)
    return None, files


def _open(location: str, info: ModelInfo) -> Processor:
    settings, architecture, tokenizer = info.settings, info.architecture, info.tokenizer
    processor = _load(location, settings)
    token_id = getattr(architecture, "image_token_id", None)
    has_marker = getattr(processor, "image_token", None) is not None
    if token_id is None or not has_marker or architecture.is_encoder_decoder:
        raise InputError(
            f"{settings.name} is not supported: it is not a decoder whose images take the place "
            "of placeholder tokens. Name a model such as SmolVLM or LLaVA."
        )
    options = (settings.vision or VisionConfig()).image_options
    _set_options(processor.image_processor, options)
    if settings.chat_template is None and processor.chat_template:
        tokenizer.chat_template = processor.chat_template
    # Some processors add tokens as they load.
    vocabulary = tokenizer.get_vocab()
    added = processor.tokenizer.added_tokens_decoder.values()
    tokenizer.add_tokens([token for token in added if token.content not in vocabulary])
    processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
    return Processor(processor, token_id, options)


def _load(location: str, settings: ModelConfig) -> Any:
    require_extra("PIL", extra="vision")
    from transformers import AutoProcessor  # It is slow to import, and text models do without.

    try:
        processor = AutoProcessor.from_pretrained(location, **hub_options(settings))  # nosec B615
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"Could not load a processor from '{location}': {reason} Install what it needs, or "
            "save one there with save_pretrained."
        ) from error
    if getattr(processor, "image_processor", None) is None:
        raise InputError(f"'{location}' holds no processor. Save one there with save_pretrained.")
    return processor


def _set_options(image_processor: Any, options: dict[str, Any]) -> None:
    """Options become the image processor's own, so that they are saved with the model."""
    known = image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors"}
    for name in sorted(options.keys() - known):
        raise InputError(
            f"model.vision.image_options: {type(image_processor).__name__} has no '{name}'. "
            f"{suggest(name, known)}"
        )
    if not options:
        return
    try:
        changed = type(image_processor).from_dict({**image_processor.to_dict(), **options})
    except (ValueError, TypeError) as error:
        raise InputError(f"model.vision.image_options: {first_line(error)}") from error
    vars(image_processor).update(vars(changed))


def _read_processor_template(location: str, revision: str | None) -> str | None:
    """Return a chat template that is stored where only a processor would look for it."""
    for name in ("chat_template.json", _PROCESSOR_CONFIG):
        try:
            template = json.loads(_read(location, name, revision) or "{}").get("chat_template")
        except (ValueError, AttributeError) as error:
            raise InputError(f"{name} of '{location}' is damaged: {first_line(error)}") from error
        if isinstance(template, str):
            return template
    return None


def _read(location: str, name: str, revision: str | None) -> bytes | None:
    path = cached_file(
        location,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return None if path is None else Path(path).read_bytes()
