"""Leaving out the fields of a request that a model refuses, as OpenAI's reasoning models do."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from thinkrl.utils.logging import WarnOnce

_UNSUPPORTED = re.compile(r"unsupported|(not|n't) support", re.IGNORECASE)
_LIMIT, _NEWER_LIMIT = "max_tokens", "max_completion_tokens"
_SAMPLING = ("temperature", "top_p")


class RefusedFields:
    """Learns from a server's errors, as a model's name does not say what it takes.

    Args:
        model: Its name, for messages.
        fixed: The fields that the user has set, which are sent as they are.
    """

    def __init__(self, model: str, fixed: Collection[str]) -> None:
        self._model = model
        self._fixed = fixed
        self._refused: set[str] = set()
        self._warn = WarnOnce()

    def fit(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return a request without what has been refused so far."""
        fitted = {name: value for name, value in body.items() if name not in self._refused}
        if _LIMIT in body and _LIMIT not in fitted:
            fitted.setdefault(_NEWER_LIMIT, body[_LIMIT])
        return fitted

    def learn(self, sent: Mapping[str, Any], reason: str) -> bool:
        """Note the fields that an error calls unsupported, and return whether it names any."""
        if not _UNSUPPORTED.search(reason):
            return False
        named = {name for name in (_LIMIT, *_SAMPLING) if name in sent and name in reason}
        named -= set(self._fixed)
        for name in sorted(named - {_LIMIT}):
            message = f"{self._model} refuses {name}={sent[name]}, so it samples with its default."
            self._warn(name, message)
        self._refused |= named
        return bool(named)
