"""The real server, and what the tests of both servers share."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import torch
from transformers import AutoModelForCausalLM

from thinkrl.integration.vllm_client import VLLMConfig

KEY = "a-key-for-the-tests"
LONG_PROMPT = tuple(4 + 7 * i % 45 for i in range(150))


class RealServer:
    """vLLM, started by `thinkrl serve`, with the interface of `StandIn`."""

    def __init__(self, folder, log, transport="gloo", **environment):
        self.folder, self.log, self.port = folder, log, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [sys.executable, "-m", "thinkrl", "serve", str(folder)]
        self.command += ["--executable", os.environ["THINKRL_TEST_VLLM"], "--port", str(self.port)]
        self.command += ["--transport", transport, "--dtype", "float32", "--enforce-eager"]
        self.command += ["--gpu-memory-utilization", "0.2"]
        self.environment = {
            "VLLM_API_KEY": KEY,
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            **environment,
        }
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command,
                env=os.environ | self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_up(self):
        def is_up():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            with suppress(httpx.TransportError):
                return call(self, "GET", "/health").is_success

        wait_for(is_up, seconds=600)

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def call(server, method, path, key=KEY):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    url, body = server.url + path, {} if method == "POST" else None
    return httpx.request(method, url, headers=headers, json=body, timeout=60, trust_env=False)


def settings(server, **changes):
    """Buckets are so small that every update takes several."""
    return VLLMConfig(**{"url": server.url, "bridge_port": 0, "bucket_mb": 0.2, **changes})


def trained(server, seed):
    """The server's model, with every weight moved."""
    return nudge(AutoModelForCausalLM.from_pretrained(server.folder), seed)


@torch.no_grad()
def nudge(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.03 * torch.randn(weight.shape, generator=generator).to(weight.device)
    return model


@torch.no_grad()
def gaps(model, prompt, answer, logprobs, temperature=1.0):
    """How far each of `logprobs` is from what transformers alone gives."""
    logits = model(torch.tensor([[*prompt, *answer]], device=model.device)).logits.cpu()
    expected = (logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)
    return (expected[range(len(answer)), list(answer)] - torch.tensor(logprobs)).abs()
