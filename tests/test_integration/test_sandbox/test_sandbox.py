"""Each misbehaving program here ends by itself, so that a broken limit cannot harm the machine."""

import os
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from tests.test_integration.test_sandbox.marks import needs_bubblewrap
from thinkrl import InputError
from thinkrl.integration.sandbox.runner import Sandbox, SandboxConfig, SandboxError

either_way = pytest.mark.parametrize("isolate", [pytest.param(True, marks=needs_bubblewrap), False])


@cache
def sandbox(**limits):
    return Sandbox(SandboxConfig(**limits))


def running(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [path] * (word.encode() in path.read_bytes())
    return found


@either_way
def test_a_program_has_its_streams_and_its_status(isolate):
    source = "import sys\nprint(input()[::-1], __name__)\nprint('é', file=sys.stderr)\nexit(3)"
    run = sandbox(isolate=isolate).run(source, "añb\n")
    assert (run.stdout, run.stderr, run.exit_code, run.ok) == ("bña __main__\n", "é\n", 3, False)


@needs_bubblewrap
def test_the_streams_can_be_opened_by_name():
    source = "with open('/dev/stdout', 'w') as out: out.write(open('/dev/stdin').read())"
    assert sandbox().run(source, "echo").stdout == "echo"


@needs_bubblewrap
def test_a_traceback_shows_only_the_program():
    lines = sandbox().run("x = 1\nraise KeyError(x)").stderr.splitlines()
    assert lines[1:] == [
        '  File "program.py", line 2, in <module>',
        "    raise KeyError(x)",
        "KeyError: 1",
    ]


@needs_bubblewrap
def test_runs_from_several_threads_share_nothing():
    source = "import os\nprint(os.path.exists('left'), input())\nopen('left', 'w').close()"
    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(sandbox(processes=1).run, [source] * 4, "abcd")
    assert [run.stdout for run in runs] == [f"False {letter}\n" for letter in "abcd"]


@either_way
def test_a_long_loop_is_stopped(isolate):
    source = "import time\nwhile time.process_time() < 20: pass\nprint('done')"
    run = sandbox(isolate=isolate, timeout=1, wall_timeout=600).run(source)
    assert (run.timed_out, run.stdout) == (True, "")


@needs_bubblewrap
def test_waiting_uses_no_cpu_time():
    run = sandbox(timeout=1, wall_timeout=600).run("import time\ntime.sleep(1.2)")
    assert run.ok


@either_way
def test_a_sleeper_is_stopped_even_with_its_streams_closed(isolate):
    source = "import os, time\nos.close(1)\nos.close(2)\ntime.sleep(30)"
    run = sandbox(isolate=isolate, wall_timeout=2).run(source)
    assert (run.timed_out, run.exit_code) == (True, 137)


@either_way
def test_a_memory_hog_is_refused_and_cannot_raise_its_limit(isolate):
    source = "bytearray(300 * 2**20)"
    if isolate:
        source = (
            "import resource\ntry: resource.setrlimit(resource.RLIMIT_AS, (-1, -1))\n"
            f"except ValueError: pass\n{source}"
        )
    assert sandbox(isolate=isolate, memory_mb=128).run(source).stderr.endswith("MemoryError\n")


@either_way
def test_a_flood_of_output_is_cut(isolate):
    run = sandbox(isolate=isolate, output_mb=0.25).run("for _ in range(5000): print('x' * 999)")
    assert (len(run.stdout), run.truncated, run.timed_out, run.ok) == (2**18, True, False, False)


@needs_bubblewrap
def test_processes_are_counted_for_each_run():
    source = """
import os, time
count = 1
try:
    while count < 12:
        if os.fork() == 0:
            time.sleep(10)
            os._exit(0)
        count += 1
finally:
    time.sleep(0.3)
    print(count)
"""
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(sandbox(processes=4).run, [source] * 2)
    assert [run.stdout for run in runs] == ["4\n", "4\n"]


@needs_bubblewrap
def test_a_child_in_its_own_session_does_not_outlive_the_program():
    word = uuid.uuid4().hex
    source = f"""
import subprocess, sys
code = "import time; print(flush=True); time.sleep(20)"
child = subprocess.Popen([sys.executable, "-c", code, "{word}"], stdout=-1, start_new_session=True)
print(child.stdout.readline())
"""
    assert sandbox().run(source).stdout == "b'\\n'\n"
    assert running(word) == []


@needs_bubblewrap
@pytest.mark.integration
def test_a_program_does_not_outlive_a_killed_trainer():
    word = uuid.uuid4().hex
    arguments = ["python", "-c", "import time; time.sleep(60)", word]
    source = f"import subprocess, sys; subprocess.run({arguments}, executable=sys.executable)"
    script = "from thinkrl.integration.sandbox.runner import Sandbox; Sandbox().run(input())"
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, text=True) as trainer:
        print(source, file=trainer.stdin, flush=True)
        while not running(word):
            assert trainer.poll() is None
            time.sleep(0.05)
        trainer.kill()
    for _ in range(200):
        if not running(word):
            return
        time.sleep(0.05)
    pytest.fail("the program is still running")


