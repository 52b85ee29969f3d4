"""The records that pass from one stage of a step to the next."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkrl.data.images import Image
from thinkrl.data.token_fields import TokenField
from thinkrl.utils.reasoning import reply_of, split_thought

Message = Mapping[str, Any]
"""One turn of a conversation: its `role`, its `content`, and any `tool_calls`."""

Status = Literal["finished", "truncated", "failed"]
FinishReason = Literal["stop_token", "stop_string", "length"]


class Row(NamedTuple):
    """One row of a data set.

    Attributes:
        columns: Its values.
        place: Where it is (`train.jsonl, line 7`), for messages.
        folder: What the paths of its images are relative to, if it was read from a file.
        source: The name of its source, if that is one of a list.
    """

    columns: Mapping[str, Any]
    place: str
    folder: Path | None = None
    source: str = ""


@dataclass(frozen=True)
class Task:
    """A row that is ready to be sampled from.

    Attributes:
        row: The row. Its `prompt` column holds text or messages; other columns are unchanged.
        messages: The conversation so far.
        prompt_ids: The tokens that the model continues.
        images: The images that the prompt's placeholder tokens stand for, in order.
        opening: The mark with which the prompt opens the model's reasoning, such as `<think>`.
    """

    row: Row
    messages: tuple[Message, ...]
    prompt_ids: tuple[int, ...]
    _: KW_ONLY
    images: tuple[Image, ...] = ()
    opening: str = ""


@dataclass(frozen=True)
class Trace:
    """One token sequence. In every field, position t describes token t.

    Attributes:
        token_ids: The whole sequence, as sampled. It is never rebuilt from text.
        loss_mask: True on the tokens to train on: those that the policy wrote.
        sampler_logprobs: The sampler's log-prob of each token that it wrote, after temperature,
            min-p, top-k and top-p; 0 elsewhere. Under a repetition penalty, it is after the
            temperature alone. None if the trace was not sampled.
        policy_version: The version of the weights that sampled it.
        finish_reason: Why sampling ended.
        step_ids: The step of reasoning that each token belongs to, from 1; 0 outside any. Under a
            tree rollout, the traces of a group that share a step give it the same number.
        step_rewards: On the last token of each step, its reward or its label; 0 elsewhere.
        commit_steps: The denoising step, from 1, at which each token was written; 0 in the prompt.
            Such a trace holds the whole canvas, which may go on after the completion's end.
        images: The images that its placeholder tokens stand for, in order.
        routed_experts: `[T, layers, k]` integers: the experts that the sampler chose when token t
            was its input, or -1 where it reported none.
    """

    token_ids: tuple[int, ...]
    loss_mask: tuple[bool, ...]
    sampler_logprobs: tuple[float, ...] | None = None
    _: KW_ONLY
    policy_version: int | None = None
    finish_reason: FinishReason | None = None
    step_ids: tuple[int, ...] | None = None
    step_rewards: tuple[float, ...] | None = None
    commit_steps: tuple[int, ...] | None = None
    images: tuple[Image, ...] = ()
    routed_experts: NDArray[np.signedinteger] | None = field(default=None, hash=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Trace) or type(other) is not type(self):
            return NotImplemented
        pairs = ((self._stored(f.name), other._stored(f.name)) for f in fields(self))
        return self is other or all(
            np.array_equal(a, b) if np.ndarray in (type(a), type(b)) else a == b for a, b in pairs
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the tuples that have been read, so that ranks exchange only arrays."""
        return {name: value for name, value in vars(self).items() if name not in _TOKEN_FIELDS}

    def has(self, name: str) -> bool:
        """Return whether a field is given, without making its tuple.

        :meta private:
        """
        return self._stored(name) is not None

    def array(self, name: str) -> NDArray[Any]:
        """Return the array behind a field's tuple, to read only. It is empty if there is none.

        :meta private:
        """
        array = _TOKEN_FIELDS[name].array(self)
        return np.zeros(0) if array is None else array

    def _stored(self, name: str) -> Any:
        return _TOKEN_FIELDS[name].array(self) if name in _TOKEN_FIELDS else getattr(self, name)

    @property
    def completion_ids(self) -> list[int]:
        """The tokens under the loss mask."""
        token_ids: list[int] = self.array("token_ids")[self.array("loss_mask")].tolist()
        return token_ids

    @property
    def num_completion_tokens(self) -> int:
        """How many those are.

        :meta private:
        """
        return int(np.count_nonzero(self.array("loss_mask")))

    def continued_by(self, later: "Trace") -> "Trace":
        """Join this to a trace that was sampled from it, and from any tokens put after it."""
        start = len(self.array("token_ids"))

        def joined(name: str, dtype: type) -> Any:
            if not (self.has(name) and later.has(name)):
                return None
            return np.concatenate([self.array(name), later.array(name)[start:]], dtype=dtype)

        version = later.policy_version if self.policy_version is None else self.policy_version
        return Trace(
            later._stored("token_ids"),
            joined("loss_mask", bool),
            joined("sampler_logprobs", float),
            policy_version=version,
            finish_reason=later.finish_reason,
            images=later.images,
            routed_experts=_joined_experts(self.routed_experts, later),
        )


