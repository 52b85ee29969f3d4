import json
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import pytest

from tests.test_rewards.test_judging.stand_in import fault, said
from thinkrl.integration.chat.client import ChatClient, ChatConfig, ChatError, Reply
from thinkrl.integration.chat.replies import read_json
from thinkrl.utils.errors import InputError

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
KEY = "made-up-key-0123456789"


def client(server, **options):
    return ChatClient(ChatConfig(**{"url": server.url, "model": "m", "retries": 2, **options}))


def recorded_waits(chat, monkeypatch):
    waits = []
    monkeypatch.setattr(chat._http._closed, "wait", waits.append)
    return waits


def test_a_call_follows_the_api_and_is_counted(server):
    chat = client(server, extra_body={"max_tokens": None, "max_completion_tokens": 9})
    reply = chat.complete(HELLO, temperature=0.5, top_p=0.9, stop=("x",), seed=2**40 + 5)
    assert reply == Reply("fine", "stop", 11, 3)
    assert server.paths == ["/v1/chat/completions"]
    sampling = {"temperature": 0.5, "top_p": 0.9, "stop": ["x"], "seed": 5}
    assert server.bodies == [
        {"model": "m", "messages": HELLO, "max_completion_tokens": 9, **sampling}
    ]
    assert str(chat.usage).startswith("1 calls, 11 prompt tokens, 3 completion tokens")


@pytest.mark.parametrize(
    "first",
    [
        *[(status, fault(status)) for status in (408, 429, 500, 502, 503)],
        (402, fault(402), {"Retry-After": "0"}),
        (504, "<html>Gateway timeout</html>"),
        fault(502),
        fault("429"),
        fault("server_error"),
        {"choices": [{**fault(502), "message": {"content": "half"}}]},
        said("half", "error"),
        {"choices": []},
        '{"choices": [{"mess',
        lambda handler: handler.connection.close(),
    ],
)
def test_a_passing_fault_is_tried_again(server, first):
    server.script = [first]
    assert client(server).complete(HELLO).text == "fine"
    assert len(server.bodies) == 2


@pytest.mark.parametrize(
    ("reply", "reason", "is_general"),
    [
        ((400, fault(400, "too long")), "400: too long", False),
        ((401, fault("401")), "api_key_env", True),
        ((402, fault(402)), "credit", True),
        ((403, fault(403, "flagged")), "flagged", False),
        ((404, {"detail": "Not Found"}), "Not Found.*/v1", True),
        ((429, fault("429", type="budget_exceeded")), "budget", True),
        ((429, fault(429), {"Retry-After": "86400"}), "wait of 86400 s", True),
        ((307, "", {"Location": "/elsewhere"}), "Redirects", True),
        (fault(403, "flagged"), "flagged", False),
        ({"id": "1"}, "as a chat server", False),
        (said(None), "empty", False),
        (said(" ", "content_filter"), "content_filter", False),
        (said(None, refusal="I will not"), "I will not", False),
    ],
)
def test_a_final_fault_is_neither_retried_nor_cached(server, reply, reason, is_general):
    server.script = [reply]
    chat = client(server, cache="cache")
    with pytest.raises(ChatError, match=reason) as raised:
        chat.complete(HELLO)
    assert (len(server.bodies), raised.value.is_general) == (1, is_general)
    assert chat.complete(HELLO).text == "fine"


def test_waits_double_up_to_a_cap_and_then_it_gives_up(server, monkeypatch):
    monkeypatch.setattr("thinkrl.integration.http.client._BACKOFF.multiplier", 1)
    server.respond = lambda body: (500, fault(500, "broken"))
    chat = client(server, retries=7)
    waits = recorded_waits(chat, monkeypatch)
    with pytest.raises(ChatError, match="broken"):
        chat.complete(HELLO)
    for wait, most in zip(waits, [1, 2, 4, 8, 16, 30, 30], strict=True):
        assert most / 2 <= wait <= most


def test_retry_after_is_seconds_or_a_date(server, monkeypatch):
    values = ["7", formatdate(time.time() + 200, usegmt=True), "soon"]
    server.script = [(429, fault(429), {"Retry-After": value}) for value in values]
    chat = client(server, retries=3)
    waits = recorded_waits(chat, monkeypatch)
    chat.complete(HELLO)
    assert waits == [7, pytest.approx(170, abs=30), pytest.approx(0, abs=0.01)]


