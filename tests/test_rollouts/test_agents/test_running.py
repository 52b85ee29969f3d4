"""Agents as functions and as programs, when they work and when they do not."""

import asyncio
import os
import socket
import sys
from pathlib import Path

import pytest

import thinkrl
from tests.test_rollouts.test_agents.agents import is_alive, run_agent

PROGRAM = """
import json, os, subprocess, sys, time, urllib.request as web
row, how = json.load(sys.stdin), sys.argv[1]
child = subprocess.Popen(["sleep", "600"])
open(sys.argv[2], "w").write(f"{os.getpid()} {child.pid}")
body = json.dumps({"messages": [{"role": "user", "content": row["prompt"]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
reply = json.load(web.urlopen(web.Request(url, body, headers)))["choices"][0]["message"]
print("x" * 200_000)
time.sleep(600 * (how == "hangs"))
print(float(reply["content"] == row["answer"]), end="\\n\\n")
sys.exit("no luck with " + os.environ["OPENAI_API_KEY"] if how == "fails" else 0)
"""


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("works", None),
        ("fails", "It exited with status 1. no luck with [hidden]"),
        ("hangs", "it did not return in 2 s (if it is only slow, raise its 'deadline')"),
    ],
)
def test_a_program_gets_its_row_and_leaves_no_process(how, reason, tmp_path, monkeypatch, request):
    # A proxy that refuses every connection, as its port is held and not listened on.
    request.addfinalizer((proxy := socket.socket()).close)
    proxy.bind(("127.0.0.1", 0))
    variables = {"PATH": os.environ["PATH"], "http_proxy": f"127.0.0.1:{proxy.getsockname()[1]}"}
    monkeypatch.setattr(os, "environ", variables)
    command = [sys.executable, "-S", "-c", PROGRAM, how, str(tmp_path / "pids")]

    (episode,) = run_agent({"command": command, "deadline": 2 if how == "hangs" else 60}, ["42"])

    assert episode.failures == ({"agent": reason} if reason else {})
    assert (episode.completion, episode.environment_reward) == ("42", None if reason else 1)
    assert not any(is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())


async def sleeps(**row):
    await asyncio.sleep(600)


async def exits(**row):
    sys.exit(2)


@pytest.mark.parametrize(
    ("agent", "reason"),
    [
        (sleeps, "did not return in 0.2 s"),
        (exits, "sys.exit(2)"),
        (lambda **row: 1.0, "without a call to base_url"),
        (lambda **row: float("nan"), "must be finite"),
        (lambda **row: row["absent"], "KeyError: 'absent' (at "),
    ],
)
def test_a_function_that_fails_leaves_a_reason(agent, reason):
    (episode,) = run_agent({"name": agent, "deadline": 0.2}, [])

    assert reason in episode.failures["agent"]
    assert not episode.completion_ids


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda prompt: 0, "must take base_url and api_key"),
        (lambda base_url, api_key, city: 0, "takes 'city', but the row has only"),
        ({"name": lambda base_url, api_key, tries=1: 0, "trys": 2}, "Did you mean 'tries'"),
        ({"command": ["python agent.py"]}, "as an item of its own"),
        ({"command": ["true"], "tries": 2}, "a command has no option 'tries'"),
        ({"command": ["true"], "name": "a.py:b"}, "either a function"),
        ("absent.py:run", "There is no file"),
    ],
)
@pytest.mark.usefixtures("no_model_loading")
def test_an_agent_that_cannot_run_is_refused(config, agent, message):
    with pytest.raises(thinkrl.InputError, match=message):
        thinkrl.train(config, {"rollout.agent": agent})
    assert not Path(config["train"]["output_dir"]).exists()
