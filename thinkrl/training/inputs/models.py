"""A loaded model from Python: finding or writing its files, and giving it the trained weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, PreTrainedModel

from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.devices import is_offloaded, is_spread
from thinkrl.models.loading.fingerprint import local_folder
from thinkrl.models.loading.pretrained_config import ADAPTER_CONFIG, read_adapter_config
from thinkrl.models.loading.quiet import without_bars
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.loading.weight_files import mapped_tensors, round_without_bias, save_streamed
from thinkrl.models.vision.tower import has_tower, tower_modules
from thinkrl.peft.adapters import QUANTIZED_MARK
from thinkrl.peft.merging import base_tensors, identity
from thinkrl.peft.saved_adapter import PREFIX, WEIGHTS
from thinkrl.training.inputs.folder import InputFolder
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.logging import logger

# These may be set on a loaded config, and do not change what the model computes.
_HARMLESS = {"dtype", "torch_dtype", "use_cache", "transformers_version", "pad_token_id"}


def stored_model(section: dict[str, Any], key: str, folder: InputFolder) -> dict[str, Any]:
    """Return a model's section with a name in the place of a loaded model or tokenizer.

    Weights that are still those of their checkpoint are not copied.
    """
    model: Any = section.get("name")
    tokenizer: Any = section.get("tokenizer")
    changes = {}
    if has_tokenizer := hasattr(tokenizer, "save_pretrained"):
        changes["tokenizer"] = str(folder.add("tokenizer", tokenizer.save_pretrained))
    if not isinstance(model, torch.nn.Module):
        return section | changes
    if not isinstance(base := _base_of(model), PreTrainedModel) or is_offloaded(base):
        raise InputError(
            f"{key} is a {type(base).__name__}, but must be a transformers model that is wholly "
            "in memory. Pass one, or the name of its folder."
        )
    name, revision = _origin(model, key)
    if name is None:
        write = partial(_write_base, model, tokenizer if has_tokenizer else None, section, key)
        changes["name"] = str(folder.add("model", write))
        logger.info(f"{key} has weights of its own, so they are stored in {changes['name']}.")
    else:
        changes |= {"name": name, **({"revision": revision} if revision else {})}
    if getattr(model, "peft_config", None):
        write = partial(_write_adapter, model, changes["name"], revision, name is None)
        changes["name"] = str(folder.add("adapter", write))
    return section | changes


def refuse_frozen_layers(model: Any) -> None:
    """Refuse a model that is to be trained whole, but of which the caller has frozen a part."""
    if not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None):
        return
    tower = tuple(f"{name}." for name in tower_modules(model)) if has_tower(model.config) else ()
    weights = {name: w for name, w in model.named_parameters() if not name.startswith(tower)}
    frozen = [name for name, weight in weights.items() if not weight.requires_grad]
    if 0 < len(frozen) < len(weights):
        raise InputError(
            f"model: {frozen[0]} is frozen, but a run without an adapter trains every weight. Call "
            "model.requires_grad_(), or choose layers with peft.target_modules."
        )


def is_quantized_on_load(model: Any) -> bool:
    """Whether a loaded model is in 4 bits, as for QLoRA."""
    return bool(getattr(model, "is_loaded_in_4bit", False))


def _base_of(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _origin(model: Any, key: str) -> tuple[str | None, str | None]:
    """Return the name and any revision of the checkpoint that still equals the model's base."""
    base = _base_of(model)
    name, commit = str(base.name_or_path), getattr(base.config, "_commit_hash", None)
    folder = local_folder(name, commit) if name else None
    if folder is not None and (folder / ADAPTER_CONFIG).is_file():
        name = read_adapter_config(folder).get("base_model_name_or_path") or ""
        folder, commit = local_folder(name) if name else None, None
    if getattr(base, "hf_quantizer", None) is not None:
        # Quantised weights cannot be compared, and are not edited.
        if folder is None or not (is_quantized_on_load(base) or base.hf_quantizer.pre_quantized):
            raise InputError(
                f"{key} was quantised as it loaded. Pass its name, with peft.method=qlora."
            )
    elif folder is None or not _is_as_saved(model, folder):
        return None, None
    if Path(name).expanduser().is_dir():
        return str(folder.resolve()), None
    return name, None if local_folder(name) == folder else commit


def _is_as_saved(model: Any, folder: Path) -> bool:
    base = _base_of(model)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)  # nosec B615
        saved = mapped_tensors(folder)
    except (OSError, ValueError):
        return False
    if _settings_of(config.to_dict()) != _settings_of(base.config.to_dict()):
        return False
    for name, tensor in base_tensors(base, whole=identity, with_tied_head=False):
        own = saved.get(name, saved.get(name.removeprefix(f"{base.base_model_prefix}.")))
        if own is None or not torch.equal(own.to(tensor.dtype), tensor.cpu()):
            return False
    return True


