"""Any optimiser's state as nested dicts of tensors and JSON values, so that nothing is pickled."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from thinkrl.utils.errors import InputError

_SEQUENCES = {"$list": list, "$tuple": tuple}


def to_saved(value: Any, save: Callable[[Tensor], Any]) -> Any:
    """Return a part of the state for a checkpoint, with each tensor as `save` gives it."""
    if isinstance(value, Tensor):
        return save(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_saved(item, save) for key, item in value.items()}
    for mark, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {mark: {str(i): to_saved(item, save) for i, item in enumerate(value)}}
    raise InputError(
        f"optimizer: its state holds a {type(value).__name__}, which a checkpoint cannot store. "
        "Keep the state in tensors, numbers, lists and dicts with text keys."
    )


def from_saved(value: Any, place: Callable[[Tensor], Tensor]) -> Any:
    """Undo `to_saved`, with each tensor as `place` gives it."""
    if not isinstance(value, Mapping):
        return place(value) if isinstance(value, Tensor) else value
    for mark, kind in _SEQUENCES.items():
        if mark in value:
            return kind(from_saved(item, place) for item in value[mark].values())
    return {key: from_saved(item, place) for key, item in value.items()}
