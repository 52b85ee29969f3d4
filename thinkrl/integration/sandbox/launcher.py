"""The first code to run in a sandbox: it gives up its rights, sets the limits, runs the program.

It is passed as text, and imports little because it starts once for every run.
"""

import os
import resource
import site
import sys
from types import ModuleType, TracebackType

_FILENAME = "program.py"
_NOBODY = 65534
_CLONE_NEWUSER = 0x10000000
_CAPABILITY_VERSION = 0x20080522


def _leave_root() -> None:
    """Become nobody, since the limit on processes does not bind root.

    A user namespace of its own makes the limit count this run alone. As it maps no user, no further
    one can be made inside it, where a program could mount a file system without a size.
    """
    if child := os.fork():
        # bubblewrap, as it dies with the trainer, may kill only a first process that is still root.
        while (ended := os.wait())[0] != child:
            pass
        code = os.waitstatus_to_exitcode(ended[1])
        os._exit(128 - code if code < 0 else code)

    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    os.setgroups([])
    os.setgid(_NOBODY)
    os.setuid(_NOBODY)
    header, no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
    if libc.unshare(_CLONE_NEWUSER) or libc.capset(header, no_capabilities):
        sys.exit(f"no user namespace could be made: {os.strerror(ctypes.get_errno())}")


def _limit(kind: int, value: int) -> None:
    inherited = resource.getrlimit(kind)[1]
    value = value if inherited == resource.RLIM_INFINITY else min(value, inherited)
    resource.setrlimit(kind, (value, value))


def _confine(seconds: int, memory: int, file_size: int, processes: int) -> None:
    try:
        # If the machine runs out of memory, the program should die and not the trainer.
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")
    except OSError:
        pass
    # It is 0 without isolation, where the limit would count all of the user's processes.
    if processes:
        if os.getuid() == 0:
            _leave_root()
        _limit(resource.RLIMIT_NPROC, processes)
    _limit(resource.RLIMIT_CPU, seconds)
    _limit(resource.RLIMIT_AS, memory)
    _limit(resource.RLIMIT_FSIZE, file_size)
    _limit(resource.RLIMIT_NOFILE, 64)
    _limit(resource.RLIMIT_CORE, 0)


def _show(error: BaseException, frames: TracebackType | None, source: str) -> None:
    import linecache
    import traceback

    linecache.cache[_FILENAME] = (len(source), None, source.splitlines(True), _FILENAME)
    traceback.print_exception(type(error), error, frames and frames.tb_next)


def _main() -> None:
    job, channel, *limits = map(int, sys.argv[1].split(","))
    sys.path += sys.argv[2:]
    sys.argv = [_FILENAME]
    site.setquit()
    with open(job, "r+b") as file:
        source = file.read().decode()
        _confine(*limits)
        # This tells the trainer that any fault from here on is the program's.
        file.truncate(0)
    if channel not in (-1, 3):
        os.dup2(channel, 3)
        os.close(channel)
    sys.modules["__main__"] = program = ModuleType("__main__")
    try:
        exec(compile(source, _FILENAME, "exec"), vars(program))  # nosec B102
    except Exception as error:
        _show(error, error.__traceback__, source)
        sys.exit(1)


if __name__ == "__main__":
    _main()
