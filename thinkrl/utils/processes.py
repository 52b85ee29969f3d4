"""Running a program that must leave no process behind."""

import os
import signal
import subprocess  # nosec B404
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from thinkrl.utils import watchdog


def start_watched(
    command: Sequence[str],
    scratch: str,
    variables: Mapping[str, str],
    stdin: IO[bytes] | int,
    stdout: IO[bytes],
    stderr: IO[bytes],
) -> subprocess.Popen[bytes]:
    """Start a command under a `watchdog`, and return that. It removes any folder `scratch`."""
    watch = [sys.executable, "-I", "-S", watchdog.__file__, str(os.getpid()), scratch]
    # In a session of its own it misses the terminal's Ctrl-C, which is the run's to handle.
    return subprocess.Popen(  # nosec B603
        [*watch, *command],
        env=variables,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )


def kill_group(leader: subprocess.Popen[bytes]) -> None:
    """Kill a watchdog and all its processes at once. It may have been killed itself."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
