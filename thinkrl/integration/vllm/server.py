"""Starting vLLM, set up for weight updates. This module does not import torch."""

import ipaddress
import json
import os
import shutil
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from thinkrl.integration.vllm.config import KEY_VARIABLE
from thinkrl.integration.vllm.expert_reports import (
    REPORT_EXPERTS,
    allows_reports,
    flag_names,
    is_unquantized_mixture,
)
from thinkrl.utils.errors import InputError, suggest

_TRANSPORTS = ("auto", "nccl", "gloo")
NCCL_EXTENSION = "thinkrl_worker.WorkerExtension"
_WORKER_EXTENSIONS = {"nccl": NCCL_EXTENSION, "gloo": "thinkrl_gloo.WorkerExtension"}
_PLUGIN_FOLDER = Path(__file__).with_name("plugin")
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
_MULTI_NODE_FLAGS = {"--nnodes", "--data-parallel-address", "--distributed-executor-backend"}


def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    executable: str = "vllm",
    transport: str = "auto",
    extra: Sequence[str] = (),
) -> NoReturn:
    """Replace this process with a vLLM server. If VLLM_API_KEY is set, every route needs it.

    A mixture of experts reports its routing, wherever vLLM is known to allow that.

    Args:
        model: A hub id or a folder, with the architecture of the model to train.
        host: The address to listen on. Any but loopback needs a key.
        port: The port to listen on.
        executable: vLLM's command, which may be in another environment.
        transport: How weights arrive: nccl, gloo, or auto for NCCL where there is a GPU.
        extra: More arguments for `vllm serve`, such as `--tensor-parallel-size 2`.
    """
    if transport not in _TRANSPORTS:
        raise InputError(
            f"--transport: '{transport}' is unknown. {suggest(transport, _TRANSPORTS)}"
        )
    if not 0 < port < 2**16:
        raise InputError(f"--port: {port} is not a port. Choose one from 1 to 65535.")
    if not is_loopback(host) and not os.environ.get(KEY_VARIABLE):
        raise InputError(
            f"--host {host} would let anyone who reaches this machine replace the weights and "
            f"call the workers. Set {KEY_VARIABLE} to a secret, here and for the trainer."
        )
    if transport == "auto":
        transport = "nccl" if _has_gpu() else "gloo"
    program = find_program(executable, "--executable")
    # Not all of vLLM's CPU runners can report them.
    if _has_gpu() and allows_reports(extra) and is_unquantized_mixture(model, extra):
        extra = [*extra, REPORT_EXPERTS]
    command, environment = server_command(program, model, host, port, transport, extra)
    # No shell is involved, and the program is the one that the user named.
    os.execve(program, command, environment)  # nosec B606


def locate_program(executable: str) -> str | None:
    """Return the path of vLLM's command, if there is one."""
    name = os.path.expanduser(executable)
    # ThinkRL's own environment need not be activated.
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def find_program(executable: str, setting: str) -> str:
    """Return the path of vLLM's command, which the flag or key `setting` has named."""
    if (program := locate_program(executable)) is None:
        raise InputError(
            f"{setting}: '{executable}' was not found. Install vLLM, in this environment or in "
            "one of its own, and name its vllm command."
        )
    return os.path.abspath(program)


def server_command(
    program: str, model: str, host: str, port: int, transport: str, extra: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment of a server. `serve` describes the arguments."""
    flags = {
        "--host": host,
        "--port": str(port),
        "--generation-config": "vllm",
        "--logprobs-mode": "processed_logprobs",
        "--weight-transfer-config": json.dumps({"backend": transport}),
        "--worker-extension-cls": _WORKER_EXTENSIONS[transport],
    }
    given = flag_names(extra)
    if "--enable-lora" in given and given & {"--data-parallel-size", "-dp"}:
        # By default each engine gets an API process, and only one of them would hear of an adapter.
        flags["--api-server-count"] = "1"
    _check_flags(given, reserved=[*flags, "--grpc"])
    command = [program, "serve", model, *extra, "--middleware", "thinkrl_guard.KeyGuard"]
    command += [word for flag in flags.items() for word in flag]
    environment = _environment(program, is_loopback(host) and not given & _MULTI_NODE_FLAGS)
    if "--enable-lora" in given:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    return command, environment


def _check_flags(given: set[str], reserved: Sequence[str]) -> None:
    # vLLM accepts any unambiguous start of a flag.
    for flag in (flag for flag in given if flag.startswith("--") and len(flag) > 3):
        if "--api-key".startswith(flag):
            raise InputError(
                f"--api-key would show the key to everyone on this machine. Set {KEY_VARIABLE}."
            )
        if any(name.startswith(flag) for name in reserved):
            raise InputError(f"{flag} is thinkrl serve's to set, as training needs it. Remove it.")


def _environment(program: str, is_local: bool) -> dict[str, str]:
    # vLLM's own sockets would otherwise listen on the address that faces the network.
    defaults = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"} if is_local else {}
    paths = [str(_PLUGIN_FOLDER), os.environ.get("PYTHONPATH")]
    return {
        **defaults,
        **os.environ,
        # vLLM compiles kernels with tools, such as ninja, that are installed beside it.
        "PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(program)]),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "VLLM_SERVER_DEV_MODE": "1",
        # The key guard is Python, so it needs the Python front end.
        "VLLM_USE_RUST_FRONTEND": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def is_loopback(host: str) -> bool:
    """Return whether only this machine can reach an address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _has_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path(device).exists() for device in _GPU_DEVICES)
