"""Writing to a terminal or a pipe that may be closed at any time."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

_CLOSED = (errno.EIO, errno.EPIPE)


class ClosableStream:
    """A stream that asks what to do when its other end has gone.

    Args:
        stream: What is written to.
        can_go_on: Called then. If it returns true, this and all later output is dropped.
    """

    def __init__(self, stream: IO[str], can_go_on: Callable[[], bool]) -> None:
        self._stream = stream
        self._can_go_on = can_go_on

    def write(self, text: str) -> int:
        with self._unless_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        """Flush the stream, unless it has closed."""
        with self._unless_closed():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _CLOSED or not self._can_go_on():
                raise
            with suppress(OSError, ValueError):
                _discard(self._stream.fileno())
            discard_closed_output()


def has_terminal_closed() -> bool:
    """Return whether standard error is a terminal that has closed. A progress bar falls silent."""
    with suppress(AttributeError, ValueError):  # It need not be a file.
        return _is_closed(sys.stderr.fileno())
    return False


def discard_closed_output() -> None:
    """Drop what is written to a closed terminal from now on, by libraries and users' code too."""
    for descriptor in filter(_is_closed, (1, 2)):
        _discard(descriptor)


def _is_closed(descriptor: int) -> bool:
    try:
        os.write(descriptor, b"")
    except OSError as error:
        return error.errno in _CLOSED
    return False


def _discard(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