def test_a_server_that_only_sends_spaces_times_out_and_is_given_up(server):
    def stall(handler):
        handler.send_response(200)
        handler.end_headers()
        for _ in range(500):
            handler.wfile.write(b" ")
            time.sleep(0.01)

    server.respond = lambda body: stall
    chat = client(server, timeout=1, retries=0)

    def is_general(_):
        with pytest.raises(ChatError, match="Raise timeout") as raised:
            chat.complete(HELLO)
        return raised.value.is_general

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(is_general, range(8))) == [False] * 7 + [True]


def test_closing_ends_the_wait_for_a_retry(server):
    asked = threading.Event()
    server.respond = lambda body: asked.set() or (429, fault(429), {"Retry-After": "200"})
    chat = client(server)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(chat.complete, HELLO)
        asked.wait(30)
        chat.close()
        with pytest.raises(ChatError, match="closed"):
            reply.result(30)
    assert len(server.bodies) == 1


def test_a_client_works_inside_a_coroutine_and_after_a_fork(server):
    program = (
        "import asyncio, os, signal, sys; from thinkrl.integration import ChatClient, ChatConfig\n"
        "chat = ChatClient(ChatConfig(url=sys.argv[1], model='m'))\n"
        "async def ask(): print(chat.complete([]).text, flush=True)\n"
        "asyncio.run(ask())\n"
        "os.wait() if os.fork() else (signal.alarm(30), asyncio.run(ask()))"
    )
    command = [sys.executable, "-c", program, server.url]
    assert subprocess.run(command, capture_output=True, check=True).stdout == b"fine\nfine\n"


def test_a_server_that_is_not_up_is_named(server):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        with pytest.raises(ChatError, match=f"could not reach {url}.*refused") as raised:
            client(server, url=url).complete(HELLO)
    assert raised.value.is_general


def test_a_tls_error_in_a_reply_is_retried(server, monkeypatch):
    chat, faults = client(server), [ssl.SSLError("bad record mac")]
    request = chat._http._http.request

    async def failing_once(*args, **options):
        if faults:
            raise faults.pop()
        return await request(*args, **options)

    monkeypatch.setattr(chat._http._http, "request", failing_once)
    waits = recorded_waits(chat, monkeypatch)
    assert (chat.complete(HELLO).text, len(waits)) == ("fine", 1)


def test_concurrency_reaches_its_bound_and_no_more(server):
    together, inside, seen = threading.Barrier(3, timeout=30), [], []

    def respond(body):
        inside.append(1)
        together.wait()
        time.sleep(0.02)
        seen.append(len(inside))
        inside.pop()
        return said("fine")

    server.respond = respond
    chat = client(server, max_concurrent=3)
    with ThreadPoolExecutor(9) as pool:
        list(pool.map(lambda _: chat.complete(HELLO), range(9)))
    assert max(seen) == 3
    chat.close()
    with pytest.raises(ChatError, match="closed"):
        chat.complete(HELLO)


def test_a_rejected_schema_moves_to_the_prompt_for_good(server):
    server.respond = lambda body: (
        (400, fault(400)) if "response_format" in body else said('```json\n{"n": 1}\n```')
    )
    chat = client(server)
    assert [chat.complete(HELLO, schema=SCHEMA).text for _ in range(2)] == ['{"n": 1}'] * 2
    assert ["response_format" in body for body in server.bodies] == [True, False, False]
    assert '"integer"' in server.questions[-1]


def test_a_prompt_that_is_too_long_does_not_switch_schemas_off(server):
    server.script = [(400, fault(400, "too long"))] * 2 + [said("{}")]
    chat = client(server)
    with pytest.raises(ChatError, match="too long"):
        chat.complete(HELLO, schema=SCHEMA)
    chat.complete(HELLO, schema=SCHEMA)
    assert server.bodies[-1]["response_format"]["json_schema"]["schema"] == SCHEMA


def test_reasoning_that_used_up_the_tokens_is_never_the_answer(server):
    server.respond = lambda body: said(None, "length", reasoning_content='{"n": 9}')
    assert client(server).complete(HELLO) == Reply("", "length", 11, 3)
    with pytest.raises(ChatError, match="max_new_tokens"):
        client(server).complete(HELLO, schema=SCHEMA)


def test_json_is_read_after_thinking_but_not_from_quotations():
    assert read_json('<think>{"n": 1}</think> Here:\n```\n{"n": 2}\n```') == {"n": 2}
    assert read_json('{"n": "</think>"}') == {"n": "</think>"}
    for text in ('It says {"n": 1}.', '<think>```{"n": 1}```', '```{"n": 1}``` ```{"n": 2}```'):
        with pytest.raises(ValueError, match="not JSON"):
            read_json(text)


