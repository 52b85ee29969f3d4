"""Making values fit the page's size limit."""

from typing import Any

from thinkrl.utils.pages import encode

_MAX_LENGTH = 16_384
_MIN_LENGTH = 32
_MAX_DEPTH = 12


def fit(value: Any, num_bytes: int) -> Any:
    """Shorten the texts and lists in `value` until it takes `num_bytes`. Each cut says so."""
    length = _MAX_LENGTH
    while length >= _MIN_LENGTH:
        if len(encode(shorter := _shorten(value, length, _MAX_DEPTH))) <= num_bytes:
            return shorter
        length //= 2
    return "[too large to show]"


def _shorten(value: Any, length: int, depth: int) -> Any:
    """Keep both ends, as a final answer comes last."""
    if isinstance(value, str) and len(value) > length + _MIN_LENGTH:
        gap = f" [... {len(value) - length:,} characters left out ...] "
        return value[: length // 2] + gap + value[-length // 2 :]
    if isinstance(value, list | dict) and depth == 0:
        return "[nested too deeply to show]"
    if isinstance(value, dict):
        return {key: _shorten(item, length, depth - 1) for key, item in value.items()}
    if isinstance(value, list):
        half = length // 16
        if len(value) > 2 * half + 1:
            value = [*value[:half], f"[... {len(value) - 2 * half:,} left out ...]", *value[-half:]]
        return [_shorten(item, length, depth - 1) for item in value]
    return value
