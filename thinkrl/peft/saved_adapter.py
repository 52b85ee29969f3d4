"""Loading a saved adapter, whichever tool trained it: all of it is applied, or it is refused."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from thinkrl.peft.renaming import follow_renaming
from thinkrl.utils.errors import InputError

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
_MAX_REASON = 300


def attach_saved_adapter(model: PreTrainedModel, folder: Path, *, trainable: bool) -> Any:
    """Wrap `model` in the adapter that `folder` holds."""
    import peft

    names = adapter_tensor_names(folder)
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        if getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                "an activated LoRA acts only after certain tokens, and is not supported"
            )
        prefixes = follow_renaming(config, names, model)
        own = _overwritten_weights(model, names, prefixes) if trainable else {}
        adapted = peft.PeftModel.from_pretrained(
            model,
            str(folder),
            config=config,
            is_trainable=trainable,
            # peft would read the file onto a GPU, wherever the model is.
            torch_device="cpu",
            key_mapping={f"^{old}": new for old, new in prefixes.items()} or None,
            strict_adapter_check="error",
        )
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        reason = f"it lacks {reason}" if isinstance(error, KeyError) else reason
        raise InputError(
            f"The adapter in {folder} does not fit {type(model).__name__} from "
            f"'{model.name_or_path}': {reason[:_MAX_REASON].rstrip('.')}. Check "
            "base_model_name_or_path and task_type in its adapter_config.json, or merge it with "
            "the tool that trained it."
        ) from error
    if any(not w.requires_grad and not torch.equal(w, before) for w, before in own.items()):
        raise InputError(
            f"The adapter in {folder} also replaces weights of its base, which a run would not "
            "save. Merge it with thinkrl export, and name the result."
        )
    return adapted.eval()


def adapter_tensor_names(folder: Path) -> list[str]:
    """Return the names of a saved adapter's tensors, from the root of its base model."""
    if not (folder / WEIGHTS).is_file():
        raise InputError(f"{folder} has no {WEIGHTS}; pickled weights are not read.")
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            names = file.keys()
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder / WEIGHTS} is damaged: {error}") from error
    return [name.removeprefix(PREFIX) for name in names]


def _overwritten_weights(
    model: PreTrainedModel, names: Iterable[str], prefixes: dict[str, str]
) -> dict[Tensor, Tensor]:
    """Copy the base's weights that the adapter holds too, as peft's do for the embeddings."""
    weights, copies = dict(model.named_parameters(remove_duplicate=False)), {}
    for name in names:
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        own = prefixes.get(old, "") + name.removeprefix(old).replace(".base_layer.", ".")
        if own in weights:
            copies[weights[own]] = weights[own].detach().clone()
    return copies
