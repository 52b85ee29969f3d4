"""Runs untrusted Python programs under limits, cut off from the machine's files and network."""

import json
import math
import os
import selectors
import signal
import socket
import subprocess  # nosec B404
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pydantic import PositiveFloat, PositiveInt

from thinkrl.config.settings import Settings
from thinkrl.integration.sandbox import bubblewrap
from thinkrl.utils.errors import InputError, ThinkRLError

MEGABYTE = 2**20

_LAUNCHER = Path(__file__).with_name("launcher.py").read_text(encoding="utf-8")
_ENVIRONMENT = {
    "PATH": f"{bubblewrap.PYTHON.parent}:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    # Each thread and each arena would take a share of the limits, by the number of cores.
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_PROBE = """
import json, os, resource, sys
if os.path.exists(input()):
    sys.exit("the machine's files are visible")
resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
try:
    os.fork()
except OSError:
    sys.exit()
sys.exit("the limit on processes does not hold")
"""


class SandboxConfig(Settings):
    """The limits on one run of a program."""

    timeout: PositiveFloat = 5.0
    """Seconds of CPU time, which a busy machine does not use up."""
    wall_timeout: PositiveFloat | None = None
    """Seconds on the clock, for a program that sleeps or waits. By default, 6 times `timeout`."""
    memory_mb: PositiveInt = 1024
    """Address space of each process."""
    processes: PositiveInt = 8
    """Processes and threads at one time, the program included."""
    output_mb: PositiveFloat = 8.0
    """Standard output and error together."""
    files_mb: PositiveFloat = 16.0
    """The size of one file, and of the whole working folder."""
    isolate: bool = True
    """False runs programs without bubblewrap, with all your rights to files and the network."""


@dataclass(frozen=True)
class Execution:
    """What one run of a program did.

    Attributes:
        stdout: Its output. It may hold control characters.
        stderr: Its error output, with the traceback if it raised.
        exit_code: Its exit status, or 128 plus the number of the signal that ended it.
        timed_out: Whether it passed either limit on time.
        truncated: Whether it passed the limit on output, and so was stopped.
        cpu_seconds: CPU time as the kernel counted it, the interpreter's start included.
    """

    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool
    truncated: bool
    cpu_seconds: float

    @property
    def ok(self) -> bool:
        """Whether it ended with status 0, inside the limits."""
        return self.exit_code == 0 and not self.timed_out and not self.truncated


class SandboxError(ThinkRLError):
    """The sandbox failed before the program began, so nothing is known of the program."""


class Sandbox:
    """Runs each program in a fresh interpreter, in an empty folder.

    Args:
        config: The limits.

    Raises:
        InputError: Programs cannot be run, or cannot be isolated, on this machine.
    """

    def __init__(self, config: SandboxConfig | None = None) -> None:
        self.config = config = config or SandboxConfig()
        if not sys.platform.startswith("linux"):
            raise InputError("Running a model's code needs Linux. Use a Linux machine or WSL 2.")
        self._isolation: list[str] = []
        try:
            if config.isolate:
                self._isolation = bubblewrap.command(math.ceil(config.files_mb * MEGABYTE))
            self._probe()
        except (SandboxError, FileNotFoundError) as error:
            fix = bubblewrap.FIX if config.isolate else "Raise the limits under `sandbox`."
            raise InputError(f"The code sandbox does not work here: {error}. {fix}") from error

    def run(
        self, source: str, stdin: str = "", *, channel: socket.socket | None = None
    ) -> Execution:
        """Run a program to its end or to a limit. Any number of threads may call this at once.

        Args:
            source: Python code, which runs as `__main__`.
            stdin: Its standard input.
            channel: Internal. A socket to give it as file descriptor 3.

        Raises:
            SandboxError: The program could not be started.
        """
        try:
            with ExitStack() as stack:
                return self._run(source, stdin, channel, stack)
        except OSError as error:
            raise SandboxError(f"the sandbox could not start ({error})") from error

    def _probe(self) -> None:
        with tempfile.NamedTemporaryFile() as outside:
            probe = self.run(_PROBE if self.config.isolate else "import json", outside.name)
        if probe.timed_out or probe.truncated or "MemoryError" in probe.stderr:
            raise InputError("The limits under `sandbox` are too low to start Python. Raise them.")
        if not probe.ok:
            raise SandboxError(_last_line(probe))

    def _run(
        self, source: str, stdin: str, channel: socket.socket | None, stack: ExitStack
    ) -> Execution:
        config = self.config
        texts = (f"{source}\n", stdin, "")
        job, given, info = (stack.enter_context(_file_of(text)) for text in texts)
        shared = [job.fileno(), *([channel.fileno()] if channel else [])]
        if config.isolate:
            folder, packages = bubblewrap.FOLDER, list(bubblewrap.package_mounts().values())
            prefix = [*self._isolation, "--info-fd", str(info.fileno())]
            shared.append(info.fileno())
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            prefix, packages = [], list(bubblewrap.package_mounts())
        numbers = [
            job.fileno(),
            channel.fileno() if channel else -1,
            math.ceil(config.timeout),
            config.memory_mb * MEGABYTE,
            math.ceil(config.files_mb * MEGABYTE),
            config.processes if config.isolate else 0,
        ]
        python = [str(bubblewrap.PYTHON), "-SPB", "-X", "utf8", "-c", _LAUNCHER]
        process = subprocess.Popen(  # nosec B603
            [*prefix, *python, ",".join(map(str, numbers)), *packages],
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=shared,
            cwd="/" if config.isolate else folder,
            env={**_ENVIRONMENT, "HOME": folder, "TMPDIR": folder},
            start_new_session=True,
        )
        execution = _Watch(stack.enter_context(process), info, config).finish()
        # The launcher empties this file just before the program begins.
        if os.fstat(job.fileno()).st_size:
            raise SandboxError(f"the sandbox could not start ({_last_line(execution)})")
        return execution


class _Watch:
    """Collects one process's output, and ends it at a limit."""

    def __init__(
        self, process: "subprocess.Popen[bytes]", info: IO[bytes], config: SandboxConfig
    ) -> None:
        self._process, self._info, self._config = process, info, config
        self._deadline = time.monotonic() + (config.wall_timeout or 6 * config.timeout)
        self._room = math.ceil(config.output_mb * MEGABYTE)
        self._pipes = selectors.PollSelector()
        self._stdout, self._stderr = bytearray(), bytearray()
        for pipe, output in ((process.stdout, self._stdout), (process.stderr, self._stderr)):
            if pipe is not None:
                # For a program that opens /dev/stdout. The pipe has no other name.
                os.fchmod(pipe.fileno(), 0o622)  # nosec B103
                self._pipes.register(pipe, selectors.EVENT_READ, output)

    def finish(self) -> Execution:
        is_late = False
        try:
            while self._room >= 0 and not is_late and not self._has_ended():
                self._read(0.05 if self._pipes.get_map() else 0.001)
                is_late = time.monotonic() > self._deadline
        finally:
            self._kill()
            _, status, usage = os.wait4(self._process.pid, 0)
            self._process.returncode = code = os.waitstatus_to_exitcode(status)
        while self._room >= 0 and self._read(0):
            pass
        code = 128 - code if code < 0 else code
        seconds = usage.ru_utime + usage.ru_stime
        # The kernel enforces the limit by clock ticks, which can run ahead of its exact count.
        limit = self._config.timeout * (0.5 if code == 128 + signal.SIGKILL else 1)
        return Execution(
            self._stdout.decode(errors="replace"),
            self._stderr.decode(errors="replace"),
            exit_code=code,
            timed_out=self._room >= 0 and (is_late or seconds > limit),
            truncated=self._room < 0,
            cpu_seconds=seconds,
        )

    def _has_ended(self) -> bool:
        # Left unreaped, the process keeps its id from being given to another.
        return bool(os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def _read(self, seconds: float) -> bool:
        ready = self._pipes.select(seconds)
        for key, _ in ready:
            if chunk := os.read(key.fd, 65536):
                key.data.extend(chunk[: max(self._room, 0)])
                self._room -= len(chunk)
            else:
                self._pipes.unregister(key.fileobj)
        return bool(ready)

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            try:
                first = json.loads(os.pread(self._info.fileno(), 4096, 0))["child-pid"]
            except ValueError:
                os.killpg(self._process.pid, signal.SIGKILL)
            else:
                # A namespace's first process takes all the others with it, and bubblewrap waits.
                if not self._has_ended():
                    os.kill(first, signal.SIGKILL)


def _file_of(text: str) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(text.encode(errors="replace"))
    file.seek(0)
    os.fchmod(file.fileno(), 0o444)  # For a program that opens /dev/stdin. The file has no name.
    return file


def _last_line(execution: Execution) -> str:
    return execution.stderr.strip().rpartition("\n")[2] or f"exit status {execution.exit_code}"
