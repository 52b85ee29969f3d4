"""From a `model` section to a tokenizer and weights."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from thinkrl.data.chat.supplied import save_supplied
from thinkrl.models.config import ModelConfig
from thinkrl.models.family import Family, find_family
from thinkrl.models.loading.devices import choose_device, choose_dtype, is_spread, main_device
from thinkrl.models.loading.model_classes import classifier_class, has_classifier
from thinkrl.models.loading.pretrained_config import (
    ADAPTER_CONFIG,
    Head,
    ModelInfo,
    context_length,
    hub_options,
    read_adapter_config,
    read_model,
    stand_in_weights,
)
from thinkrl.models.loading.quantization import ask_to_dequantize, dequantized
from thinkrl.models.loading.quiet import expecting_a_new_head, hide_kernel_advice, without_bars
from thinkrl.models.loading.runnable import make_runnable
from thinkrl.models.loading.sharded import gather_weights, read_own_share
from thinkrl.models.vision.loading import TEXT_MARK, open_processor, takes_images
from thinkrl.models.vision.tower import decoder_of, has_tower
from thinkrl.registry import FAMILY_REGISTRY
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.tokenizer import encode, find_stop_tokens, render_chat

_Loaded = tuple[PreTrainedModel, set[str]]
"""A model, and the names of the tensors that its checkpoint lacks."""

_opened: ContextVar[list["ModelSource"]] = ContextVar("opened_models")


@dataclass(frozen=True, kw_only=True)
class ModelSource(ModelInfo):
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
        compute_dtype: The precision of its matmuls.
        processor: What turns images into tokens and pixels, for a model that takes them.
    """

    device: torch.device
    compute_dtype: torch.dtype
    _processor_files: dict[str, bytes] = field(repr=False)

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
        dtype = choose_dtype(settings.dtype, device)
        # This imports every family, so that a plug-in's has registered its Auto classes.
        families = {family.name for family in FAMILY_REGISTRY.values()}
        info = read_model(settings, key)
        processor, files = open_processor(info)
        fields = vars(replace(info, processor=processor))
        source = cls(**fields, device=device, compute_dtype=dtype, _processor_files=files)
        for name in families - {source.family.name}:
            if getattr(settings, name, None) is not None:
                raise InputError(
                    f"model.{name} has no effect: {settings.name} is a {source.family.name} "
                    "model. Remove the section."
                )
        source.family.settle(source)
        _opened.get([]).append(source)
        return source

    @property
    def family(self) -> Family:
        """The kind of model."""
        family = find_family(self.architecture)
        return family.for_text() if self.processor is None else family

    @property
    def context_length(self) -> int | None:
        """The most tokens in one sequence, or None for a model without a limit."""
        return context_length(self.architecture)

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The ids that end a turn, with those that the model's configs declare.

        :meta private:
        """
        configs = [self.architecture.get_text_config()]
        if self.settings.from_scratch is None:
            with suppress(OSError, ValueError):
                revision = self.settings.revision
                configs += [GenerationConfig.from_pretrained(self.location, revision=revision)]
        return find_stop_tokens(self.tokenizer, configs)

    @property
    def head_kind(self) -> Head:
        """What the saved model has on its trunk."""
        if self.adapter_dir is not None:
            is_scalar = read_adapter_config(self.adapter_dir).get("task_type") == "SEQ_CLS"
            return "scalar" if is_scalar else "language"
        is_classifier = "SequenceClassification" in str(self.architecture.architectures)
        return "classifier" if is_classifier else "language"

    def load(
        self,
        head: Head = "language",
        *,
        trainable: bool,
        trained_dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> PreTrainedModel:
        """Load the weights without any adapter. Only safetensors are read: they cannot run code.

        Args:
            head: What sits on the trunk.
            trainable: Keep the weights in `trained_dtype`, whatever that of the computation.
            trained_dtype: The precision of trainable weights.
            **options: Passed to `from_pretrained`.
        """
        if self.settings.from_scratch is not None and not trainable:
            raise InputError(
                "model.from_scratch gives random weights, which are of use only if all of them are "
                "trained. Remove any peft section, or name a trained model in its place."
            )
        is_language = head == "language"
        kind = f"{self.family.name} language model" if is_language else "sequence classifier"
        # The family may have corrected the config, which reading it again would undo.
        architecture = copy.deepcopy(self.architecture)
        if trainable or self.device.type == "cpu":
            ask_to_dequantize(architecture)
        dtype = trained_dtype if trainable else self.compute_dtype
        try:
            with expecting_a_new_head(), without_bars():
                model, missing = self._read(head, architecture, dtype=dtype, **options)
        except ImportError as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"{self.key}: '{self.location}' needs a package: {reason}") from error
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(
                f"{self.key}: could not load '{self.location}' as a {kind} with safetensors "
                f"weights: {first_line(error)}"
            ) from error
        if getattr(model, "_hf_peft_config_loaded", False):
            # transformers adds an adapter that lies beside the weights, whether it fits or not.
            raise InputError(
                f"{self.key}: '{self.location}' holds an adapter as well as a model. Put the "
                "adapter into a folder of its own, and name that."
            )
        if trainable and "quantization_config" not in options:
            model = dequantized(model)
        make_runnable(model)
        if self.device.type == "cpu":
            hide_kernel_advice()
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
            ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
            gather_weights(
                model, [w for end in ends for w in end.parameters()], torch.device("cpu")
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
        save_supplied(self.tokenizer, folder)
        if self.processor is not None:
            return
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)
        if has_tower(self.architecture) and (folder / ADAPTER_CONFIG).is_file():
            (folder / TEXT_MARK).touch()

    @property
    def language_class(self) -> Any:
        """The Auto class that loads the language model: with its tower, as it was published.

        :meta private:
        """
        auto_class = self.family.auto_class
        is_whole = has_tower(self.architecture) or takes_images(self.architecture)
        is_default = auto_class is AutoModelForCausalLM
        return AutoModelForImageTextToText if is_whole and is_default else auto_class

    def skeleton(self, auto_class: Any, architecture: PreTrainedConfig) -> PreTrainedModel:
        """Return the model on the meta device, in the precision of its checkpoint.

        :meta private:
        """
        with torch.device("meta"):
            trusts = self.settings.trust_remote_code
            return auto_class.from_config(copy.deepcopy(architecture), trust_remote_code=trusts)

    def _read(self, head: Head, architecture: PreTrainedConfig, **options: Any) -> _Loaded:
        if head == "language":
            return self._read_as(self.language_class, architecture, **options)
        is_saved = "SequenceClassification" in str(architecture.architectures)
        if has_tower(architecture) and not has_classifier(architecture) and not is_saved:
            return self._read_decoder_as_classifier(architecture, **options)
        if head == "scalar":
            architecture.num_labels = 1
        return self._read_as(classifier_class(architecture), architecture, **options)

    def _read_decoder_as_classifier(
        self, architecture: PreTrainedConfig, **options: Any
    ) -> _Loaded:
        """Only the checkpoint's own class knows its tensors' names, so that reads them first."""
        ask_to_dequantize(architecture)
        on_cpu = replace(self, settings=self.settings.model_copy(update={"device_map": None}))
        whole, missing = on_cpu._read_as(self.language_class, architecture, dtype=options["dtype"])
        decoder = decoder_of(dequantized(whole))
        decoder.config.num_labels = 1
        with torch.device("meta"):
            classifier = type(classifier_class(decoder.config).from_config(decoder.config))
        tensors = decoder.state_dict(prefix=f"{classifier.base_model_prefix}.")
        read = partial(classifier.from_pretrained, None, state_dict=tensors)
        model, new = self._place(partial(read, config=decoder.config, **options))
        # An adapter records this as its base.
        model.name_or_path = model.config.name_or_path = self.location
        return model, missing | new

    def _read_as(self, auto_class: Any, architecture: PreTrainedConfig, **options: Any) -> _Loaded:
        if self.settings.from_scratch is not None:
            dtype = options.pop("dtype")
            architecture.update(options)
            with self.device:
                return auto_class.from_config(architecture, dtype=dtype), set()
        if (stand_in := stand_in_weights.get()) is not None:
            skeleton = self.skeleton(auto_class, architecture)
            read = partial(type(skeleton).from_pretrained, None, state_dict=stand_in(skeleton))
            return self._place(partial(read, config=architecture, **options))
        options |= {"config": architecture, "use_safetensors": True, **hub_options(self.settings)}
        return self._place(partial(auto_class.from_pretrained, self.location, **options))

    def _place(self, read: Callable[..., Any]) -> _Loaded:
        with ExitStack() as cleanup:
            if self.settings.device_map is not None:
                # Weights left on the disk are read from the checkpoint, except those that
                # transformers converts as it loads them, such as experts.
                folder = cleanup.enter_context(TemporaryDirectory(prefix="thinkrl-offload-"))
                read = partial(read, device_map=self.settings.device_map, offload_folder=folder)
            # transformers would otherwise download kernels, and run them in place of some layers.
            read = partial(read, output_loading_info=True, use_kernels=False)
            model, report = read_own_share(read)
            weakref.finalize(model, cleanup.pop_all().close)
        return model, set(report["missing_keys"])


@contextmanager
def noting_opened_models() -> Iterator[list[ModelSource]]:
    """Yield a list that gets every model that the block opens, as a reward does its own."""
    token = _opened.set(opened := list[ModelSource]())
    try:
        yield opened
    finally:
        _opened.reset(token)


def _settle_generation_config(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Store the stop tokens with the model, so that it stops alike wherever it is served."""
    text = model.config.get_text_config()
    stop_tokens = find_stop_tokens(tokenizer, [model.generation_config, text])
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        # Contradictory defaults, which load, would make transformers refuse to save the result.
        model.generation_config = GenerationConfig(bos_token_id=tokenizer.bos_token_id)
    if getattr(text, "bos_token_id", None) == tokenizer.bos_token_id is not None:
        model.generation_config.bos_token_id = tokenizer.bos_token_id
    model.generation_config.eos_token_id = sorted(stop_tokens) or None


def _read_at_last_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Have transformers read a head where we train it: at a conversation's last token.

    It skips trailing pad tokens, and the pad token is often the very one that ends a completion.
    """
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    endings = {tokenizer.eos_token_id}
    with suppress(InputError):
        text = render_chat(tokenizer, chat, add_generation_prompt=False)
        endings.add(encode(tokenizer, text, templated=True)[-1])
    is_safe = tokenizer.pad_token_id not in endings
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id if is_safe else None
