"""Runs a program, and ends it with all its processes once its owner is gone, even by SIGKILL.

`start_watched` runs this file as the leader of a new process group, with the owner's process id,
any folder to remove at the end, and the command. It imports only the standard library.
"""

import os
import shutil
import signal
import subprocess  # nosec B404
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

GRACE_SECONDS = 5
EXITED = "It exited with status"
"""Starts the line of the error output that reports how the program has ended."""
_POLL_SECONDS = 0.1


def watch(owner: int, scratch: str, command: Sequence[str]) -> None:
    """Wait for SIGTERM, or for the end of the owner or the program. Then kill the whole group."""
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    try:
        program = subprocess.Popen(command)  # nosec B603
        # A pipe would stay open in the owner's forks, and the kernel's death signal follows a
        # thread, not a process.
        while not signals and os.getppid() == owner and program.poll() is None:
            time.sleep(_POLL_SECONDS)
        if program.returncode is not None:
            print(f"\n{EXITED} {program.returncode}.", file=sys.stderr, flush=True)
        os.killpg(0, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            program.wait(GRACE_SECONDS)
    except OSError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    watch(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
