"""A server that ThinkRL starts never outlives it."""

import os
import signal
import subprocess
import sys

import pytest

from tests.test_integration.servers import KEY, wait_for
from thinkrl.integration.vllm.process import ServerExitError, ServerProcess

pytestmark = pytest.mark.integration

# It starts the server from a thread that ends, and leaves a fork that outlives it.
OWNER = """
import os, sys, threading, time
from thinkrl.integration.vllm.process import ServerProcess

server = ServerProcess()
thread = threading.Thread(target=server.start, args=(*sys.argv[1:], [], {}))
thread.start()
thread.join()
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
time.sleep(300)
"""


@pytest.fixture
def process(fake_vllm, served_dir, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    process = ServerProcess()
    process.start(fake_vllm.executable, str(served_dir), ["--seed", "$(id); 1"], {"OWN": "1"})
    wait_for(lambda: fake_vllm.starts)
    yield process
    process.close(keep_log=False)


def test_a_server_is_private_and_leaves_nothing(process, fake_vllm, scratch):
    (start,) = fake_vllm.starts
    env = start["env"]
    assert start["flags"].host == "127.0.0.1"
    assert "$(id); 1" in start["args"]
    assert env["VLLM_API_KEY"] == process.key != KEY == os.environ["VLLM_API_KEY"]
    assert process.key not in " ".join(start["args"])
    assert env["VLLM_NO_USAGE_STATS"] == env["DO_NOT_TRACK"] == env["OWN"] == "1"
    assert "TORCHELASTIC_USE_AGENT_STORE" not in env
    assert process.log.stat().st_mode & 0o077 == 0
    process.check_alive()
    process.close(keep_log=False)
    wait_for(lambda: not fake_vllm.running())
    assert not [*scratch.iterdir()]


@pytest.mark.parametrize("victim", [0, 2], ids=["server", "watchdog"])
def test_the_rest_ends_if_one_process_is_killed(process, fake_vllm, victim):
    def has_ended():
        try:
            process.check_alive()
        except ServerExitError as error:
            return str(process.log) in str(error)

    os.kill(fake_vllm.starts[0]["pids"][victim], signal.SIGKILL)
    wait_for(has_ended)
    wait_for(lambda: not fake_vllm.running())


def test_the_server_ends_when_its_owner_is_killed(fake_vllm, served_dir, scratch):
    command = [sys.executable, "-c", OWNER, fake_vllm.executable, served_dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as owner:
        try:
            wait_for(lambda: fake_vllm.starts)
            assert len(fake_vllm.running()) == 3
        finally:
            owner.kill()
        wait_for(lambda: not fake_vllm.running())
    assert [path.suffix for path in scratch.iterdir()] == [".log"]
