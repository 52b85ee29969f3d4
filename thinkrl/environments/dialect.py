"""How one model's chat template writes tools, tool calls and the turns between its own."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.data.records import Message
from thinkrl.environments.tool_calls import UNREADABLE, read_json_calls, tool_call
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import WarnOnce, logger
from thinkrl.utils.sequences import common_prefix_length
from thinkrl.utils.tokenizer import find_stop_tokens, render_chat

_MARKER, _THOUGHT = "8642097531", "1357902468"
_QUESTION = {"role": "user", "content": "a"}
_TOOL_GUIDE = (
    "You can use these tools:\n{tools}\n\nTo use one, write\n"
    '<tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>\n'
    "and end your turn. You will then get its result."
)


class Dialect:
    """Reads the model's turns, and writes what comes between them.

    A model calls tools in its template's own form, if the template has one that can be read back.
    Otherwise the system message describes the tools, and their results are user messages.

    Args:
        tokenizer: The model's tokenizer.
        tools: The JSON schemas of the tools.
        options: Variables for the chat template.

    Attributes:
        options: Those variables, with the tools if the template takes them.
        tool_guide: What to add to the system message if it does not, or None.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        tools: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
    ) -> None:
        self._tokenizer = tokenizer
        self._tools = list(tools)
        self._warn = WarnOnce()
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        tags = [re.escape(text) for text in added if len(text) > 1 and not text.isspace()]
        self._stop_tokens = find_stop_tokens(tokenizer, [])
        self._control_tokens = re.compile("|".join(tags) or "(?!)")
        self.options = {**options, "tools": self._tools} if tools else dict(options)
        self.tool_guide: str | None = None
        if tools and not self._has_own_form():
            logger.info("The chat template has no tool calls that can be read, so JSON is used.")
            listing = "\n".join(json.dumps(tool.get("function", tool)) for tool in tools)
            self.options, self.tool_guide = dict(options), _TOOL_GUIDE.format(tools=listing)

    def read(self, text: str, context: str) -> Message:
        """Return the message that the model wrote as `text`, after `context`."""
        plain = {"role": "assistant", "content": text}
        if not self._tools:
            return plain
        if self.tool_guide or getattr(self._tokenizer, "response_template", None) is None:
            is_thinking = context.rstrip().endswith("<think>") and "</think>" not in text
            return plain if is_thinking else read_json_calls(text)
        try:
            parsed = self._tokenizer.parse_response(text, prefix=context, tools=self._tools)
        except (ValueError, KeyError, TypeError):
            return {**plain, "tool_calls": [tool_call(UNREADABLE, {})]}
        return {"content": "", **parsed} if parsed.get("tool_calls") else plain

    def between_turns(self, observation: Sequence[Message], stop_token: int | None) -> list[int]:
        """Return the tokens from the end of one of the model's turns to the start of its next.

        They are cut out of a made-up conversation, so the model's own tokens are never rewritten.

        Args:
            observation: The messages in between.
            stop_token: The token with which the model ended its turn, if it did so with one.
        """
        messages = [{**m, "content": self._as_text(str(m["content"]))} for m in observation]
        if self.tool_guide:
            messages = _results_as_user_message(messages)
        names = [message.get("name", "tool") for message in messages if message["role"] == "tool"]
        text = self._render(
            [_QUESTION, _made_up_turn(names), *messages], add_generation_prompt=True
        )
        self._check_history(names, messages)
        _, found, after = text.partition(_MARKER)
        if not found:
            raise InputError("the chat template leaves out the model's turns; set another")
        token_ids: list[int] = self._tokenizer.encode(after, add_special_tokens=False)
        ends = (i for i, token in enumerate(token_ids) if token in {stop_token, *self._stop_tokens})
        end = next(ends, None)
        return token_ids if end is None else token_ids[end + (stop_token is not None) :]

    def _has_own_form(self) -> bool:
        """Whether the template shows the tools, and writes a call and a result as we read them."""
        name = self._tools[0].get("function", self._tools[0])["name"]
        turn, result = _made_up_turn([name]), {"role": "tool", "name": name, "content": _THOUGHT}
        try:
            context = self._render([_QUESTION], add_generation_prompt=True)
            whole = self._render([_QUESTION, turn, result], add_generation_prompt=True)
            written = self._render([_QUESTION, turn], add_generation_prompt=False)
        except InputError:
            return False
        # Up to the question, the two texts are the same.
        start = common_prefix_length(context, written)
        calls = self.read(written[start:], context[:start]).get("tool_calls", ())
        is_read = [call["function"]["name"] for call in calls] == [name]
        return name in context and _THOUGHT in whole and is_read

    def _check_history(self, names: Sequence[str], messages: Sequence[Message]) -> None:
        turn = {**_made_up_turn(names), "content": f"<think>{_THOUGHT}</think>b"}
        if _THOUGHT not in self._render([_QUESTION, turn, *messages], add_generation_prompt=True):
            self._warn(
                "history",
                "The chat template drops the reasoning of earlier turns. Here the model goes on "
                "seeing it, as sampled tokens are never rewritten. Serve it in the same way, or "
                "expect a difference.",
            )

    def _as_text(self, content: str) -> str:
        """Break up control tokens, with which an observation could pass for the model's turn."""
        content = content.encode(errors="replace").decode()
        return self._control_tokens.sub(lambda m: f"{m[0][0]} {m[0][1:]}", content)

    def _render(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        return render_chat(
            self._tokenizer, messages, add_generation_prompt=add_generation_prompt, **self.options
        )


def _made_up_turn(tool_names: Sequence[str]) -> Message:
    if not tool_names:
        return {"role": "assistant", "content": _MARKER}
    # Only the last call bears the marker. Some templates take just one, and want an id for it.
    call = {**tool_call(tool_names[-1], {"value": _MARKER}), "id": "call00000"}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _results_as_user_message(messages: Sequence[Message]) -> list[dict[str, Any]]:
    results = [m["content"] for m in messages if m["role"] == "tool"]
    text = "\n".join(f"<tool_response>{result}</tool_response>" for result in results)
    others = [dict(message) for message in messages if message["role"] != "tool"]
    return [{"role": "user", "content": text}, *others] if results else others
