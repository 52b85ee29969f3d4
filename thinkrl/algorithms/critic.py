"""Making PPO's critic: a model of its own, or a head on the policy's trunk."""

from pathlib import Path

from transformers import PreTrainedModel

from thinkrl.models.config import ModelConfig
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.base import Policy
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.scalar import ScalarPolicy, ValueHead
from thinkrl.peft.adapters import check_trainable, load_for_training
from thinkrl.utils.errors import InputError

_KEY = "algorithm.critic_model"


def check_critic_model(
    name: str | None, policy_source: ModelSource, trust_remote_code: bool
) -> None:
    """Check, without loading weights, that a critic reads the same token ids as the policy."""
    if name is None or _is_value_head(name):
        return
    source = ModelSource.open(ModelConfig(name=name, trust_remote_code=trust_remote_code), _KEY)
    check_trainable(source, "scalar")
    vocabulary = source.tokenizer.get_vocab()
    if policy_source.tokenizer.get_vocab().items() - vocabulary.items():
        raise InputError(
            f"{_KEY}: '{name}' has another tokenizer than the policy, but a critic values the "
            "policy's own tokens. Remove the key; the model can still serve as a reward."
        )


def make_critic(
    policy: Policy,
    start: str | PreTrainedModel | Policy | None,
    share_trunk: bool | None,
    trust_remote_code: bool,
) -> Policy | ValueHead:
    """Return the critic. A value head is also attached to the policy.

    Args:
        policy: The policy to value.
        start: A model, the hub id or folder of one, a saved value head, or None for a new critic.
        share_trunk: Whether the critic is a value head. By default, a new critic is one under an
            adapter, where a second model would undo the saving in memory.
        trust_remote_code: Run Python code that comes with a named model.
    """
    if isinstance(start, Policy):
        return start
    if not isinstance(policy, CausalPolicy):
        raise InputError(f"A critic needs a causal language model, not a {type(policy).__name__}.")
    is_head = _is_value_head(start) if start is not None else share_trunk
    if share_trunk not in (None, is_head):
        kind = "a value head" if is_head else "a whole model"
        raise InputError(f"{_KEY} is {kind}, which contradicts share_trunk. Remove share_trunk.")
    if is_head or (is_head is None and policy.is_adapted):
        size = policy.head.in_features
        head = ValueHead(size) if start is None else ValueHead.from_pretrained(str(start))
        if head.in_features != size:
            raise InputError(f"{_KEY}: this value head belongs to a model of another size.")
        policy.value_head = head.to(policy.device)
        return head
    if start is None:
        if policy.is_adapted:
            raise InputError(
                f"Under an adapter, a separate critic needs {_KEY}. Name the base model."
            )
        return ScalarPolicy.from_trunk_of(policy)
    if isinstance(start, str):
        settings = ModelConfig(
            name=start, device=str(policy.device), trust_remote_code=trust_remote_code
        )
        start = load_for_training(ModelSource.open(settings, _KEY), "scalar")
    return ScalarPolicy.like(policy, start)


def _is_value_head(start: object) -> bool:
    return isinstance(start, str) and Path(start, ValueHead.FILE_NAME).is_file()
