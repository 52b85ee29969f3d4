"""Refusing what a model's family cannot do, before its weights load."""

from collections.abc import Mapping
from dataclasses import replace

from thinkrl.models.config import ModelConfig
from thinkrl.models.family import Feature
from thinkrl.models.loading import ModelSource
from thinkrl.training.config.schema import Config, find_algorithm
from thinkrl.training.config.sections import RolloutConfig
from thinkrl.training.distributed.job import Strategy
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger

_SHARDED = ("fsdp", "deepspeed")
Asked = Mapping[Feature, str | None]
"""For each feature, the setting that asks for it, or None if nothing does."""


def open_paired(settings: ModelConfig, asked: Asked) -> ModelSource:
    """Open a model for a job: for text, if images were not asked for and would rule the job out."""
    model = ModelSource.open(settings)
    if model.processor is None or settings.vision is not None:
        return model
    if conflict := _find_conflict(model, asked):
        setting, reason = conflict
        logger.info(f"{settings.name} takes only text under {setting}. With images, {reason}")
        return replace(model, processor=None)
    return model


def check_pairing(model: ModelSource, asked: Asked) -> None:
    """Raise an `InputError` for the first feature that is asked for and cannot work."""
    if conflict := _find_conflict(model, asked):
        setting, reason = conflict
        raise InputError(
            f"{setting} does not work with {model.settings.name}, which is a "
            f"{model.family.name} model: {reason}"
        )


def asked_by_rollout(rollout: RolloutConfig) -> Asked:
    """Return what a `rollout` section needs of a model."""
    guide = rollout.denoising and rollout.denoising.guide
    return {
        "vllm": _if(rollout.sampler == "vllm", "rollout.sampler=vllm"),
        "environment": _if(rollout.environment, "rollout.environment"),
        "tree_search": _if(rollout.tree_width, "rollout.tree_width"),
        "thinking_budget": _if(rollout.thinking_budget, "rollout.thinking_budget"),
        "denoising": _if(rollout.denoising, "rollout.denoising"),
        "rank_head": _if(guide == "rank_head", "rollout.denoising.guide=rank_head"),
    }


def asked_by_run(config: Config, strategy: Strategy) -> Asked:
    """Return what a run needs of a model, under the strategy that its processes have joined."""
    algorithm, peft = config.algorithm, config.peft
    # One process may rehearse a sharded run, and a launcher may shard what the config leaves open.
    sharded = [name for name in (config.train.distributed, strategy) if name in _SHARDED]
    named = f"algorithm.name={algorithm.name}"
    is_scalar = find_algorithm(algorithm.name).policy_class.head_kind != "language"
    is_corrected = getattr(algorithm, "mismatch_correction", None)
    asked: dict[Feature, str | None] = {
        "critic": _if(getattr(algorithm, "has_critic", False), named),
        "scalar_head": _if(is_scalar, named),
        **asked_by_rollout(config.rollout),
        "mismatch_correction": _if(is_corrected, "algorithm.mismatch_correction"),
        "step_scorer": _if(config.step_scorer, "step_scorer"),
        "virtual_tokens": _if(peft and peft.prefix_length, f"peft.method={peft and peft.method}"),
        "sharding": f"train.distributed={sharded[0]}" if sharded else None,
        "written_answers": _if(not config.is_online, named),
    }
    if peft and getattr(getattr(algorithm, "masking", None), "rank_head", None):
        # An adapter cannot hold a new head, so the model must have one already.
        asked["rank_head"] = "algorithm.masking.rank_head with peft"
    return asked


def _find_conflict(model: ModelSource, asked: Asked) -> tuple[str, str] | None:
    for feature, setting in asked.items():
        if setting and (reason := model.family.why_not(feature, model)):
            return setting, reason
    return None


def _if(is_asked: object, setting: str) -> str | None:
    return setting if is_asked else None
