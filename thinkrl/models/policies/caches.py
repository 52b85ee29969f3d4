"""Freeing what samplers have cached for a policy, before its training needs the memory."""

from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

from thinkrl.models.policies.base import Policy


class CacheHolder(Protocol):
    """Holds memory that it can do without."""

    def release_cache(self) -> None:
        """Free that memory."""


# Not an attribute of the policy, whose copies would take the samplers along.
_HOLDERS: WeakKeyDictionary[Policy, WeakSet[CacheHolder]] = WeakKeyDictionary()


def release_before_training(policy: Policy, holder: CacheHolder) -> None:
    """Have `holder` free its cache whenever the policy scores with gradients."""
    _HOLDERS.setdefault(policy, WeakSet()).add(holder)


def release_caches(policy: Policy) -> None:
    """Free the policy's caches."""
    for holder in _HOLDERS.get(policy, ()):
        holder.release_cache()
