"""Noticing that a policy has changed, and with it what its KV cache should hold.

Version counters would not do: fused optimisers and writes to `.data` pass them by.
"""

from itertools import chain

import torch
from torch import Tensor

from thinkrl.models.policies.causal import CausalPolicy

# A prime, so that weights which trade places also change columns.
_COLUMNS = 1021
_PLAIN = (bool, int, float, str, torch.dtype)


def checksum(policy: CausalPolicy) -> Tensor:
    """Sum the bits of each weight and buffer in columns. It reads what one decoding pass reads."""
    sums = []
    for tensor in chain(policy.model.parameters(), policy.model.buffers()):
        data = tensor.data.contiguous().view(-1).view(torch.uint8)
        if len(data) % 8 or data.storage_offset() % 8:
            data = torch.cat([data, data.new_zeros(-len(data) % 8)])
        words = data.view(torch.int64)
        whole = len(words) - len(words) % _COLUMNS
        sums += [words[:whole].view(-1, _COLUMNS).sum(0), words[whole:]]
    return torch.cat([part.to(policy.device) for part in sums])


def settings_of(policy: CausalPolicy) -> list[object]:
    """List all else that decides a forward pass, such as the active adapters, scales and hooks."""
    kind = policy.device.type
    settings: list[object] = [torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)]
    settings += [(weight.dtype, weight.device) for weight in policy.parameters()]
    for owner in (*policy.modules(), policy.model.config, policy.model.config.get_text_config()):
        for name, value in vars(owner).items():
            if isinstance(value, _PLAIN) and name != "training":
                settings.append((name, value))
            elif isinstance(value, dict) and value:
                settings.append((name, [(key, _plain(own)) for key, own in value.items()]))
            elif isinstance(value, list | tuple) and value:
                settings.append((name, [*map(_plain, value)]))
    return settings


def _plain(value: object) -> object:
    return value if isinstance(value, _PLAIN) else type(value)