def _settings_of(config: dict[Any, Any]) -> dict[str, Any]:
    kept = {
        str(k): v for k, v in config.items() if k not in _HARMLESS and not str(k).startswith("_")
    }
    return {k: _settings_of(v) if isinstance(v, dict) else v for k, v in kept.items()}


def _write_base(
    model: Any, tokenizer: Any, section: dict[str, Any], key: str, folder: Path
) -> None:
    base = _base_of(model)
    has_own = tokenizer is not None or section.get("tokenizer") is not None
    try:
        trusts = bool(section.get("trust_remote_code"))
        settings = ModelConfig(
            name=base.name_or_path or "./", device="cpu", trust_remote_code=trusts
        )
        # Also for a processor, which a tokenizer lacks.
        ModelSource.open(settings).save_preprocessors(folder)
    except InputError:
        if not has_own:
            raise InputError(
                f"{key}: the model does not say where its tokenizer is. Pass both, as "
                f'"{key}": {{"name": model, "tokenizer": tokenizer}}.'
            ) from None
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    save_streamed(base, base_tensors(base, whole=identity, with_tied_head=False), folder)


def _adapter_name(model: Any) -> str:
    own = next(layer for layer in model.modules() if hasattr(layer, "peft_config"))
    active = (
        getattr(own, "active_adapters", None) if len(own.peft_config) > 1 else list(own.peft_config)
    )
    names = list(active() if callable(active) else active or ())
    if len(names) != 1:
        raise InputError(
            f"The model has {len(names)} active adapters. Choose one with set_adapter."
        )
    return str(names[0])


def _write_adapter(
    model: Any, base: str, revision: str | None, is_copy: bool, folder: Path
) -> None:
    import peft

    name = _adapter_name(model)
    config = copy.deepcopy(model.peft_config[name])
    config.base_model_name_or_path, config.revision = base, revision
    config.task_type = config.task_type or (
        "CAUSAL_LM" if _base_of(model).can_generate() else "SEQ_CLS"
    )
    if is_copy and isinstance(getattr(config, "init_lora_weights", None), str):
        # PiSSA and the like have changed the base already, and must not do so again.
        config.init_lora_weights = True
    for key, value in vars(config).items():
        # A set's order differs between processes, and the file's name follows from its text.
        vars(config)[key] = sorted(value) if isinstance(value, set) else value
    config.save_pretrained(str(folder))
    prefix = "" if isinstance(model, peft.PeftModel) else PREFIX
    tensors = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    save_file(
        {prefix + n: t.to("cpu", copy=True).contiguous() for n, t in tensors.items()},
        folder / WEIGHTS,
    )
    if is_quantized_on_load(model) and not _base_of(model).hf_quantizer.pre_quantized:
        (folder / QUANTIZED_MARK).touch()


@contextmanager
def off_the_device(model: torch.nn.Module) -> Iterator[None]:
    """Keep the caller's model on the host for the block, as a job loads its own copy."""
    device = next(model.parameters()).device
    if device.type == "cpu" or is_spread(model):
        yield
        return
    model.to("cpu")
    try:
        yield
    finally:
        with suppress(torch.OutOfMemoryError):
            model.to(device)


def load_trained(model: Any, folder: Path) -> None:
    """Give the caller's model what a run has saved, or say that it stays as it was."""
    try:
        with without_bars():
            (_load_adapter if (folder / ADAPTER_CONFIG).is_file() else _load_weights)(model, folder)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        logger.warning(
            f"The model that you passed stays as it was ({first_line(error):.200}). Load the "
            f"trained one from {folder}."
        )


def _load_weights(model: Any, folder: Path) -> None:
    base = _base_of(model)
    saved = AutoConfig.from_pretrained(folder, trust_remote_code=False).architectures  # nosec B615
    if saved != [type(base).__name__]:
        raise ValueError(f"the run has trained a {saved[0]}")
    trained = type(base).from_pretrained(folder, use_safetensors=True).state_dict()
    own = base.state_dict()
    if {n: t.shape for n, t in trained.items()} != {n: t.shape for n, t in own.items()}:
        raise ValueError("the trained one has other shapes")
    for name, tensor in trained.items():
        own[name].copy_(round_without_bias(tensor, own[name].dtype))


def _load_adapter(model: Any, folder: Path) -> None:
    import peft

    saved, base = read_adapter_config(folder), _base_of(model)
    if (saved.get("task_type") == "SEQ_CLS") == base.can_generate():
        raise ValueError("the run has trained another head")
    if not getattr(model, "peft_config", None):
        if saved.get("num_virtual_tokens") or saved.get("trainable_token_indices"):
            raise ValueError("the adapter adds tokens")
        base.load_adapter(str(folder))
        return
    prefix = "" if isinstance(model, peft.PeftModel) else PREFIX
    tensors = {name.removeprefix(prefix): t for name, t in load_file(folder / WEIGHTS).items()}
    if peft.set_peft_model_state_dict(model, tensors, _adapter_name(model)).unexpected_keys:
        raise ValueError("the trained adapter has other layers")
