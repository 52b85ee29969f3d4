"""What a run asks of its model's family."""

from thinkrl.models.compatibility import Asked, asked_if
from thinkrl.models.family import Feature
from thinkrl.rollouts.config import asked_by_rollout
from thinkrl.training.job import Strategy
from thinkrl.training.schema import Config, find_algorithm

_SHARDED = ("fsdp", "deepspeed")


def asked_by_run(config: Config, strategy: Strategy) -> Asked:
    """Return what a run needs of a model, under the strategy that its processes have joined."""
    algorithm, peft = config.algorithm, config.peft
    # One process may check a sharded run, and a launcher may shard what the config leaves open.
    sharded = [name for name in (config.train.strategy, strategy) if name in _SHARDED]
    sizes = ("tensor_parallel", "expert_parallel", "context_parallel")
    divided = next((key for key in sizes if getattr(config.train, key) > 1), None)
    named = f"algorithm.name={algorithm.name}"
    is_scalar = find_algorithm(algorithm.name).policy_class.head_kind != "language"
    is_corrected = algorithm.needs_sampler_logprobs
    asked: dict[Feature, str | None] = {
        "critic": asked_if(algorithm.has_critic, named),
        "scalar_head": asked_if(is_scalar, named),
        **asked_by_rollout(config.rollout),
        "mismatch_correction": asked_if(is_corrected, "algorithm.mismatch_correction"),
        "teacher": asked_if(config.teacher, "teacher"),
        "step_scorer": asked_if(config.step_scorer, "step_scorer"),
        "virtual_tokens": asked_if(
            peft and peft.prefix_length, f"peft.method={peft and peft.method}"
        ),
        "sharding": f"train.distributed={sharded[0]}" if sharded else None,
        "deepspeed": asked_if("deepspeed" in sharded, "train.distributed=deepspeed"),
        "model_parallel": asked_if(divided, f"train.{divided}"),
        "written_answers": asked_if(not config.is_online, named),
    }
    if peft and algorithm.needs_rank_head:
        # An adapter cannot hold a new head, so the model must have one already.
        asked["rank_head"] = "algorithm.masking.rank_head with peft"
    return asked


def asked_of_teacher(config: Config, strategy: Strategy) -> Asked:
    """Return what a run needs of its teacher, which is laid out as the student is."""
    asked = asked_by_run(config, strategy)
    return {name: asked[name] for name in ("teacher", "sharding", "deepspeed", "model_parallel")}
