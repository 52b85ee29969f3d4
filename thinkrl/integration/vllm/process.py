"""A vLLM server that lives no longer than the process that started it."""

import os
import re
import secrets
import shutil
import socket
import subprocess  # nosec B404
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from thinkrl.integration.vllm.config import KEY_VARIABLE, VLLMConfig
from thinkrl.integration.vllm.server import find_program, server_command
from thinkrl.utils import watchdog
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.processes import kill_group, start_watched
from thinkrl.utils.secrets import remember_keys, without_keys

_HOST = "127.0.0.1"
# Under these, vLLM's workers would look for the trainer's rendezvous in place of their own.
_LAUNCHER_VARIABLE = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")
_ERROR_LINE = re.compile(r"\b\w*(?:Error|Exception): .*|\berror: .*")
# vLLM's front end ends with this, after the engine has logged the cause.
_ECHO = "See root cause above"


class ServerExitError(ThinkRLError):
    """A server that ThinkRL started has ended. The message has the last error in its log."""


def check_startable(config: VLLMConfig) -> None:
    """Refuse an `executable` or `args` with which no server could be started."""
    program = find_program(config.executable, "rollout.vllm.executable")
    try:
        server_command(program, "", _HOST, 0, "gloo", config.args)
    except InputError as error:
        raise InputError(f"rollout.vllm.args: {error}") from None


class ServerProcess:
    """A server on loopback, with a port and a key of its own. It needs `close`.

    Attributes:
        url: Where it listens.
        key: What its routes ask for.
        log: The file with its output.
        scratch: A folder for what it is to read, which ends with it.
    """

    def __init__(self) -> None:
        with socket.create_server((_HOST, 0)) as listener:
            self._port: int = listener.getsockname()[1]
        self.url, self.key = f"http://{_HOST}:{self._port}", secrets.token_hex(24)
        remember_keys(self.key)
        descriptor, name = tempfile.mkstemp(prefix="thinkrl-vllm-", suffix=".log")
        os.close(descriptor)
        self.log, self.scratch = Path(name), Path(tempfile.mkdtemp(prefix="thinkrl-vllm-"))
        self._watchdog: subprocess.Popen[bytes] | None = None

    def start(
        self, executable: str, model: str, args: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        """Run `vllm serve MODEL ARGS`, with these further environment variables. Do not wait."""
        program = find_program(executable, "rollout.vllm.executable")
        # NCCL refuses two processes on one GPU, and vLLM's CUDA IPC takes only pickles.
        command, inherited = server_command(program, model, _HOST, self._port, "gloo", args)
        environment = {k: v for k, v in inherited.items() if not _LAUNCHER_VARIABLE.fullmatch(k)}
        environment |= {**variables, KEY_VARIABLE: self.key}
        with self.log.open("ab") as log:
            self._watchdog = start_watched(
                command, str(self.scratch), environment, subprocess.DEVNULL, log, log
            )

    def check_alive(self) -> None:
        """Raise a `ServerExitError` if the server has ended."""
        if self._watchdog is None or self._watchdog.poll() is None:
            return
        kill_group(self._watchdog)
        text = without_keys(self.log.read_text(errors="replace"))
        errors = [line for line in _ERROR_LINE.findall(text) if _ECHO not in line]
        last = (errors or text.strip().splitlines() or ["no output"])[-1]
        raise ServerExitError(f"vLLM has ended ({last[:400].rstrip('. ')}). Its log is {self.log}.")

    def close(self, *, keep_log: bool) -> None:
        """End the server and all its processes."""
        process, self._watchdog = self._watchdog, None
        if process is not None and process.returncode is None:
            try:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(2 * watchdog.GRACE_SECONDS)
            finally:
                kill_group(process)
        shutil.rmtree(self.scratch, ignore_errors=True)
        if not keep_log:
            self.log.unlink(missing_ok=True)
