"""A `vllm` command that starts at once: it only holds processes, and a `StandIn` serves for it."""

import argparse
import json
import sys
import threading
from pathlib import Path

import psutil

from tests.test_integration.stand_in import StandIn

# Like a vLLM engine that is stuck in a kernel, its worker ignores SIGTERM.
PROGRAM = """#!{python} -IS
import json, os, signal, sys, time
from pathlib import Path

folder = Path(__file__).parent
for flag, message in json.loads((folder / "failures").read_text()).items():
    if flag in sys.argv:
        print("(EngineCore pid=7) ValueError:", message, os.environ["VLLM_API_KEY"])
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if worker := os.fork():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    start = dict(args=sys.argv[1:], env=dict(os.environ), pids=[os.getpid(), worker, os.getppid()])
    (folder / "starting").write_text(json.dumps(start))
    (folder / "starting").rename(folder / "started")
time.sleep(300)
"""

PARSER = argparse.ArgumentParser(allow_abbrev=False)
for name in ("command", "model", "--dtype", "--load-format", "--host"):
    PARSER.add_argument(name)
PARSER.add_argument("--port", type=int)
PARSER.add_argument("--max-lora-rank", type=int, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512])
PARSER.add_argument("--gpu-memory-utilization", type=float)
PARSER.add_argument("--enable-lora", action=argparse.BooleanOptionalAction)
PARSER.add_argument("--enable-sleep-mode", action="store_true")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class FakeVLLM:
    """Writes the command into `folder`, and serves whenever it is run.

    Attributes:
        starts: Of each start, the `args`, the parsed `flags`, the `env`, the `pids` (the server,
            its worker and its parent) and the `server`.
    """

    def __init__(self, folder):
        self.folder, self.executable = Path(folder), str(folder / "vllm")
        self.folder.mkdir()
        Path(self.executable).write_text(PROGRAM.format(python=sys.executable))
        Path(self.executable).chmod(0o700)
        self.fail_under({})
        self.starts, self._is_closed = [], threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def fail_under(self, messages):
        """Have a start with one of these flags fail with its message."""
        (self.folder / "failures").write_text(json.dumps(messages))

    @property
    def server(self):
        return self.starts[-1]["server"]

    def running(self):
        return [pid for start in self.starts for pid in start["pids"] if is_running(pid)]

    def close(self):
        self._is_closed.set()
        self._thread.join()
        for start in self.starts:
            start["server"].stop()
        for pid in self.running():
            psutil.Process(pid).kill()

    def _serve(self):
        while not self._is_closed.wait(0.02):
            if (note := self.folder / "started").exists():
                start = json.loads(note.read_text())
                note.unlink()
                flags, env = PARSER.parse_known_args(start["args"])[0], start["env"]
                takes_adapters = flags.enable_lora and env.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
                server = StandIn(
                    flags.model,
                    key=env["VLLM_API_KEY"],
                    port=flags.port,
                    dtype=flags.dtype or "float32",
                    load_format=flags.load_format,
                    max_lora_rank=flags.max_lora_rank if takes_adapters else None,
                )
                self.starts.append({**start, "flags": flags, "server": server})
            for start in self.starts:
                if not is_running(start["pids"][0]):
                    start["server"].stop()
