"""The bubblewrap command that decides what a program can see."""

import os
import shutil
import sys
from pathlib import Path

FOLDER = "/tmp"  # nosec B108
PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
FIX = (
    "Install bubblewrap 0.8 or newer (`apt install bubblewrap`, or from conda-forge) and allow "
    "user namespaces, as docs/code.md shows. To run the model's code with all your rights "
    "instead, set `sandbox: {isolate: false}`."
)

_SYSTEM = ("/", "/usr", "/usr/local")
_SHARED_MEMORY = "/dev/shm"  # nosec B108


def package_mounts() -> dict[str, str]:
    """Map each folder of installed packages to a place that does not name the project."""
    folders = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    return {path: f"/packages/{n}" for n, path in enumerate(filter(os.path.isdir, folders))}


def command(folder_bytes: int) -> list[str]:
    """Return the words to put before the interpreter's.

    Raises:
        FileNotFoundError: bubblewrap is not installed.
    """
    program = shutil.which("bwrap")
    if program is None:
        raise FileNotFoundError("there is no `bwrap` on the PATH")
    words = [program, "--die-with-parent", "--as-pid-1", "--unshare-cgroup-try"]
    words += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]
    if os.getuid() != 0:
        # For root the launcher does this, once it has become a user whom the limits bind.
        words += ["--unshare-user", "--disable-userns"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for folder in (FOLDER, _SHARED_MEMORY):
        words += ["--perms", "1777", "--size", str(folder_bytes), "--tmpfs", folder]
    for outside, inside in (_interpreter_mounts() | package_mounts()).items():
        # Left to bubblewrap, the folders on the way would be closed to other users.
        words += ["--dir", str(Path(inside).parent), "--ro-bind", outside, inside]
    # Both are in memory, and have no size.
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", FOLDER]


def _interpreter_mounts() -> dict[str, str]:
    # Not the whole of a prefix: projects live in /usr/src, and a home folder can be a prefix.
    prefixes = (*_SYSTEM, sys.base_prefix, os.path.realpath(sys.base_prefix))
    paths = [Path(prefix, name) for prefix in prefixes for name in ("bin", "lib", "lib64")]
    paths += [PYTHON.parent, Path("/etc/ld.so.cache"), Path("/etc/alternatives")]
    return {str(path): str(path) for path in paths if path.exists()}
