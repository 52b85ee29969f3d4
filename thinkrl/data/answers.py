"""Tokenising a written answer after its prompt, and finding which tokens are the answer's."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from thinkrl.data.image_places import images_in
from thinkrl.data.images import Image
from thinkrl.data.records import Message, Trace
from thinkrl.utils.sequences import common_prefix_length
from thinkrl.utils.tokenizer import decode, encode, render_chat

Answer = str | list[Message]

_MARKER = "THE ANSWER GOES HERE"


def encode_answer(
    tokenizer: PreTrainedTokenizerBase,
    prompt: str | Sequence[Message],
    answer: Answer,
    stop_tokens: Collection[int],
    *,
    keep_tail: bool = False,
    template_options: Mapping[str, Any] | None = None,
    expand: Callable[[str, Sequence[Message]], str] = lambda text, messages: text,
) -> list[Trace]:
    """Return sequences in which the answer's assistant turns are marked, each with one terminator.

    Each turn is tokenised together with all that comes before it, as it would be in serving. It
    extends the sequence so far if that is still its start. Where the template has rewritten an
    earlier turn, as some do to drop old reasoning, it starts a new sequence. Where the template
    drops part of the turn itself, the turn is written as the model would have sampled it.

    Args:
        tokenizer: The model's tokenizer.
        prompt: Text to continue as it is, or messages for the chat template.
        answer: Text, or messages of which only the assistant's are marked.
        stop_tokens: The tokens that end a turn.
        keep_tail: Also keep and mark what the template writes after the terminator.
        template_options: Variables for the chat template.
        expand: Adds the tokens of some messages' images to their rendered text.
    """

    def render(messages: Sequence[Message], add_generation_prompt: bool) -> str:
        options = {"add_generation_prompt": add_generation_prompt, **(template_options or {})}
        return render_chat(tokenizer, messages, **options)

    def encode_turn(history: Sequence[Message], turn: Message) -> tuple[list[int], list[int]]:
        before, whole = render(history, True), render([*history, turn], False)
        content = turn["content"]
        if (
            isinstance(content, str)
            and not keep_tail
            and _squeezed(content) not in _squeezed(whole)
        ):
            closing = render([*history, {**turn, "content": _MARKER}], False).rpartition(_MARKER)[2]
            whole = before + _without_opening_tag(content, before) + closing
        before, whole = expand(before, history), expand(whole, history)
        return encode(tokenizer, before, templated=True), encode(tokenizer, whole, templated=True)

    turns: list[tuple[list[int], list[int], tuple[Image, ...]]]
    if isinstance(prompt, str):
        text = expand(f"{prompt}{answer}", ())
        turns = [(encode(tokenizer, prompt), encode(tokenizer, text), ())]
    else:
        added = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        chat = [*prompt, *added]
        turns = [
            (*encode_turn(chat[:index], chat[index]), images_in(chat[:index]))
            for index in range(len(prompt), len(chat))
            if chat[index]["role"] == "assistant"
        ]
    traces: list[Trace] = []
    for before, whole, images in turns:
        start = max(1, common_prefix_length(before, whole))
        end = _end_of_terminator(tokenizer, whole, start, stop_tokens)
        if end is not None:
            whole = whole if keep_tail else whole[:end]
        elif tokenizer.eos_token_id is not None and (isinstance(prompt, str) or not keep_tail):
            whole = [*whole, tokenizer.eos_token_id]
        mask = [position >= start for position in range(len(whole))]
        if traces and traces[-1].token_ids == tuple(whole[: len(traces[-1].token_ids)]):
            earlier = traces.pop().loss_mask
            mask[: len(earlier)] = earlier
        traces.append(Trace(tuple(whole), tuple(mask), images=images))
    return traces


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _without_opening_tag(content: str, before: str) -> str:
    """Drop a leading tag such as `<think>`, if the generation prompt has written it already."""
    tag = re.match(r"\s*(<[^<>]+>)\s*", content)
    return content[tag.end() :] if tag and before.rstrip().endswith(tag[1]) else content


def _end_of_terminator(
    tokenizer: PreTrainedTokenizerBase, ids: list[int], start: int, stop_tokens: Collection[int]
) -> int | None:
    """Find the first stop token among the stop tokens and white space that end `ids[start:]`."""
    end = None
    for position in reversed(range(start, len(ids))):
        if ids[position] in stop_tokens:
            end = position + 1
        elif decode(tokenizer, [ids[position]]).strip():
            break
    return end
