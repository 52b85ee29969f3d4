"""Loading a model with its adapter: a new one, a saved one, or none."""

import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedModel

from thinkrl.models.experts.finding import find_experts, stacked_weights
from thinkrl.models.loading.devices import is_offloaded
from thinkrl.models.loading.pretrained_config import Head, read_adapter_config
from thinkrl.models.loading.quantization import (
    BITSANDBYTES,
    DEQUANTIZED_AT_LOAD,
    ask_to_dequantize,
    quantization_method,
)
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.vision.tower import has_tower, tower_modules
from thinkrl.peft.base_fingerprint import check_base
from thinkrl.peft.config import PEFT_DEFAULT, PeftConfig
from thinkrl.peft.from_peft import method_of
from thinkrl.peft.merging import check_layers_merge
from thinkrl.peft.new_adapter import attach_new_adapter, unseen_tokens
from thinkrl.peft.saved_adapter import attach_saved_adapter
from thinkrl.peft.scalar_adapter import write_with_score
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.imports import require_extra
from thinkrl.utils.logging import logger
from thinkrl.utils.tokenizer import new_token_ids

# peft's own files do not say that an adapter was trained over a quantised base. This one does.
QUANTIZED_MARK = "base_is_nf4"


def adapter_method(source: ModelSource, config: PeftConfig | None = None) -> str | None:
    """Return the method of the saved adapter, or else of the configured one, or None."""
    if source.adapter_dir is None:
        return None if config is None else config.method
    if (source.adapter_dir / QUANTIZED_MARK).exists():
        return "qlora"
    saved = read_adapter_config(source.adapter_dir)
    kind = str(saved.get("peft_type"))
    return "dora" if saved.get("use_dora") else method_of(kind) or kind.lower()


def usable_length(source: ModelSource, config: PeftConfig | None = None) -> int | None:
    """Return the model's context, less any virtual tokens of its adapter."""
    prefix = 0 if config is None else config.prefix_length
    if source.adapter_dir is not None:
        prefix = read_adapter_config(source.adapter_dir).get("num_virtual_tokens") or 0
    return None if source.context_length is None else source.context_length - prefix


def check_trainable(source: ModelSource, head: Head, config: PeftConfig | None = None) -> None:
    """Refuse a model or adapter that could not be trained as configured. No weights are loaded."""
    if source.settings.device_map is not None:
        raise InputError(
            "model.device_map is for inference only. Remove it; to train a model that is too large "
            "for one GPU, set train.distributed=fsdp and start the run with torchrun."
        )
    if head == "language" and source.head_kind != "language":
        raise InputError(
            f"{source.key}: '{source.settings.name}' is a classifier or a reward model, which "
            "cannot generate. Name a language model, and use this one under rewards."
        )
    if head == "scalar" and source.head_kind == "classifier" and source.architecture.num_labels > 1:
        raise InputError(f"{source.key}: '{source.location}' has several classes, not one score.")
    method = adapter_method(source, config)
    if method == "qlora":
        require_extra("bitsandbytes", extra="bitsandbytes")
    _check_quantization(source, method)
    takes_tokens = source.adapter_dir is None and method in ("lora", "qlora", "dora")
    # A saved adapter's tokenizer holds the tokens that it was trained with.
    added = new_token_ids(source.tokenizer) if source.adapter_dir else unseen_tokens(source)
    if method is not None and added and not takes_tokens:
        raise InputError(
            "model.special_tokens: under this adapter, the new tokens' embeddings would never be "
            "trained. Use a new LoRA, on an export of any adapter that you have."
        )
    if source.adapter_dir is None:
        return
    export = "To add a new adapter on top, merge this one first with: thinkrl export"
    if method not in ("lora", "qlora", "dora", "ia3"):
        raise InputError(
            f"{source.key}: a saved {method} adapter lacks the state to be trained further. "
            "Continue its run with --resume."
        )
    if config is not None:
        saved = read_adapter_config(source.adapter_dir)
        actual = {"method": method, "r": saved.get("r"), "alpha": saved.get("lora_alpha")}
        given = config.model_dump(exclude_defaults=True, exclude={"options"})
        for key, value in given.items():
            own = actual.get(key, saved.get(key))
            is_same = set(value) == set(own or ()) if isinstance(value, tuple) else value == own
            if not is_same and value != PEFT_DEFAULT:
                raise InputError(
                    f"peft.{key} is {value}, but {source.adapter_dir} holds an adapter that is "
                    f"trained further as it is. Remove the key. {export}"
                )
        if config.method != method or saved.get("r", config.r) != config.r:
            logger.warning(
                f"The saved {method} adapter (r={saved.get('r')}) is trained further as it is, "
                f"whatever the peft section says. {export}"
            )


def load_for_training(
    source: ModelSource,
    head: Head = "language",
    config: PeftConfig | None = None,
    *,
    num_updates: int = 1,
    dtype: torch.dtype = torch.float32,
) -> PreTrainedModel:
    """Load a model in which exactly the weights to train require a gradient.

    Args:
        source: The model. If it is a saved adapter, that is trained further, under either head.
        head: What sits on the trunk: the `language` head, or one `scalar`, which is new and gives
            0 if the model has none.
        config: The adapter to add, or None to train every weight.
        num_updates: The length of the run, over which AdaLoRA prunes.
        dtype: The precision of the weights, if all of them are trained.
    """
    method = adapter_method(source, config)
    model = load_base(source, head, method, trainable=method is None, dtype=dtype)
    if method == "qlora":
        _warn_of_unquantized_experts(model)
    adapted = model
    if source.adapter_dir is not None:
        check_base(source)
        with TemporaryDirectory() as folder:
            if needs_score := head == "scalar" and source.head_kind == "language":
                write_with_score(source.adapter_dir, model, Path(folder))
            saved = Path(folder) if needs_score else source.adapter_dir
            adapted = attach_saved_adapter(model, saved, trainable=True)
    elif config is not None:
        adapted = attach_new_adapter(model, source, head, config, num_updates)
    source.family.freeze(model, source)
    # peft leaves whole modules and new tokens in the base's precision, where updates round away.
    for weight in adapted.parameters() if method else ():
        if weight.requires_grad and weight.dtype.itemsize < 4:
            weight.data = weight.data.float()
    _settle_virtual_tokens(adapted)
    check_layers_merge(adapted)
    return adapted


