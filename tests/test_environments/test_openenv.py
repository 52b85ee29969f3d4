"""OpenEnv's protocol, against a stand-in server on loopback."""

import json
import socket
import time
from contextlib import contextmanager

import pytest
from aiohttp import web

from tests.test_rollouts.scripted import Reciter, make_tokenizer, run_group
from thinkrl import InputError
from thinkrl.utils.awaiting import result_of

TOKENIZER = make_tokenizer()
GUESS = {"properties": {"metadata": {}, "guess": {"type": "integer"}}, "required": ["guess"]}
MOVE = {"properties": {"guess": {"type": "integer"}, "note": {}}, "required": ["guess", "note"]}
CALL = {"properties": {"tool_name": {}, "arguments": {}}, "required": ["tool_name"]}
TOOL = {"name": "check", "description": "Check.", "input_schema": {"type": "object"}}


def reply_to(action, has_tools):
    """The secret is 7."""
    if has_tools and action.get("type") == "list_tools":
        return {"observation": {"tools": [TOOL]}}
    guess = action.get("arguments", action).get("guess")
    if not isinstance(guess, int):
        fault = {"loc": ["guess"], "msg": "Input should be a valid integer"}
        return {"message": "Invalid message", "code": "VALIDATION_ERROR", "errors": [fault]}
    seen = {"hint": "higher", "metadata": {}}
    if has_tools:
        seen = {"tool_name": "check", "result": {"content": [{"text": "higher"}]}, "error": None}
    return {"observation": seen, "reward": 1.0 if guess == 7 else -0.25, "done": guess == 7}


@contextmanager
def serving(schema, has_tools=False, capacity=8, heartbeat=None):
    resets, sessions = [], set()

    async def give_schema(_):
        return web.json_response({"action": schema})

    async def episode(request):
        await (own := web.WebSocketResponse(heartbeat=heartbeat)).prepare(request)
        if len(sessions) >= capacity:
            await own.send_json({"data": {"message": "Full", "code": "CAPACITY_REACHED"}})
            return own
        sessions.add(id(own))
        while (asked := await own.receive_json())["type"] != "close":
            if asked["type"] == "reset":
                resets.append(asked["data"])
                await own.send_json({"data": {"observation": {"hint": "Guess."}}})
            else:
                assert resets or has_tools, "a move came before the reset"
                await own.send_json({"data": reply_to(asked["data"], has_tools)})
        sessions.remove(id(own))
        return own

    async def start():
        app = web.Application()
        app.add_routes([web.get("/schema", give_schema), web.get("/ws", episode)])
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = result_of(start())
    try:
        yield {"name": "openenv", "url": f"http://127.0.0.1:{runner.addresses[0][1]}"}, resets
        assert not sessions
    finally:
        result_of(runner.cleanup())


def call(name, guess):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'guess': guess}})}</tool_call>"


@pytest.mark.parametrize(
    ("schema", "has_tools", "lines"),
    [
        (GUESS, False, ["seven", " 3", "7"]),
        (MOVE, False, [call("act", guess) for guess in ("seven", 3, 7)]),
        (CALL, True, [call("check", guess) for guess in ("seven", 3, 7)]),
    ],
    ids=["one field", "several", "tools"],
)
def test_replies_become_actions_and_observations_text(schema, has_tools, lines):
    with serving(schema, has_tools) as (environment, resets):
        environment["reset_columns"] = ["answer"]
        (episode,), _ = run_group(TOKENIZER, lines, environment, seeds=(2**40 + 5,))

    assert resets == [{"seed": 5, "answer": "42"}]
    assert episode.task.messages[-1]["content"] == "6*7?\n\nGuess."
    error, hint = (turn["content"] for turn in episode.turns if turn["role"] != "assistant")
    assert "should be a valid integer" in error
    assert (hint, episode.environment_reward, episode.status) == ("higher", 0.75, "finished")


def test_pings_are_answered_while_the_model_writes(monkeypatch):
    sample = Reciter.sample
    monkeypatch.setattr(Reciter, "sample", lambda *args: time.sleep(1.6) or sample(*args))
    with serving(GUESS, heartbeat=0.8) as (environment, _):
        (episode,), _ = run_group(TOKENIZER, ["7"], environment)
    assert (episode.failures, episode.environment_reward) == ({}, 1)


def test_an_error_shows_no_password():
    with serving(GUESS) as (environment, _):
        url = environment["url"].replace("//", "//me:hunter2@") + "/wrong"
        with pytest.raises(InputError, match="/wrong") as caught:
            run_group(TOKENIZER, [], environment | {"url": url})
    assert "hunter2" not in str(caught.value)


def test_a_server_that_is_full_says_what_to_raise():
    with serving(GUESS, capacity=1) as (environment, _):
        group, _ = run_group(TOKENIZER, ["7"], environment, seeds=(0, 1))

    (reason,) = (episode.failures["environment"] for episode in group if episode.failures)
    assert "max_concurrent_envs" in reason


def test_a_missing_server_or_field_is_refused():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no OpenEnv server answers"):
            run_group(
                TOKENIZER,
                [],
                {"name": "openenv", "url": f"http://127.0.0.1:{held.getsockname()[1]}"},
            )
    with (
        serving(GUESS) as (environment, _),
        pytest.raises(InputError, match="Did you mean 'guess'"),
    ):
        run_group(TOKENIZER, [], environment | {"action_field": "gues"})