def test_the_cache_tells_requests_apart_and_survives_damage(server):
    def ask_all():
        for options in ({}, {"seed": 1}, {"seed": 1 + 2**31}, {"temperature": 1}):
            assert client(server, cache="cache").complete(HELLO, **options).text == "fine"
        client(server, cache="cache", model="other").complete(HELLO)
        return len(server.bodies)

    assert (ask_all(), ask_all()) == (5, 5)
    next(Path("cache").rglob("*.json")).write_text('{"te')
    assert (ask_all(), ask_all()) == (6, 6)


def test_processes_that_share_a_cache_agree_on_every_reply(tmp_path):
    program = (
        "import os, pathlib, sys; from thinkrl.integration.chat.cache import ReplyCache\n"
        "cache = ReplyCache(pathlib.Path(sys.argv[1])); print(flush=True); input()\n"
        "print([cache.keep(n, os.getpid()) for n in range(40)])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    ranks = [subprocess.Popen([sys.executable, "-c", program, tmp_path], **pipes) for _ in range(2)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.write(b"\n")
    first, second = (rank.communicate(timeout=60)[0] for rank in ranks)
    assert first == second
    assert first.count(b",") == 39


def test_a_key_is_sent_only_when_named_and_is_never_repeated(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENROUTER_API_KEY"):
        monkeypatch.setenv(name, KEY)
    client(server).complete(HELLO)
    assert "Authorization" not in server.headers[0]
    Path(".env").write_text(f'export JUDGE_KEY="{KEY}"\n')
    server.script = [(401, fault(401, f"bad key {KEY}")), said(f"you sent {KEY}")]
    chat = client(server, api_key_env="JUDGE_KEY", cache="cache")
    with pytest.raises(ChatError, match=r"bad key \[key\]"):
        chat.complete(HELLO)
    chat.complete(HELLO)
    assert server.headers[-1]["Authorization"] == f"Bearer {KEY}"
    assert "you sent [key]" in next(Path("cache").rglob("*.json")).read_text()
    assert "JUDGE_KEY" not in os.environ


def test_openrouter_alone_has_a_default_key(server, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    urls = ["https://openrouter.ai/api/v1", "http://openrouter.ai", "https://openrouter.ai.test"]
    assert [ChatConfig(url=url, model="m").read_key() for url in urls] == [KEY, None, None]
    with pytest.raises(InputError, match="UNSET_KEY is not set"):
        client(server, api_key_env="UNSET_KEY")


@pytest.mark.parametrize(
    "values",
    [
        {"api_key": KEY},
        {"api_key_env": KEY},
        {"url": f"http://me:{KEY}@127.0.0.1"},
        {"url": f"http://127.0.0.1/?key={KEY}"},
    ],
)
def test_a_key_in_a_config_is_refused_without_being_shown(values):
    with pytest.raises(InputError, match="api_key_env") as raised:
        ChatConfig.parse({"url": "http://127.0.0.1", "model": "m", **values})
    assert KEY not in str(raised.value)


def test_a_key_that_a_server_escapes_is_masked_too(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", key := "made/up/key/0123456789")
    echoes = [json.dumps(body).replace("/", "\\/") for body in ({"detail": key}, said(key))]
    server.script = [(401, echoes[0]), echoes[1]]
    chat = client(server, api_key_env="JUDGE_KEY")
    with pytest.raises(ChatError, match=r'401: {"detail": "\[key\]"}'):
        chat.complete(HELLO)
    assert chat.complete(HELLO).text == "[key]"


def as_a_reasoning_model(body):
    if "max_tokens" in body:
        message = (
            "Unsupported parameter: 'max_tokens' is not supported with this model. "
            "Use 'max_completion_tokens' instead."
        )
        return 400, fault("unsupported_parameter", message)
    if body.get("temperature", 1) != 1:
        message = "Unsupported value: 'temperature' does not support 0.0 with this model."
        return 400, fault("unsupported_value", message)
    return said('{"n": 1}')


def test_the_fields_that_a_reasoning_model_refuses_are_sent_once(server, caplog):
    server.respond = as_a_reasoning_model
    chat = client(server)
    for _ in range(2):
        assert chat.complete(HELLO, max_new_tokens=9, schema=SCHEMA).text == '{"n": 1}'
    assert ["response_format" in body for body in server.bodies] == [True] * 4
    assert server.bodies[-1]["max_completion_tokens"] == 9
    assert caplog.text.count("refuses temperature=0.0") == 1


def test_a_field_that_the_user_has_set_is_never_dropped(server):
    server.respond = as_a_reasoning_model
    with pytest.raises(ChatError, match="'temperature' does not support"):
        client(server, extra_body={"temperature": 0.5}).complete(HELLO)
