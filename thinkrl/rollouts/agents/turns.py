"""One call of the endpoint as a turn: from its messages to a prompt, and from tokens to a reply."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace

from thinkrl.data.chat.json_calls import UNREADABLE
from thinkrl.data.chat.messages import as_sent, normal_tools
from thinkrl.data.context import OPTIONS, template_options
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Message, Trace
from thinkrl.rollouts.agents.endpoint import Call
from thinkrl.rollouts.agents.protocol import ApiError, Reply
from thinkrl.rollouts.base import completion_text
from thinkrl.sampling.queues import RequestQueue
from thinkrl.sampling.sampler import Request, SamplingParams
from thinkrl.utils.errors import InputError
from thinkrl.utils.seeding import derive_seed

OUT_OF_ROOM = "context_length_exceeded"
"""The code of the error for a call beyond a limit of tokens or turns."""


class Turn:
    """A call that has been rendered. It is made, submitted and answered on the sampler's thread.

    Attributes:
        messages: The call's, in the normal form and after any system prompt of the config.
        prompt: Their tokens.
        traces: Once it is answered, the tokens of each choice.
        replies: And their messages, as an `Episode` holds them.

    Raises:
        ApiError: The messages cannot be rendered, or leave no room in the model's context.
    """

    def __init__(self, call: Call, renderer: PromptRenderer) -> None:
        self.call, self._renderer, asked = call, renderer, call.request
        try:
            options = template_options({OPTIONS: asked.chat_template_kwargs})
        except InputError as error:
            raise ApiError(str(error), param=OPTIONS) from error
        if asked.reasoning_effort is not None:
            if "reasoning_effort" not in str(renderer.tokenizer.chat_template):
                message = "The model's chat template has no 'reasoning_effort'. Leave it out."
                raise ApiError(message, param="reasoning_effort", code="unsupported_parameter")
            options["reasoning_effort"] = asked.reasoning_effort
        try:
            self.messages = renderer.as_messages([m.model_dump() for m in asked.messages])
            if not all(isinstance(message["content"], str) for message in self.messages):
                raise InputError("only text is taken, and a message has an image.")
            chat = renderer.conversation(self.messages, {})
            self._tools = normal_tools(asked.tools)
            chat = replace(chat, tools=self._tools, options={**chat.options, **options})
            # A template may drop earlier reasoning, so only the newest message must show.
            self.prompt = renderer.chat.prompt(chat, start=len(chat.messages) - 1)
        except InputError as error:
            raise ApiError(f"messages: {error}", param="messages") from error
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            message = f"The messages or the tools are not in OpenAI's form ({error!r:.100})."
            raise ApiError(message, param="messages") from error
        self._room = (renderer.max_tokens or math.inf) - len(self.prompt.token_ids)
        if self._room < 1:
            count = renderer.counted(len(self.prompt.token_ids))
            message = (
                f"The messages have {count} tokens, and the model takes {renderer.max_tokens}."
            )
            raise ApiError(message, param="messages", code=OUT_OF_ROOM)
        self.futures: list[Future[Trace]] = []
        self.traces: list[Trace] = []
        self.replies: list[Message] = []

    def submit(
        self, queue: RequestQueue, params: SamplingParams, seeds: Sequence[int], group: int | None
    ) -> None:
        """Have a choice sampled for each seed, within the call's own limit and stop strings."""
        asked = self.call.request
        budget = min(params.max_new_tokens, self._room)
        limits = (asked.max_tokens, asked.max_completion_tokens)
        limit = min(filter(None, (budget, *limits)))
        self._has_own_limit = limit in limits
        own = {"max_new_tokens": limit, "stop": (*params.stop, *asked.stops)}
        self._params = params.model_copy(update=own)
        requests = (Request(self.prompt.token_ids, self._params, s, group=group) for s in seeds)
        self.futures = [queue.submit(request) for request in requests]

    def answer(self) -> None:
        """Reply, once every one of the `futures` is done. It raises what the sampler raised."""
        self.traces = [future.result() for future in self.futures]
        choices = [self._choice(trace) for trace in self.traces]
        if self._has_own_limit:
            # The client chose to end there, so the episode has not been truncated.
            self.traces = [_finished(trace) for trace in self.traces]
        sampled = sum(trace.num_completion_tokens for trace in self.traces)
        with suppress(InvalidStateError):
            self.call.reply.set_result(Reply(choices, len(self.prompt.token_ids), sampled))

    def _choice(self, trace: Trace) -> tuple[Message, str]:
        chat, asked, opening = self._renderer.chat, self.call.request, self.prompt.opening
        text = completion_text(self._renderer.tokenizer, trace, self._params)
        # As at OpenAI, the client's own stop string is left out. Those of the run stay.
        text = text[: min((text.index(s) for s in asked.stops if s in text), default=len(text))]
        is_cut = trace.finish_reason == "length"
        tools = () if is_cut or asked.tool_choice == "none" else self._tools
        content, calls = chat.read_calls(text, opening, tools)
        if any(call["function"]["name"] == UNREADABLE for call in calls):
            content, calls, tools = text, [], ()
        with_calls = {"tool_calls": calls} if calls else {}
        self.replies.append({"role": "assistant", "content": content, **with_calls})
        (message,) = as_sent([chat.as_history(text, opening, tools)], json_arguments=True)
        for place, call in enumerate(message.get("tool_calls", ())):
            # Some templates write the id, so it must repeat. Mistral's wants nine characters.
            call["id"] = f"{derive_seed(trace.token_ids, place):016x}"[-9:]
        if calls and not message["content"]:
            message["content"] = None
        return message, "length" if is_cut else "tool_calls" if calls else "stop"


def refuse(call: Call, error: ApiError) -> None:
    """Answer a call with an error, unless its client has left."""
    with suppress(InvalidStateError):
        call.reply.set_exception(error)


def _finished(trace: Trace) -> Trace:
    """Count the client's own limit like its own stop string."""
    return replace(trace, finish_reason="stop_string") if trace.finish_reason == "length" else trace
