"""An OpenEnv server as an environment. Each episode has a WebSocket of its own."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import aiohttp
from pydantic import HttpUrl, validate_call

from thinkrl.data.chat.messages import from_json
from thinkrl.data.records import Message
from thinkrl.environments.base import Environment, Step
from thinkrl.utils.awaiting import result_of
from thinkrl.utils.errors import InputError, ThinkRLError, first_line, suggest

_ACT = "act"
# Many environments give the seed to NumPy, which takes 32 bits.
_SEEDS = 2**31
_MODELS_FAULTS = ("VALIDATION_ERROR",)


class OpenEnvError(ThinkRLError):
    """The server has answered with an error."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.code = data.get("code")
        advice = ""
        if self.code == "CAPACITY_REACHED":
            advice = " Raise its max_concurrent_envs to the number of episodes in a step."
        details = (f" {fault.get('loc')}: {fault.get('msg')}." for fault in data.get("errors", ()))
        super().__init__(f"{str(data.get('message')).rstrip('.')}.{''.join(details)}{advice}")


class OpenEnvEnvironment(Environment):
    """Runs each episode on an [OpenEnv](https://github.com/meta-pytorch/OpenEnv) server.

    If the server lists tools, the model is offered those. Otherwise, if its action has one field,
    the model's reply is that field. Any other action is offered as the tool `act`. With tools, a
    reply without a call ends the episode. An action that does not fit its schema is answered with
    the error.

    Args:
        url: The server, such as `http://127.0.0.1:8000`.
        action_field: The field of the action that takes the model's reply.
        observation_field: The field of the observation that the model reads. By default it reads
            them all as JSON, or the only one as it is.
        reset_columns: Columns of the row that the server's `reset` is given, beside the seed.
    """

    @validate_call
    def __init__(
        self,
        *,
        url: HttpUrl,
        action_field: str | None = None,
        observation_field: str | None = None,
        reset_columns: Sequence[str] = (),
    ) -> None:
        self._url, self._reset_columns = str(url).rstrip("/"), reset_columns
        self._shown_url = f"{url.scheme}://{url.host}:{url.port}{url.path or ''}".rstrip("/")
        self._action_field, self._observation_field = action_field, observation_field
        self._session: aiohttp.ClientSession | None = None
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    @cached_property
    def tools(self) -> Sequence[Mapping[str, Any]]:
        try:
            result_of(self._connect())
        except (aiohttp.ClientError, OSError, KeyError, OpenEnvError) as error:
            raise InputError(
                f"no OpenEnv server answers at {self._shown_url} ({first_line(error)}). Start it, "
                "or correct 'url'."
            ) from error
        return self._tools

    async def reset(self, row: Mapping[str, Any], seed: int) -> str | None:  # type: ignore[override]
        for name in (name for name in self._reset_columns if name not in row):
            raise InputError(f"reset_columns: the row has no '{name}'. {suggest(name, row)}")
        await self._connect()
        columns = {name: row[name] for name in self._reset_columns}
        result = await self._ask("reset", {"seed": seed % _SEEDS, **columns})
        return self._text_of(result["observation"]) or None

    async def step(self, message: Message) -> Step:  # type: ignore[override]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        if self._tools and not calls:
            return Step()
        seen, rewards = [], []
        for action in [self._action_of(call) for call in calls] or [self._as_action(message)]:
            try:
                result = await self._ask("step", action)
            except OpenEnvError as error:
                if error.code not in _MODELS_FAULTS:
                    raise
                seen.append(f"Error: {error}")
                continue
            rewards += [] if result.get("reward") is None else [result["reward"]]
            if result.get("done"):
                return Step(reward=sum(rewards) if rewards else None)
            seen.append(self._text_of(result["observation"]))
        results = zip(calls, seen, strict=False)
        messages = [{"role": "tool", "name": c["name"], "content": text} for c, text in results]
        return Step(messages or seen[0], sum(rewards) if rewards else None)

    async def close(self) -> None:  # type: ignore[override]
        if self._socket is not None:
            with suppress(aiohttp.ClientError, OSError):
                await self._socket.send_json({"type": "close"})
                # The server frees the episode's place before it hangs up.
                await self._next_message
        if self._session is not None:
            await self._session.close()

    async def _connect(self) -> None:
        """Open the episode, and find out what its actions are."""
        self._session = aiohttp.ClientSession(raise_for_status=True)
        async with self._session.get(f"{self._url}/schema") as response:
            schema = (await response.json())["action"]
        self._socket = await self._session.ws_connect(f"{self._url}/ws", max_msg_size=0)
        self._listen()
        self._fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        # Any other server might take the request for its tools as a move.
        listed = await self._listed_tools() if "tool_name" in self._fields else []
        self._has_own_tools = bool(listed)
        required = schema.get("required") or [*self._fields]
        if self._action_field is None and len(required) == 1 and not listed:
            self._action_field = required[0]
        if self._action_field is not None:
            if self._action_field not in self._fields:
                hint = suggest(self._action_field, self._fields)
                raise InputError(f"the server's action has no field '{self._action_field}'. {hint}")
            listed = []
        elif not listed:
            parameters = {**schema, "properties": self._fields}
            listed = [{"name": _ACT, "description": "Take an action.", "input_schema": parameters}]
        self._tools = listed

    async def _listed_tools(self) -> list[Mapping[str, Any]]:
        try:
            result = await self._ask("step", {"type": "list_tools"})
        except OpenEnvError as error:
            if error.code == "CAPACITY_REACHED":
                raise
            return []
        return list(result["observation"].get("tools") or ())

    def _listen(self) -> None:
        """The server's pings are answered only during a read, so one goes on between the turns."""
        socket = cast(aiohttp.ClientWebSocketResponse, self._socket)
        self._next_message = asyncio.ensure_future(socket.receive())

    async def _ask(self, kind: str, data: Mapping[str, Any]) -> Mapping[str, Any]:
        socket = cast(aiohttp.ClientWebSocketResponse, self._socket)
        # A server that is full says so and hangs up, and its message is still to be read.
        with suppress(ConnectionError):
            await socket.send_json({"type": kind, "data": data})
        received = await self._next_message
        self._listen()
        if received.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError(f"the OpenEnv server at {self._shown_url} has hung up")
        reply: dict[str, Mapping[str, Any]] = received.json()
        if "observation" not in reply["data"]:
            raise OpenEnvError(reply["data"])
        return reply["data"]

    def _action_of(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        arguments: Mapping[str, Any] = call["arguments"]
        if not self._has_own_tools:
            return arguments
        return {"type": "call_tool", "tool_name": call["name"], "arguments": arguments}

    def _as_action(self, message: Message) -> Mapping[str, Any]:
        field, text = str(self._action_field), message["content"]
        is_text = '"string"' in json.dumps(
            self._fields[field].get("anyOf") or self._fields[field].get("type")
        )
        return {field: text if is_text else from_json(text.strip())}

    def _text_of(self, observation: Mapping[str, Any]) -> str:
        shown: Any = {k: v for k, v in observation.items() if k != "metadata" and v is not None}
        if (field := self._observation_field) is not None:
            if field not in observation:
                raise InputError(f"the observation has no '{field}'. {suggest(field, observation)}")
            shown = observation[field]
        elif "tool_name" in shown:
            shown = _tool_result(shown)
        elif len(shown) <= 1:
            shown = next(iter(shown.values()), "")
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _tool_result(observation: Mapping[str, Any]) -> Any:
    """MCP gives a tool's result as parts, beside other forms of the same."""
    if error := observation.get("error"):
        return f"Error: {error.get('message')}"
    result = observation.get("result", "")
    parts = result.get("content") if isinstance(result, dict) else None
    return (
        "\n".join(str(part.get("text", "")) for part in parts)
        if isinstance(parts, list)
        else result
    )
