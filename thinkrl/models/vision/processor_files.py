"""A checkpoint's processor files, read without the image libraries that the processor needs."""

import json
from pathlib import Path

from transformers.utils import cached_file

from thinkrl.utils.errors import InputError, first_line

PROCESSOR_CONFIG = "processor_config.json"
_CONFIGS = (
    PROCESSOR_CONFIG,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


def read_processor_files(location: str, revision: str | None) -> dict[str, bytes]:
    """Return the processor's configs by file name. A server needs them to load the model."""
    files = {name: _read(location, name, revision) for name in _CONFIGS}
    return {name: content for name, content in files.items() if content is not None}


def read_processor_template(location: str, revision: str | None) -> str | None:
    """Return a chat template that is stored where only a processor would look for it."""
    for name in ("chat_template.json", PROCESSOR_CONFIG):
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
