"""The package's logger, and safe display of text that came from users or models."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console

from thinkrl.utils.secrets import without_keys
from thinkrl.utils.stopping import hang_up
from thinkrl.utils.terminal import ClosableStream


class _Console(Console):
    """Lets a run save when its terminal has closed, where a failed write would end it."""

    @property
    def file(self) -> Any:
        return ClosableStream(super().file, hang_up)

    @file.setter
    def file(self, new_file: Any) -> None:
        self._file = new_file


def _mask_keys(record: logging.LogRecord) -> bool:
    record.msg, record.args = without_keys(record.getMessage()), ()
    return True


logger = logging.getLogger("thinkrl")
logger.addFilter(_mask_keys)
console: Console = _Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
"""Messages and the progress bar share it, so that neither overwrites the other."""

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class WarnOnce:
    """Logs a warning the first time that its topic comes up, and stays quiet afterwards."""

    def __init__(self) -> None:
        self._topics: set[str] = set()
        self._collected: dict[str, str] | None = None

    def __call__(self, topic: str, message: str) -> None:
        """Log `message`, unless `topic` has been warned about already."""
        if self._collected is not None:
            self._collected.setdefault(topic, message)
        elif topic not in self._topics:
            logger.warning(message)
        self._topics.add(topic)

    @contextmanager
    def collected(self) -> Iterator[dict[str, str]]:
        """Gather a block's first message on each topic, old or new, instead of logging it."""
        self._collected = {}
        try:
            yield self._collected
        finally:
            self._collected = None


def printable(text: str) -> str:
    """Spell out control characters, so that text cannot send commands to a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = printable(f"{'Warning: ' if is_warning else ''}{record.getMessage()}")
        console.print(text, style="yellow" if is_warning else None)


def log_to_console() -> None:
    """Show the package's notes and warnings on standard error, for the command line."""
    logger.handlers = [_ConsoleHandler()]
    logger.setLevel(logging.INFO)
