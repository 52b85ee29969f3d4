"""From the turns that an agent was answered to an episode's traces and messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from thinkrl.data.chat.messages import normal_messages
from thinkrl.data.records import Message, Trace
from thinkrl.rollouts.agents.turns import Turn
from thinkrl.utils.sequences import common_prefix_length


@dataclass
class Recording:
    """An episode so far.

    Attributes:
        traces: A turn whose prompt starts with one of them extends it, and any other begins a new
            one. So each sampled token is trained once, after the very tokens that it followed.
        messages: Each turn's messages that no earlier turn had, and then its replies.
        forks: For each turn after the first that began a trace: its number `call`, from 1, the
            most `tokens` that it shares with an earlier trace, and the `cause`.
    """

    traces: list[Trace] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    forks: list[dict[str, Any]] = field(default_factory=list)
    _histories: list[list[Any]] = field(default_factory=list)
    _num_calls: int = 0

    def add(self, turn: Turn) -> None:
        """Add a turn whose reply has arrived."""
        self._num_calls += 1
        history = [_essence(message) for message in turn.messages]
        matches = [(_num_shared(history, earlier), len(earlier)) for earlier in self._histories]
        known = max((shared for shared, _ in matches), default=0)
        self.messages += [*turn.messages[known:], *turn.replies]
        sent = normal_messages([message for message, _ in turn.call.reply.result().choices])
        self._histories += [[*history, _essence(message)] for message in sent]
        prompt_ids, extended = turn.prompt.token_ids, None
        shared = [common_prefix_length(trace.token_ids, prompt_ids) for trace in self.traces]
        for place, trace in enumerate(self.traces):
            if shared[place] == len(trace.token_ids) == max(shared):
                extended = place
        first, *others = turn.traces
        if extended is not None:
            first = self.traces.pop(extended).continued_by(first)
        elif self.traces:
            is_continued = any(count == length for count, length in matches)
            cause = "rendering" if is_continued else "history"
            self.forks.append({"call": self._num_calls, "tokens": max(shared), "cause": cause})
        self.traces += [first, *others]


def _essence(message: Message) -> Any:
    """What a client must send back of a message. It may change its spacing, and add keys."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], "".join(message["content"].split()), calls


def _num_shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
