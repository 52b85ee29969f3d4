"""What a colocated vLLM server is started with, so that it runs the trainer's model."""

import copy
import os
from pathlib import Path

import torch
from transformers import PreTrainedModel

from thinkrl.integration.vllm.adapters import LORA_RANKS
from thinkrl.models.loading.quantization import quantization_method
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.vision.tower import has_tower
from thinkrl.peft.lora_factors import lora_rank, why_not_plain_lora
from thinkrl.utils.tokenizer import new_token_ids


def model_flags(source: ModelSource, model: PreTrainedModel, scratch: Path) -> list[str]:
    """Return the model to serve, followed by its flags. A config may be written to `scratch`."""
    flags = ["--dtype", str(source.compute_dtype).removeprefix("torch.")]
    # The model's own context might need a larger KV cache than the share holds.
    flags += ["--max-model-len", "auto", "--disable-uvicorn-access-log"]
    if has_tower(model.config):
        flags.append("--language-model-only")
    if source.settings.trust_remote_code:
        flags.append("--trust-remote-code")
    if not _fits_checkpoint(source):
        return [str(_write_config(source, model, scratch)), "--load-format", "dummy", *flags]
    if (folder := Path(source.location).expanduser()).is_dir():
        return [str(folder.absolute()), *flags]
    revision = source.settings.revision
    return [source.location, *([f"--revision={revision}"] if revision else []), *flags]


def lora_flags(model: PreTrainedModel) -> list[str]:
    """Return the flags under which a server takes the model's adapter, if it could."""
    if not hasattr(model, "get_base_model") or why_not_plain_lora(model):
        return []
    fitting = [rank for rank in LORA_RANKS if rank >= lora_rank(model)]
    return ["--enable-lora", "--max-lora-rank", str(fitting[0])] if fitting else []


def starts_with_base(source: ModelSource, model: PreTrainedModel) -> bool:
    """Return whether the server loads, by itself, the weights that lie under the adapter."""
    is_rounded = any(hasattr(weight, "quant_state") for weight in model.parameters())
    # Loading a saved adapter, such as PiSSA's, may change its base.
    return _fits_checkpoint(source) and not is_rounded and source.adapter_dir is None


def device_variables(device: torch.device) -> dict[str, str]:
    """Return the environment variables under which a child sees the trainer's GPU alone."""
    if device.type != "cuda":
        return {}
    index = torch.cuda.current_device() if device.index is None else device.index
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index].strip() if visible else str(index)}


def _fits_checkpoint(source: ModelSource) -> bool:
    """Whether the trainer's tensors have the shapes and the format of those that are stored."""
    return not (
        source.settings.from_scratch
        or new_token_ids(source.tokenizer)
        or quantization_method(source.architecture)
    )


def _write_config(source: ModelSource, model: PreTrainedModel, scratch: Path) -> Path:
    """Describe the model without weights, which come with the first update."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config = copy.deepcopy(base.config)
    config.architectures = [type(base).__name__]
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    config.save_pretrained(scratch / "model")
    source.save_preprocessors(scratch / "model")
    return scratch / "model"