_TOKEN_FIELDS = {
    **{name: TokenField(name, "i") for name in ("token_ids", "step_ids", "commit_steps")},
    **{name: TokenField(name, "d") for name in ("sampler_logprobs", "step_rewards")},
    "loss_mask": TokenField("loss_mask", "?"),
}
# Set afterwards, so that the dataclass has the plain defaults in its signature.
for _field in _TOKEN_FIELDS.values():
    setattr(Trace, _field.name, _field)


def _joined_experts(
    earlier: NDArray[np.signedinteger] | None, later: Trace
) -> NDArray[np.signedinteger] | None:
    """A token's log-prob came from the experts of the call that sampled it, so those are kept."""
    if earlier is None:
        return later.routed_experts
    if later.routed_experts is None:
        joined = np.full((len(later.array("token_ids")), *earlier.shape[1:]), -1, earlier.dtype)
    else:
        joined = later.routed_experts.astype(np.result_type(earlier, later.routed_experts))
    np.copyto(joined[: len(earlier)], earlier, where=earlier >= 0)
    return joined


@dataclass(frozen=True)
class Example:
    """A row that holds its own completions.

    Attributes:
        row: The row.
        traces: Its sequences.
        rewards: For each, 1 if it is to be imitated or preferred, and otherwise 0.
    """

    row: Row
    traces: tuple[Trace, ...]
    rewards: tuple[float, ...]


@dataclass(frozen=True)
class Episode:
    """One attempt at a task.

    Attributes:
        task: What was asked.
        messages: The task's messages, followed by the attempt's.
        traces: The token sequences to train on: one, unless a turn's prompt did not extend the
            sequence so far. Each sampled token is trained in just one of them.
        opening: The mark with which the last turn's prompt opened the model's reasoning.
        rewards: Each reward's score by name; None where it abstained or failed.
        failures: The reason for each reward that failed, by name, or for the rollout's own parts.
        outcomes: The kind of result, such as "timeout", for each reward that names one.
        notes: What reward functions asked to have logged with the episode.
        metrics: The figures that they logged for the call that scored it.
        reward: The weighted sum; None if any reward failed or all abstained.
        environment_reward: The sum of the rewards that an environment's steps gave, if it had one.
        was_rewarded: Whether any of those steps gave a reward, even one of 0.
        out_of_turns: Whether it was `rollout.max_turns` that ended the attempt.
        tool_errors: For each of the environment's tools, what each call raised, or None.
    """

    task: Task
    messages: tuple[Message, ...]
    traces: tuple[Trace, ...]
    _: KW_ONLY
    opening: str = ""
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    failures: Mapping[str, str] = field(default_factory=dict)
    outcomes: Mapping[str, str] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    reward: float | None = None
    environment_reward: float | None = None
    was_rewarded: bool = False
    out_of_turns: bool = False
    tool_errors: Mapping[str, list[str | None]] = field(default_factory=dict)

    @property
    def completion(self) -> str:
        """The text of the last message, with any reasoning."""
        return str(self.messages[-1]["content"])

    @property
    def reply(self) -> str:
        """That text without its reasoning. It is empty if the reasoning was never closed."""
        return reply_of(self.opening + self.completion)

    @property
    def reasoning(self) -> str:
        """The reasoning of the last message, closed or not, without its marks."""
        written = split_thought(self.opening + self.completion).reasoning
        return str(self.messages[-1].get("reasoning_content") or written)

    @property
    def has_replied(self) -> bool:
        """Whether the last message is meant for the user, and is not a call of a tool."""
        return not self.messages[-1].get("tool_calls")

    @property
    def turns(self) -> tuple[Message, ...]:
        """The attempt's messages: the model's, and any observations between them."""
        return self.messages[len(self.task.messages) :]

    @property
    def replies(self) -> tuple[Message, ...]:
        """The attempt's messages, without the model's reasoning."""
        *earlier, last = self.turns
        turns = (*earlier, {**last, "content": self.opening + self.completion})
        return tuple(_without_reasoning(m) if m["role"] == "assistant" else m for m in turns)

    @property
    def completion_ids(self) -> list[int]:
        """Every token that the policy wrote."""
        token_ids: list[int] = []
        for trace in self.traces:
            token_ids += trace.completion_ids
        return token_ids

    @property
    def num_completion_tokens(self) -> int:
        """How many those are.

        :meta private:
        """
        return sum(trace.num_completion_tokens for trace in self.traces)

    @property
    def truncated(self) -> bool:
        """Whether the attempt ran out of tokens or turns."""
        return self.traces[-1].finish_reason == "length"

    @property
    def out_of_tokens(self) -> bool:
        """Whether the token limit or the end of the context cut the attempt off."""
        return self.truncated and not self.out_of_turns

    @property
    def status(self) -> Status:
        """How the attempt ended."""
        if self.failures:
            return "failed"
        return "truncated" if self.truncated else "finished"


def _without_reasoning(message: Message) -> Message:
    text = str(message["content"])
    reply = text if (rest := reply_of(text)) == text else rest.lstrip("\n")
    return {k: v for k, v in message.items() if k != "reasoning_content"} | {"content": reply}


def answered(task: Task, text: str, trace: Trace) -> Episode:
    """Return the unscored episode in which a task got one completion."""
    messages = (*task.messages, {"role": "assistant", "content": text})
    return Episode(task, messages, (trace,), opening=task.opening)


def row_id(row: Row) -> str:
    """Return a hash of a rendered row's columns, by which two evaluations are paired."""
    text = json.dumps(row.columns, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
