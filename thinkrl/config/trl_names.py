"""What to tell someone who has written one of TRL's or peft's settings in a config."""

from collections.abc import Collection

_BATCH = (
    "part of rollout.prompts_per_step, which is per_device_train_batch_size x processes x "
    "gradient_accumulation_steps / num_generations. Offline, train.batch_size is that product"
)
_NAMES: dict[str, str] = {
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "num_generations": "rollout.samples_per_prompt",
    "num_iterations": "algorithm.epochs",
    "steps_per_generation": "algorithm.minibatches, with rollout.prompts_per_step",
    "per_device_train_batch_size": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "generation_batch_size": "rollout.prompts_per_step times rollout.samples_per_prompt",
    "max_completion_length": "rollout.max_new_tokens",
    "lr_scheduler_type": "train.lr_schedule",
    "warmup_ratio": "train.warmup_steps, as a number of steps",
    "adam_beta1": "the first of algorithm.adam_betas",
    "adam_beta2": "the second of algorithm.adam_betas",
    "adam_epsilon": "algorithm.adam_eps",
    "optim": "optimizer.name",
    "bf16": "model.dtype=bfloat16",
    "fp16": "model.dtype=float16",
    "use_cpu": "model.device=cpu",
    "model_name_or_path": "model.name",
    "processing_class": "model.tokenizer",
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "shuffle_dataset": "data.shuffle",
    "epsilon": "algorithm.clip_low",
    "epsilon_high": "algorithm.clip_high",
    "delta": "algorithm.dual_clip",
    "loss_weights": "algorithm.loss, which has a weight for each term",
    "sapo_temperature_pos": "the first of algorithm.gate_temperatures",
    "sapo_temperature_neg": "the second of algorithm.gate_temperatures",
    "multi_objective_aggregation": "algorithm.normalize_each_reward",
    "sync_ref_model": "algorithm.reference_sync_every",
    "ref_model_sync_steps": "algorithm.reference_sync_every",
    "ref_model_mixup_alpha": "algorithm.reference_sync_rate",
    "importance_sampling_level": "algorithm.objective, with sequence_clip",
    "scale_rewards": "algorithm.advantage_scale",
    "use_bias_correction_kl": "algorithm.kl_estimator, with k3_times_ratio",
    "mask_truncated_completions": "algorithm.mask_truncated",
    "reward_funcs": "rewards",
    "reward_weights": "the weight of each entry of rewards",
    "tools": "rollout.environment",
    "environment_factory": "rollout.environment",
    "chat_template_kwargs": "data.chat_template_options",
    "peft_config": "peft",
    "lora_r": "peft.r",
    "lora_alpha": "peft.alpha",
    "use_dora": "peft.method, with dora",
    "use_vllm": "rollout.sampler, with vllm",
    "vllm_mode": "rollout.vllm.colocate",
    "vllm_server_base_url": "rollout.vllm.url",
    "vllm_importance_sampling_mode": "algorithm.mismatch_correction",
    "vllm_importance_sampling_clip_max": "algorithm.mismatch_max",
    "gradient_checkpointing": "train.activation_checkpointing",
    "save_steps": "train.save_every",
    "save_total_limit": "train.keep_checkpoints",
    "eval_steps": "train.eval_every",
    "load_best_model_at_end": "train.keep_best, with an export of that checkpoint",
    "early_stopping_patience": "train.early_stopping",
    "report_to": "train.trackers",
    "fsdp": "train.distributed",
    "deepspeed": "train.distributed, with train.deepspeed_config",
    "resume_from_checkpoint": "thinkrl train --resume",
    "push_to_hub": "thinkrl export --push",
    "hub_model_id": "thinkrl export --push",
    "teacher_model": "teacher.name",
    "lmbda": "algorithm.on_policy",
    "center_rewards_coefficient": "algorithm.center_coef",
    "simpo_gamma": "algorithm.margin",
}
_NOTHING_TO_SET = {
    **dict.fromkeys(("packing", "padding_free"), "rows are always packed"),
    "log_completions": "every completion is logged",
    "logging_steps": "every step is logged",
    "remove_unused_columns": "rewards get every column",
    "task_type": "the algorithm decides it",
    "cpo_alpha": "simpo has no SFT term",
    **dict.fromkeys(("lora_dropout", "disable_dropout"), "dropout is always off"),
}
# What these mean depends on the algorithm: the first of the keys that it has.
_BY_ALGORITHM = {
    "beta": {
        "kl_coef": "algorithm.kl_coef",
        "odds_coef": "algorithm.odds_coef",
        "divergence": "algorithm.divergence, with algorithm.jsd_beta",
    },
    "loss_type": {
        "aggregation": "algorithm.aggregation and algorithm.objective, or an algorithm.name",
        "loss": "algorithm.loss, or an algorithm.name",
    },
}


def trl_hint(key: str, algorithm_keys: Collection[str] = ()) -> str | None:
    """Return where one of TRL's settings goes, given the keys of the config's algorithm."""
    if key in _NOTHING_TO_SET:
        return f"TRL's {key} has nothing to set here, as {_NOTHING_TO_SET[key]}. Remove it."
    own = _NAMES.get(key) or ("algorithm.name" if key == "loss_type" else None)
    choices = _BY_ALGORITHM.get(key, {}).items()
    own = next((text for name, text in choices if name in algorithm_keys), own)
    return own and f"TRL's {key} is {own}."
