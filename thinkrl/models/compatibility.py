"""Refusing what a model's family cannot do, before its weights load."""

from collections.abc import Mapping
from dataclasses import replace

from thinkrl.models.config import ModelConfig
from thinkrl.models.family import Feature
from thinkrl.models.loading.source import ModelSource
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

Asked = Mapping[Feature, str | None]
"""For each feature, the setting that asks for it, or None if nothing does."""


def open_paired(settings: ModelConfig, asked: Asked, key: str = "model.name") -> ModelSource:
    """Open a model for a job: for text, if images were not asked for and would rule the job out."""
    model = ModelSource.open(settings, key)
    if model.processor is None or settings.vision is not None:
        return model
    if conflict := _find_conflict(model, asked):
        setting, reason = conflict
        logger.info(f"{settings.name} takes only text under {setting}. With images, {reason}")
        return replace(model, processor=None)
    return model


def check_pairing(model: ModelSource, asked: Asked) -> None:
    """Raise an `InputError` for the first feature that is asked for and cannot work."""
    if conflict := _find_conflict(model, asked):
        setting, reason = conflict
        raise InputError(
            f"{setting} does not work with {model.settings.name}, which is a "
            f"{model.family.name} model: {reason}"
        )


def _find_conflict(model: ModelSource, asked: Asked) -> tuple[str, str] | None:
    for feature, setting in asked.items():
        if setting and (reason := model.family.why_not(feature, model)):
            return setting, reason
    return None


def asked_if(is_asked: object, setting: str) -> str | None:
    """Return an entry of `Asked`."""
    return setting if is_asked else None
