"""Replies on disk, so that no call is paid for twice."""

import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import write_atomically


class ReplyCache:
    """One JSON file per reply, named by a hash of its request. Processes may share the folder.

    Args:
        folder: Where the files are. With None, nothing is kept.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = None if folder is None else folder.expanduser()
        try:
            if self._folder is not None:
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cache: {folder} must be a folder: {first_line(error)}") from error

    def get(self, request: Any) -> Any:
        """Return the reply to `request`, or None if there is none or its file is damaged."""
        if self._folder is None:
            return None
        try:
            return json.loads(_path(self._folder, request).read_bytes())
        except (OSError, ValueError):
            return None

    def keep(self, request: Any, reply: Any) -> Any:
        """Store `reply` and return it. If another got there first, return that, so all agree."""
        if self._folder is None:
            return reply
        path = _path(self._folder, request)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".lock", timeout=60):
            if (first := self.get(request)) is not None:
                return first
            write_atomically(path, json.dumps(reply))
        return reply


def _path(folder: Path, request: Any) -> Path:
    digest = hashlib.sha256(json.dumps(request, default=str).encode()).hexdigest()
    return folder / digest[:2] / f"{digest}.json"
