"""A vision-language model's tower: all its weights outside the language model and the head."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from thinkrl.data.images import Image


def has_tower(architecture: PreTrainedConfig) -> bool:
    """Whether a checkpoint holds its language model beside a tower."""
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(architecture.model_type)
    text_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(architecture.model_type)
    # Some tools save the text class under the config of the whole.
    is_stripped = text_class != whole and text_class in (architecture.architectures or ())
    is_nested = architecture.get_text_config() is not architecture
    return bool(whole) and is_nested and not is_stripped and not architecture.is_encoder_decoder


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the language model without its head, which `get_decoder` leaves on for some."""
    decoder = model.get_decoder()
    inner = (child for child in decoder.children() if isinstance(child, PreTrainedModel))
    has_head = isinstance(decoder, PreTrainedModel) and decoder.get_output_embeddings() is not None
    return next(inner, decoder) if has_head else decoder


def tower_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the outermost modules of the tower by name: the encoders and their projectors."""
    language = _language_modules(model)
    found: dict[str, nn.Module] = {}

    def visit(module: nn.Module, prefix: str) -> None:
        for name, child in module.named_children():
            if not any(inner in language for inner in child.modules()):
                found[prefix + name] = child
            elif child not in language:
                visit(child, f"{prefix}{name}.")

    visit(model, "")
    return found


def tower_weights(model: PreTrainedModel) -> list[nn.Parameter]:
    """Return the tower's weights, with those of any adapter in it."""
    language = {weight for module in _language_modules(model) for weight in module.parameters()}
    return [weight for weight in model.parameters() if weight not in language]


def freeze_tower(model: PreTrainedModel) -> None:
    """Keep any tower from the optimiser. A frozen copy of the policy then shares it too."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    for weight in tower_weights(base) if has_tower(base.config) else ():
        weight.requires_grad_(False)


def _language_modules(model: PreTrainedModel) -> list[nn.Module]:
    modules = (model.get_decoder(), model.get_output_embeddings(), getattr(model, "score", None))
    return [module for module in modules if module is not None]


class _Reached(Exception):
    """Ends a forward pass early."""


def decoder_inputs(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """Run a model up to its language model, and return the keywords that it would get.

    Models differ in how pixels become embeddings, but all hand them over as `inputs_embeds`.
    """
    seen: dict[str, Any] = {}

    def stop(_: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
        seen.update(keywords)
        raise _Reached

    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        model.base_model(**inputs, use_cache=False)
    return seen


def find_image_obstacle(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> str | None:
    """Return why the images in `inputs` act as more than embeddings, or None if they do not."""
    token_ids = inputs["input_ids"]
    with torch.no_grad():
        given = {name: v for name, v in decoder_inputs(model, inputs).items() if v is not None}
        embeddings, positions = given.pop("inputs_embeds", None), given.pop("position_ids", None)
        is_text = token_ids != model.config.image_token_id
        if embeddings is None or embeddings.shape[:2] != token_ids.shape:
            return "its images do not take the place of tokens"
        if not torch.equal(embeddings[is_text], model.get_input_embeddings()(token_ids[is_text])):
            return "it changes the embeddings of the text"
    if positions is not None and positions.flatten().tolist() != [*range(token_ids.shape[1])]:
        return "its positions depend on the images"
    mask = given.pop("attention_mask", None)
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == token_ids.shape):
        return "its attention mask may depend on the images"
    extra = [name for name, value in given.items() if not isinstance(value, int | float | str)]
    return f"its language model also takes {extra[0]}" if extra else None


class FeatureCache:
    """The features of the images that were used last, in host memory.

    The copies of a policy share their frozen tower, and so they share this too.
    """

    def __init__(self, megabytes: float) -> None:
        self._room = int(megabytes * 2**20)
        self._features: OrderedDict[str, Tensor] = OrderedDict()

    def __deepcopy__(self, memo: dict[int, Any]) -> "FeatureCache":
        return self

    def get(self, image: Image) -> Tensor | None:
        """Return an image's features `[F, hidden]`, if they are held."""
        if image.digest in self._features:
            self._features.move_to_end(image.digest)
        return self._features.get(image.digest)

    def add(self, image: Image, features: Tensor) -> None:
        """Hold a new image's features, and let the least recently used go."""
        self._features[image.digest] = features.cpu()
        self._room -= features.nbytes
        while self._room < 0:
            self._room += self._features.popitem(last=False)[1].nbytes
