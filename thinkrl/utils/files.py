"""Writes that either happen whole or not at all."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from thinkrl.utils.errors import InputError, ThinkRLError, first_line

_PARTIAL, _REPLACED = ".partial", ".replaced"
_READ_AND_WRITE = 0o666


class WriteError(ThinkRLError):
    """The file system refused a write, as when the disk is full."""


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file, which takes the name `path` once the block has written it."""
    staging = _hidden(path, _PARTIAL)
    file = staging.open("wb")
    try:
        yield file
        file.close()
        flush_to_disk(staging)
        staging.replace(path)
    finally:
        # On a full disk, closing fails too, which must not hide the block's own error.
        with suppress(OSError):
            file.close()
        with suppress(OSError):
            staging.unlink()


def write_atomically(path: Path, text: str) -> None:
    """Replace a text file, so that a crash leaves the old content or the new."""
    with atomic_file(path) as file:
        file.write(text.encode())


def write_output(path: Path, text: str) -> None:
    """Call `write_atomically`, and raise a `WriteError` if the file system refuses."""
    with explaining_writes(path):
        write_atomically(path, text)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the name `path` once the block has filled it."""
    staging, replaced = _hidden(path, _PARTIAL), _hidden(path, _REPLACED)
    for leftover in (staging, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        # safetensors ignores the umask, and lets only the owner read. Not every disk has modes.
        for weights in staging.rglob("*.safetensors"):
            with suppress(OSError):
                weights.chmod(staging.stat().st_mode & _READ_AND_WRITE)
        for file in staging.rglob("*"):
            if file.is_file():
                flush_to_disk(file)
        _flush_names(staging)
        if path.exists():
            path.rename(replaced)
        staging.rename(path)
        _flush_names(path.parent)
        if replaced.exists():
            replaced.rename(staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_atomically(folder: Path) -> None:
    """Remove a folder, so that a crash leaves no part of it under its name."""
    doomed = _hidden(folder, _PARTIAL)
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def clear_leftovers(parent: Path) -> None:
    """Remove the folders that a crash left half written, and put back any that it left aside."""
    for replaced in parent.glob(f".*{_REPLACED}"):
        path = parent / replaced.name[1:].removesuffix(_REPLACED)
        if path.exists():
            shutil.rmtree(replaced, ignore_errors=True)
        else:
            replaced.rename(path)
    for staging in parent.glob(f".*{_PARTIAL}"):
        shutil.rmtree(staging, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content would survive a power cut."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    """Turn the file system's refusal of a write to `path`, or into it, into a `WriteError`."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers give the number only in the text of an exception of their own.
        quoted = re.search(r"\(os error (\d+)\)", str(error))
        number = int(quoted[1]) if quoted else getattr(error, "errno", None)
        if not isinstance(number, int):
            raise
        is_full = number in (errno.ENOSPC, errno.EDQUOT)
        fix = "The disk is full: free some space." if is_full else "Check the disk and its limits."
        raise WriteError(f"Could not write {path} ({os.strerror(number)}). {fix}") from error


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


def _flush_names(folder: Path) -> None:
    # Not every system can open or flush a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folders_above(out: Path) -> None:
    """Make any missing folders above a new file, or raise an `InputError`."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot make {out.parent} ({first_line(error)}).") from error
