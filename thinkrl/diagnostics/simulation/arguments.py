"""The tensors among an operator's arguments and results.

torch's pytree does the same for any container, at several times the cost of a small operator.
"""

from collections.abc import Callable
from typing import Any


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """Return nested lists, tuples and dicts with `function` applied to all else in them."""
    if isinstance(value, list):
        return [map_values(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_values(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_values(function, item) for key, item in value.items()}
    return function(value)
