"""From a `model` section to a tokenizer and weights."""

import copy
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from transformers import (
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from thinkrl.data.processor import Processor
from thinkrl.models.config import ModelConfig
from thinkrl.models.devices import choose_device, choose_dtype, main_device
from thinkrl.models.experts.mixture import make_runnable
from thinkrl.models.family import Family, find_family, known_families
from thinkrl.models.opening import hub_options, open_model, read_adapter_config
from thinkrl.models.placement import is_spread
from thinkrl.models.quiet import expecting_a_new_head, without_bars
from thinkrl.models.vision.opening import open_processor
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.tokenizer import encode, find_stop_tokens, render_chat

_CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")

Head = Literal["language", "scalar", "classifier"]
"""What sits on the trunk: the language-model head, one score (new if the checkpoint has none),
or the checkpoint's own classification head."""


@dataclass(frozen=True)
class ModelSource:
    """All that is known of a model before its weights load: enough to check the data against.

    Make one with `ModelSource.open`. `thinkrl.peft.load_for_inference` then loads its weights.

    Attributes:
        settings: The `model` section.
        key: The config key that named the model, for messages.
        location: The hub id or folder of the weights; for a saved adapter, those of its base.
        adapter_dir: The folder, if it holds a peft adapter.
        architecture: The model's transformers config.
        tokenizer: Its tokenizer, with any template and special tokens of the settings.
        device: Where the model will run.
        compute_dtype: The precision of its matrix products.
        processor: What turns images into tokens and pixels, for a model that takes them.
    """

    settings: ModelConfig
    key: str
    location: str
    adapter_dir: Path | None
    architecture: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    device: torch.device
    compute_dtype: torch.dtype
    processor: Processor | None = None

    @classmethod
    def open(cls, settings: ModelConfig, key: str = "model.name") -> "ModelSource":
        """Read the model's config and tokenizer, and choose its device and precision.

        Args:
            settings: Which model, and how to run it.
            key: The config key that named it, for messages.
        """
        device = choose_device(settings.device)
        if isinstance(settings.device_map, dict):
            device = main_device(settings.device_map)
        dtype, families = choose_dtype(settings.dtype, device), known_families()
        opened = open_model(settings, key)
        source = cls(opened.settings, key, *opened[1:], device, dtype, open_processor(*opened))
        for name in {family.name for family in families} - {source.family.name}:
            if getattr(settings, name, None) is not None:
                raise InputError(
                    f"model.{name} has no effect: {settings.name} is a {source.family.name} "
                    "model. Remove the section."
                )
        source.family.settle(source)
        return source

    @property
    def family(self) -> Family:
        """The kind of model."""
        return find_family(self.architecture)

    @property
    def context_length(self) -> int | None:
        """The most tokens in one sequence, or None for a model without a limit."""
        return context_length(self.architecture)

    @property
    def head_kind(self) -> Head:
        """What the saved model has on its trunk."""
        if self.adapter_dir is not None:
            is_scalar = read_adapter_config(self.adapter_dir).get("task_type") == "SEQ_CLS"
            return "scalar" if is_scalar else "language"
        is_classifier = "SequenceClassification" in str(self.architecture.architectures)
        return "classifier" if is_classifier else "language"

    def load(self, head: Head = "language", *, trainable: bool, **options: Any) -> PreTrainedModel:
        """Load the weights without any adapter. Only safetensors are read: they cannot run code.

        Args:
            head: What sits on the trunk.
            trainable: Keep the weights in float32, whatever the precision of the computation.
            **options: Passed to `from_pretrained`.
        """
        if self.settings.from_scratch is not None and not trainable:
            raise InputError(
                "model.from_scratch gives random weights, which are of use only if all of them are "
                "trained. Remove any peft section, or name a trained model in its place."
            )
        is_language = head == "language"
        auto_class = self.family.auto_class if is_language else AutoModelForSequenceClassification
        kind = f"{self.family.name} language model" if is_language else "sequence classifier"
        try:
            with expecting_a_new_head():
                model, report = self._from_pretrained(
                    auto_class,
                    dtype=torch.float32 if trainable else self.compute_dtype,
                    **({"num_labels": 1} if head == "scalar" else {}),
                    **options,
                )
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{self.key}: could not load '{self.location}' as a {kind} with safetensors "
                f"weights: {first_line(error)}"
            ) from error
        make_runnable(model)
        missing = set(report["missing_keys"])
        if head == "scalar" and "score.weight" in missing:
            missing.remove("score.weight")
            torch.nn.init.zeros_(model.score.weight)
        if missing:
            raise InputError(
                f"{self.key}: '{self.location}' lacks {len(missing)} of the model's tensors, such "
                f"as {min(missing)}. They would be random. Name a whole {kind}."
            )
        if len(self.tokenizer) > model.get_input_embeddings().num_embeddings:
            if is_spread(model):
                raise InputError(
                    f"{self.key}: the tokenizer has more tokens than the model, whose embeddings "
                    "cannot grow under a device_map. Remove special_tokens or device_map."
                )
            model.resize_token_embeddings(len(self.tokenizer))
        if head == "scalar" and hasattr(model, "score"):
            model.score.float()
            _read_at_last_token(model, self.tokenizer)
        if is_language:
            _settle_generation_config(model, self.tokenizer)
        return (model.to(self.device) if self.settings.device_map is None else model).eval()

    def save_preprocessors(self, folder: Path) -> None:
        """Write the tokenizer, and any processor.

        :meta private:
        """
        self.tokenizer.save_pretrained(folder)
        if self.processor is not None:
            self.processor.save_pretrained(folder)

    @without_bars()
    def _from_pretrained(self, auto_class: Any, **options: Any) -> tuple[PreTrainedModel, Any]:
        # The family may have corrected the config, which reading it again would undo.
        architecture = copy.deepcopy(self.architecture)
        if "num_labels" in options:
            architecture.num_labels = options.pop("num_labels")
        if self.settings.from_scratch is not None:
            dtype = options.pop("dtype")
            architecture.update(options)
            with self.device:
                return auto_class.from_config(architecture, dtype=dtype), {"missing_keys": []}
        read = partial(
            auto_class.from_pretrained,
            self.location,
            config=architecture,
            use_safetensors=True,
            output_loading_info=True,
            **hub_options(self.settings),
            **options,
        )
        if self.settings.device_map is None:
            model, report = read()
            return model, report
        # Weights left on the disk are read from the checkpoint, except those that transformers
        # converts as it loads them, such as experts.
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(TemporaryDirectory(prefix="thinkrl-offload-"))
            model, report = read(device_map=self.settings.device_map, offload_folder=folder)
            weakref.finalize(model, cleanup.pop_all().close)
        return model, report


