"""Model classes that transformers lacks: a strict base, and classifiers for any decoder."""

from functools import cache
from typing import Any

from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

from thinkrl.utils.errors import InputError


class StrictModel(PreTrainedModel):  # type: ignore[misc]
    """The base of our architectures. It refuses a checkpoint where transformers would only warn."""

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **options: Any) -> Any:
        """Load a checkpoint. A trunk or a classifier may start from a language model's."""
        model, report = super().from_pretrained(*args, output_loading_info=True, **options)
        heads = set() if model.can_generate() else {"lm_head.weight", "score.weight"}
        for kind in ("missing", "unexpected"):
            if names := set(report[f"{kind}_keys"]) - heads:
                raise InputError(
                    f"the tensor {min(names)} is {kind} ({len(names)} in all). "
                    "Check that config.json belongs to these weights."
                )
        return (model, report) if output_loading_info else model


def has_classifier(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForSequenceClassification` loads this architecture."""
    is_remote = AutoModelForSequenceClassification.__name__ in getattr(config, "auto_map", ())
    return is_remote or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def classifier_class(config: PreTrainedConfig) -> Any:
    """Return what has `from_config` and `from_pretrained` for a classifier of this architecture."""
    if has_classifier(config) or type(config) not in MODEL_MAPPING:
        return AutoModelForSequenceClassification
    config_class: Any = type(config)
    return _generic_classifier(MODEL_MAPPING[config_class], config_class)


@cache
def _generic_classifier(trunk: Any, config_class: type) -> type:
    """Compose the class as transformers does its own, so that a later release can load ours."""
    parent: Any = next(base for base in trunk.__bases__ if issubclass(base, PreTrainedModel))
    members = {
        # transformers reads a class's module to tell which kernels and conversions it takes.
        "__module__": trunk.__module__,
        "config_class": config_class,
        "base_model_prefix": parent.base_model_prefix or "model",
        "from_config": vars(PreTrainedModel)["_from_config"],
    }
    name = f"{trunk.__name__.removesuffix('Model')}ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, parent), members)
