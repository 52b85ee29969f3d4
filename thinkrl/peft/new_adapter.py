"""Adding the adapter that a `peft` section describes to a model."""

import math
import re
from typing import Any

from transformers import PreTrainedModel

from thinkrl.models.loading import Head, ModelSource
from thinkrl.peft.config import PeftConfig
from thinkrl.peft.expert_targets import ExpertTargets
from thinkrl.utils.errors import InputError, first_line


def attach_new_adapter(
    model: PreTrainedModel, source: ModelSource, head: Head, config: PeftConfig, num_updates: int
) -> Any:
    """Wrap `model` in an untrained adapter. `load_for_training` describes the arguments."""
    import peft

    task_type = "CAUSAL_LM" if head == "language" else "SEQ_CLS"
    try:
        settings = _peft_config(config, task_type, num_updates)
        frozen = source.family.frozen_modules(model, source)
        experts = ExpertTargets(model, config, frozen)
        experts.apply(settings)
        if names := "|".join(map(re.escape, [*frozen, *experts.linear_routers])):
            settings.exclude_modules = rf"({names})(\..*)?"
        return peft.get_peft_model(model, settings, revision=source.settings.revision).eval()
    except ValueError as error:
        raise InputError(f"peft: {first_line(error)}") from error


def _peft_config(config: PeftConfig, task_type: str, num_updates: int) -> Any:
    import peft

    if config.prefix_length:
        kind = peft.PrefixTuningConfig
        if config.method == "p_tuning":
            kind = peft.PromptEncoderConfig
        return kind(task_type=task_type, num_virtual_tokens=config.num_virtual_tokens)
    targets = config.target_modules and list(config.target_modules)
    if config.method == "ia3":
        feedforward = config.feedforward_modules and list(config.feedforward_modules)
        if targets and feedforward is None:
            feedforward = []
        return peft.IA3Config(
            task_type=task_type, target_modules=targets, feedforward_modules=feedforward
        )
    shared = {
        "task_type": task_type,
        "target_modules": targets or "all-linear",
        "lora_alpha": config.alpha or 2 * config.r,
    }
    if config.method != "adalora":
        return peft.LoraConfig(r=config.r, use_dora=config.method == "dora", **shared)
    # Pruning needs the gradient of one earlier update.
    num_updates = max(2, num_updates)
    # The first tenth of the run has the full rank, and the last third the final one.
    return peft.AdaLoraConfig(
        target_r=config.r,
        init_r=config.initial_r or math.ceil(1.5 * config.r),
        orth_reg_weight=config.orthogonality_coef,
        total_step=num_updates,
        tinit=num_updates // 10,
        tfinal=num_updates // 3,
        deltaT=max(1, num_updates // 100),
        **shared,
    )