def _settle_generation_config(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Store the stop tokens with the model, so that it stops alike wherever it is served."""
    stop_tokens = find_stop_tokens(
        tokenizer, [model.generation_config, model.config.get_text_config()]
    )
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        # Contradictory defaults, which load, would make transformers refuse to save the result.
        model.generation_config = GenerationConfig(bos_token_id=tokenizer.bos_token_id)
    if getattr(model.config, "bos_token_id", None) == tokenizer.bos_token_id is not None:
        model.generation_config.bos_token_id = tokenizer.bos_token_id
    model.generation_config.eos_token_id = sorted(stop_tokens) or None


def _read_at_last_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Have transformers read a head where we train it: at a conversation's last token.

    It skips trailing pad tokens, and the pad token is often the very one that ends an answer.
    """
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    endings = {tokenizer.eos_token_id}
    with suppress(InputError):
        text = render_chat(tokenizer, chat, add_generation_prompt=False)
        endings.add(encode(tokenizer, text, templated=True)[-1])
    is_safe = tokenizer.pad_token_id not in endings
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id if is_safe else None


def context_length(architecture: PreTrainedConfig) -> int | None:
    """Return the most tokens in one sequence, or None for a model without a limit."""
    text = architecture.get_text_config()
    lengths = (getattr(text, key, None) for key in _CONTEXT_LENGTH_KEYS)
    return next((length for length in lengths if length and length > 0), None)
