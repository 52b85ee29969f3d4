"""Reading a run's logs, which may be huge, damaged, or still being written."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinkrl.utils.jsonl import parse_line, whole_lines

Line = dict[str, Any]

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_STEP = re.compile(rb'\{"step": ?(\d{1,15})[,}]')


class Log:
    """A JSON Lines file in the order of its steps, as far as it went when it was opened.

    A step is found by bisection, so the cost of reading it does not grow with the run.

    Attributes:
        size: Its bytes; 0 if there is no such file.
        num_damaged: The whole lines that were read so far and made no sense.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = path.stat().st_size if path.is_file() else 0
        self.num_damaged = 0

    def lines(self, span: range | None = None) -> Iterator[Line]:
        """Yield the lines that start in a span of bytes, or all of them."""
        for raw in whole_lines(self.path, range(self.size) if span is None else span):
            text = raw.decode(errors="replace")
            line = parse_line(text, _DECODER.decode) if _STEP.match(raw) else None
            if line is None:
                self.num_damaged += not raw.isspace()
            else:
                yield line

    def span(self, step: int) -> range:
        """Return the bytes in which the lines of `step` start."""
        return range(self._offset_of(step), self._offset_of(step + 1))

    def step_from(self, step: int) -> int | None:
        """Return the first logged step that is not before `step`."""
        return next(self._steps_after(self._offset_of(step)), None)

    def last_step(self) -> int | None:
        """Return the step of the last whole line."""
        tail = 4096
        while not (steps := list(self._steps_after(max(self.size - tail, 0)))) and tail < self.size:
            tail *= 4
        return steps[-1] if steps else None

    def _offset_of(self, step: int) -> int:
        return bisect_left(range(self.size), step, key=lambda at: next(self._steps_after(at), step))

    def _steps_after(self, offset: int) -> Iterator[int]:
        matches = map(_STEP.match, whole_lines(self.path, range(offset, self.size)))
        return (int(match[1]) for match in matches if match)
