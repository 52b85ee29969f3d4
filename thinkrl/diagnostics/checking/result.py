"""What `thinkrl.check` returns."""

import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from thinkrl.utils.logging import logger

Status = Literal["ok", "skipped", "warning", "fault"]

_INDENT = 22
_MIN_WIDTH = 58


@dataclass(frozen=True)
class Item:
    """One thing that was checked.

    Attributes:
        name: What it is, such as `bad rows`.
        status: After a `fault`, the run would stop, or would learn nothing or the wrong thing.
        text: What was seen, and what to change.
    """

    name: str
    status: Status
    text: str

    def __str__(self) -> str:
        return self.format()

    def format(self, width: int | None = None) -> str:
        """Write the status, the name and the text in columns, with lines of about `width`."""
        lines = self.text.splitlines()
        if width is not None:
            wrapper = textwrap.TextWrapper(
                max(width - _INDENT, _MIN_WIDTH), break_long_words=False, break_on_hyphens=False
            )
            lines = [piece for line in lines for piece in wrapper.wrap(line)]
        status = self.status.upper() if self.status in ("warning", "fault") else self.status
        return f"{status:<8}{self.name} ".ljust(_INDENT) + f"\n{' ' * _INDENT}".join(lines)


@dataclass(frozen=True)
class CheckResult:
    """All that was checked, in order. Printing it gives what the command shows."""

    items: tuple[Item, ...]

    @property
    def faults(self) -> list[Item]:
        """What must be changed before the run."""
        return [item for item in self.items if item.status == "fault"]

    @property
    def passed(self) -> bool:
        """Whether there is no fault. There may be warnings."""
        return not self.faults

    def __str__(self) -> str:
        return "\n".join(map(str, self.items))


def verdict(name: str, text: str, is_ok: bool, status: Status, advice: str) -> Item:
    """Return an item that is ok, or else one that has `status` and ends with the advice."""
    return Item(name, "ok", text) if is_ok else Item(name, status, f"{text}\n{advice}")


@contextmanager
def without_warnings() -> Iterator[None]:
    """Hold back the warnings of a block whose items cover their subjects in full."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