def load_for_inference(source: ModelSource, head: Head = "language") -> PreTrainedModel:
    """Load a model in the precision of its computation, with its saved adapter if it is one.

    Args:
        source: The model, or a saved adapter.
        head: What sits on the trunk: the `language` head, one `scalar`, or the checkpoint's own
            `classifier`. `source.head_kind` is what it was saved with.
    """
    model = load_base(source, head, adapter_method(source), trainable=False)
    if source.adapter_dir is None:
        return model.requires_grad_(False) if source.processor else model
    if is_offloaded(model):
        # peft would place the model anew, by a map of its own.
        raise InputError(
            f"{source.key}: an adapter cannot be used while device_map keeps weights on the CPU or "
            "the disk. Merge it with thinkrl export, and name the result."
        )
    check_base(source)
    adapted = attach_saved_adapter(model, source.adapter_dir, trainable=False)
    _settle_virtual_tokens(adapted)
    return adapted


def load_base(
    source: ModelSource,
    head: Head,
    method: str | None,
    *,
    trainable: bool,
    dtype: torch.dtype = torch.float32,
) -> PreTrainedModel:
    """Load the model under an adapter: for QLoRA in NF4 (arXiv 2305.14314), else as it is."""
    if method is not None:
        source = replace(source, architecture=copy.deepcopy(source.architecture))
        ask_to_dequantize(source.architecture)
    if method != "qlora":
        return source.load(head, trainable=trainable, trained_dtype=dtype)
    require_extra("bitsandbytes", extra="bitsandbytes")
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=source.compute_dtype,
        llm_int8_skip_modules=_unquantized_modules(source),
    )
    device_map = source.settings.device_map or {"": str(source.device)}
    return source.load(
        head, trainable=False, quantization_config=quantization, device_map=device_map
    )


def _warn_of_unquantized_experts(model: PreTrainedModel) -> None:
    stacks = [w for layer in find_experts(model).values() for w in stacked_weights(layer).values()]
    if size := sum(weight.nbytes for weight in stacks):
        share = size / sum(weight.nbytes for weight in model.parameters())
        logger.warning(
            "qlora saves little on this model: bitsandbytes cannot quantise its stacked experts, "
            f"which take {size / 1e9:.1f} GB, or {share:.0%} of its memory. peft.method=lora is "
            "faster, and train.distributed=fsdp can shard it."
        )


def _unquantized_modules(source: ModelSource) -> list[str] | None:
    """A tower that is never run must reach an export unrounded. None leaves out only the head."""
    if source.processor is not None or not has_tower(source.architecture):
        return None
    model = source.skeleton(source.language_class, source.architecture)
    return [*tower_modules(model), "lm_head", "score"]


def _check_quantization(source: ModelSource, method: str | None) -> None:
    stored = quantization_method(source.architecture)
    if stored not in (None, BITSANDBYTES, *DEQUANTIZED_AT_LOAD):
        raise InputError(
            f"{source.key}: the weights of '{source.location}' are quantised by {stored}, so they "
            "can be neither trained nor merged with an adapter. Name the unquantised model; "
            "peft.method=qlora then trains it in 4 bits."
        )
    if stored in DEQUANTIZED_AT_LOAD and method == "qlora":
        raise InputError(
            f"{source.key}: the weights of '{source.location}' are in {stored}, and qlora cannot "
            "quantise them again. Set peft.method=lora, which dequantises them."
        )


@torch.no_grad()
def _settle_virtual_tokens(model: PreTrainedModel) -> None:
    """Give a prompt-learning adapter the embeddings, or refuse it if the model cannot take it."""
    if not hasattr(model, "get_base_model") or not model.active_peft_config.is_prompt_learning:
        return
    base = model.get_base_model()
    if has_tower(base.config):
        # peft takes the first weight as long as the vocabulary in the first part of the model.
        model.word_embeddings = base.get_input_embeddings()
        for module in (module for module in base.modules() if "rope_deltas" in vars(module)):
            module.register_forward_pre_hook(_forget_image_offsets)
    tokens = torch.ones(1, 2, dtype=torch.long, device=base.device)
    inputs = {"input_ids": tokens, "attention_mask": tokens}
    try:
        model(**inputs)
        if has_tower(base.config) and base.can_generate():
            # peft's decoding rewrites the mask and the positions, which such a class may not take.
            model.generate(**inputs, min_new_tokens=2, max_new_tokens=2, do_sample=False)
    except torch.OutOfMemoryError:
        raise
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"peft: {type(base).__name__} cannot take an adapter's virtual tokens "
            f"({first_line(error)}). Use lora."
        ) from error


def _forget_image_offsets(module: nn.Module, _: object) -> None:
    """Text has none. peft drops the positions, and M-RoPE would derive wrong ones from these."""
    vars(module)["rope_deltas"] = None
