"""How much memory the KV cache may take, if the user does not say."""

import torch

from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.utils.accelerator import accelerator_of, free_memory

# The rest is for fragmentation, attention's gathered keys, and a pool's tensor while it is resized.
_SHARE_OF_A_CARD = 0.8
# Other programs need the host's memory too.
_SHARE_OF_THE_HOST = 0.5
# A draw with top-p holds about eight float32 copies of the logits.
_BYTES_PER_LOGIT = 32


def default_cache_bytes(policy: CausalPolicy, max_concurrent: int, max_tokens: int) -> int:
    """Return a share of the free memory, less the room for a prefill and a draw.

    The budget decides who waits, and so how sums are rounded. Free memory differs a little from
    one run to the next, so only its leading bits count: three on a card, and one on the host.
    """
    free, is_card = free_memory(policy.device), accelerator_of(policy.device) is not None
    dropped = max(0, free.bit_length() - (3 if is_card else 1))
    usable = int(
        (free >> dropped << dropped) * (_SHARE_OF_A_CARD if is_card else _SHARE_OF_THE_HOST)
    )
    # In a prefill, only one layer's activations exist at a time.
    working = max_tokens * policy.activation_bytes.layer + max_concurrent * logit_bytes(policy)
    # The working memory is that of the largest pass, which short prompts never reach.
    return max(usable // 8, usable - working - _autocast_bytes(policy))


def logit_bytes(policy: CausalPolicy) -> int:
    """Return what a draw holds for each row."""
    return _BYTES_PER_LOGIT * int(policy.model.config.get_text_config().vocab_size)


def plain_cache_bytes(policy: CausalPolicy, length: int) -> int:
    """Estimate from the config what transformers' own cache holds for a row of `length` tokens."""
    config, total = policy.model.config.get_text_config(), 0
    if not hasattr(config, "num_hidden_layers"):
        return 0
    kinds = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
    for layer, kind in zip(config.per_layer_config, kinds, strict=False):
        num_heads = getattr(layer, "num_attention_heads", None)
        if num_heads and kind not in ("linear_attention", "mamba", "conv"):
            head_size = getattr(layer, "head_dim", None) or layer.hidden_size // num_heads
            width = 2 * (getattr(layer, "num_key_value_heads", None) or num_heads) * head_size
            window = layer.sliding_window if kind == "sliding_attention" else None
            total += width * min(length, window or length)
    # Under autocast, rotary embeddings leave the keys in the weights' precision.
    return int(total * policy.model.dtype.itemsize)


def _autocast_bytes(policy: CausalPolicy) -> int:
    """Autocast keeps a narrow copy of each trained float32 weight while sampling lasts."""
    if policy.compute_dtype in (None, torch.float32):
        return 0
    cast = (w for w in policy.parameters() if w.requires_grad and w.dtype == torch.float32)
    return policy.precision.itemsize * sum(weight.numel() for weight in cast)
