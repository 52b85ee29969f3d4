"""How many tokens a training pass takes, if the user does not say."""

from collections.abc import Sequence

from thinkrl.models.policies.base import Policy
from thinkrl.utils.accelerator import accelerator_of

CPU_BUDGET, GPU_BUDGET = 1280, 16384
_LEAST_ON_A_GPU = 1024
# A gradient and AdamW's two moments in float32, and the half-precision copy that autocast keeps.
_BYTES_PER_TRAINED_WEIGHT = 14
# A layer stores about this much for each number that enters or leaves a matmul.
_BYTES_PER_FEATURE = 4
_SHARE_OF_FREE_MEMORY = 0.75


def default_token_budget(policies: Sequence[Policy]) -> int:
    """Return what should fit. A CPU is kept busy by small passes, and a GPU only by large ones.

    Args:
        policies: All that an algorithm holds, with their weights loaded and nothing trained yet.
    """
    if (card := accelerator_of(policies[0].device)) is None:
        return CPU_BUDGET
    trained = {w for policy in policies for w in policy.parameters() if w.requires_grad}
    free = card.free_memory() - _BYTES_PER_TRAINED_WEIGHT * sum(
        weight.numel() for weight in trained
    )
    per_token = _BYTES_PER_FEATURE * sum(
        policy.features_per_token
        for policy in policies
        if any(weight.requires_grad for weight in policy.parameters())
    )
    fitting = max(_LEAST_ON_A_GPU, int(_SHARE_OF_FREE_MEMORY * free / max(1, per_token)))
    return min(GPU_BUDGET, 1 << fitting.bit_length() - 1)