@needs_bubblewrap
@pytest.mark.parametrize("folder", [".", "/dev/shm"])
def test_many_small_files_fill_the_folder(folder):
    source = f"for n in range(8): open(f'{folder}/{{n}}', 'wb', 0).write(bytes(2**19))"
    assert "No space left" in sandbox(files_mb=1).run(source).stderr


@needs_bubblewrap
def test_nothing_else_can_be_written():
    source = """
import os, sys
for folder in ["/", "/dev", "/usr/lib", *filter(os.path.isdir, sys.path)]:
    print(bool(os.statvfs(folder).f_flag & os.ST_RDONLY))
"""
    assert set(sandbox().run(source).stdout.split()) == {"True"}


@needs_bubblewrap
def test_a_program_has_no_rights_with_which_to_mount_a_larger_folder():
    source = """
import ctypes
print([ctypes.CDLL(None).unshare(kind) for kind in (0x20000, 0x10000000)])
"""
    assert sandbox().run(source).stdout == "[-1, -1]\n"


@pytest.mark.parametrize(
    ("isolate", "seen"), [pytest.param(True, False, marks=needs_bubblewrap), (False, True)]
)
def test_only_isolation_hides_files_and_the_network(isolate, seen, tmp_path):
    (secret := tmp_path / "secret").write_text("text")
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"""
import os, socket
print(os.path.exists({str(secret)!r}), os.path.exists({__file__!r}))
print(socket.socket().connect_ex({server.getsockname()}) == 0)
"""
        assert sandbox(isolate=isolate).run(source).stdout.split() == [str(seen)] * 3


@either_way
def test_the_environment_is_scrubbed_and_packages_import(isolate, monkeypatch):
    monkeypatch.setenv("A_KEY", "private")
    run = sandbox(isolate=isolate).run("import os, filelock\nprint(os.environ)")
    assert run.ok
    assert "private" not in run.stdout


def test_without_bubblewrap_it_refuses(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"no `bwrap`.*apt install bubblewrap.*isolate: false"):
        Sandbox()


def test_a_bubblewrap_that_fails_is_quoted(monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"bwrap: No permissions.*user namespaces"):
        Sandbox()


@needs_bubblewrap
def test_a_sandbox_that_breaks_later_is_not_taken_for_a_failing_program(monkeypatch, tmp_path):
    link = tmp_path / "bwrap"
    link.symlink_to(next(p for d in os.get_exec_path() if (p := Path(d, "bwrap")).exists()))
    monkeypatch.setenv("PATH", str(tmp_path))
    working = Sandbox()
    link.unlink()
    link.symlink_to("/bin/false")
    with pytest.raises(SandboxError, match="could not start"):
        working.run("")
