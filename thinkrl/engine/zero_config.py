"""From the `train` section and a user's own DeepSpeed JSON to the config that DeepSpeed gets."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from thinkrl.engine.config import OptimizerConfig
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.logging import logger

# The keys that would make the same config give another run, and where each is set instead.
_SET_ELSEWHERE = {
    "optimizer": "algorithm.learning_rate",
    "scheduler": "train.lr_schedule",
    "train_batch_size": "rollout.prompts_per_step or train.batch_size",
    "train_micro_batch_size_per_gpu": "train.max_tokens_per_microbatch",
    "gradient_accumulation_steps": "train.max_tokens_per_microbatch",
    "torch_autocast": "model.dtype",
    "activation_checkpointing": "train.activation_checkpointing",
}
_UNSUPPORTED = ("tensor_parallel", "pipeline", "sequence_parallel_size", "expert_parallel")
_PRECISIONS = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}
_FIXED = {
    "train_micro_batch_size_per_gpu": 1,
    "managed_gradient_accumulation": False,
    "gradient_clipping": 0.0,
    "zero_force_ds_cpu_optimizer": False,
}


def deepspeed_settings(
    own: Path | Mapping[str, Any] | None,
    stage: int | None,
    optimizer: OptimizerConfig,
    compute_dtype: torch.dtype,
) -> dict[str, Any]:
    """Return the config for DeepSpeed.

    Args:
        own: The user's JSON, or its file. A value of "auto" there takes the default.
        stage: The stage that was asked for besides, if any. By default it is 2.
        optimizer: The `algorithm` section.
        compute_dtype: The precision of matmuls.

    Raises:
        InputError: The JSON contradicts the config, or asks for what cannot be done.
    """
    settings = _without_auto(_read(own) if isinstance(own, Path) else own or {})
    for key in ("zero_optimization", *_PRECISIONS):
        if not isinstance(settings.get(key, {}), dict):
            raise _fault(f"'{key}' must be a JSON object.")
    _take_out_precision_and_clipping(settings, optimizer, compute_dtype)
    for key in filter(settings.get, _UNSUPPORTED):
        raise _fault(f"'{key}' is not supported: ThinkRL trains data-parallel only. Remove it.")
    if replaced := [key for key in _SET_ELSEWHERE if settings.pop(key, None)]:
        homes = "; ".join(f"{key} (see {_SET_ELSEWHERE[key]})" for key in replaced)
        logger.warning(f"The ThinkRL config replaces these keys of the DeepSpeed one: {homes}.")
    zero = dict(settings.get("zero_optimization", {}))
    if zero.setdefault("stage", stage or 2) not in (2, 3):
        raise _fault(f"its stage is {zero['stage']}. Use 2 or 3, or train.distributed=ddp.")
    if stage not in (None, zero["stage"]):
        raise _fault(f"its stage is {zero['stage']}, but {stage} was asked for. Remove one.")
    for offload in (zero.get("offload_optimizer", {}), zero.get("offload_param", {})):
        if offload.get("device") == "nvme" or offload.get("ratio", 1) != 1:
            raise _fault("offloading in part or to NVMe is not supported. Offload to the cpu.")
    # One slice per trainable, so that its gradient can be clipped as a whole.
    return {**settings, **_FIXED, "zero_optimization": {**zero, "sub_group_size": 2**62}}


def _take_out_precision_and_clipping(
    settings: dict[str, Any], optimizer: OptimizerConfig, compute_dtype: torch.dtype
) -> None:
    for key, dtype in _PRECISIONS.items():
        is_enabled = settings.pop(key, {}).get("enabled")
        if is_enabled not in (None, compute_dtype == dtype):
            name = str(compute_dtype).removeprefix("torch.")
            raise _fault(
                f"{key}.enabled is {str(is_enabled).lower()}, but the model computes in {name}. "
                'Make it "auto", and choose the precision with model.dtype.'
            )
    clipping = settings.pop("gradient_clipping", None)
    if clipping not in (None, optimizer.max_grad_norm or 0):
        raise _fault(
            f"gradient_clipping is {clipping}, but algorithm.max_grad_norm is "
            f'{optimizer.max_grad_norm}. Make it "auto", and set the latter.'
        )


def _read(path: Path) -> Mapping[str, Any]:
    try:
        settings = json.loads(path.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise _fault(f"cannot read {path} as JSON ({first_line(error)}).") from error
    if not isinstance(settings, dict):
        raise _fault(f"{path} must hold a JSON object.")
    return settings


def _without_auto(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if value not in ("auto", None)
    }


def _fault(message: str) -> InputError:
    return InputError(f"train.deepspeed_config: {message}")
