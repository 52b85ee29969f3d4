"""A folder of stored inputs. Each is named by its content, so storing it again changes nothing."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import explaining_writes


class InputFolder:
    """It is made when the first input is added."""

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().absolute()
        self._missing = [p for p in (self._path, *self._path.parents) if not p.exists()]
        self._added: list[Path] = []

    def add(self, kind: str, write: Callable[[Path], object], hashed: str = "*") -> Path:
        """Have `write` fill a new folder, and return it. The files that match `hashed` name it."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            staging = Path(mkdtemp(prefix=".", suffix=".partial", dir=self._path))
        except OSError as error:
            raise InputError(f"Cannot write to {self._path} ({first_line(error)}).") from error
        try:
            with explaining_writes(self._path):
                (content := staging / kind).mkdir()
                write(content)
                digest = hashlib.blake2b(digest_size=6)
                for path in sorted(filter(Path.is_file, content.rglob(hashed))):
                    with path.open("rb") as file:
                        digest.update(hashlib.file_digest(file, "sha256").digest())
            target = self._path / f"{kind}-{digest.hexdigest()}"
            try:
                self._added.append(content.rename(target))
            except OSError:
                # An earlier call, or another rank, has stored the same.
                if not target.is_dir():
                    raise
            return target
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def remove_unless_in(self, text: str) -> None:
        """Remove what was added and is not named in a config's text, and any folders left empty."""
        for path in self._added:
            if path.name not in text:
                shutil.rmtree(path, ignore_errors=True)
        for path in self._missing:
            with suppress(OSError):
                path.rmdir()
