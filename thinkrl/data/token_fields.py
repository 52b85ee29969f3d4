"""Fields that read as tuples, and are stored as packed numbers in an eighth of the memory."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinkrl.utils.errors import InputError


class TokenField:
    """Stands in for a dataclass's field of one number for each token.

    The tuple is made when it is first read, and kept, so that a loop over its indices is linear.

    Args:
        name: The field's name.
        code: The `struct` code of its numbers.
    """

    def __init__(self, name: str, code: str) -> None:
        self.name, self._key, self._code = name, f"_{name}", code

    def __get__(self, record: object, owner: type | None = None) -> Any:
        if record is None:
            return self
        state = vars(record)
        if self.name not in state:
            array = self.array(record)
            state[self.name] = None if array is None else tuple(array.tolist())
        return state[self.name]

    def __set__(self, record: object, values: Sequence[Any] | None) -> None:
        vars(record).pop(self.name, None)
        try:
            vars(record)[self._key] = None if values is None else _packed(values, self._code)
        except struct.error as error:
            raise InputError(f"A trace's {self.name} must be numbers: {error}.") from error

    def array(self, record: object) -> NDArray[Any] | None:
        """Return the numbers as a read-only array, without a copy."""
        packed = vars(record)[self._key]
        return None if packed is None else np.frombuffer(*packed)


def _packed(values: Sequence[Any] | NDArray[Any], code: str) -> tuple[bytes, str]:
    """Return bytes, which pickle does not copy as it does an array, and their type's code."""
    if isinstance(values, np.ndarray) and values.dtype == code:
        data = values.tobytes()
    else:
        try:
            # This is several times as quick as `np.array`.
            data = struct.Struct(f"{len(values)}{code}").pack(*values)
        except struct.error:
            if code != "i":
                raise
            return _packed(values, "q")
    if code == "d":
        with np.errstate(over="ignore"):
            single = np.frombuffer(data, code).astype("f")
        if (single == np.frombuffer(data, code)).all():
            return single.tobytes(), "f"
    return data, code
