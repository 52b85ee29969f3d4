"""The text that a model must write after its served prompt to give one of the assistant's turns.

A template writes a finished conversation otherwise than the prompt of its last turn: it may drop
the reasoning, move the system message, or leave out what the prompt ends with.
"""

import re
from dataclasses import replace

from thinkrl.data.chat.messages import Conversation
from thinkrl.data.chat.template import MARKER, THINKING_SWITCHES, ChatTemplate
from thinkrl.data.records import Message
from thinkrl.utils import reasoning
from thinkrl.utils.errors import InputError
from thinkrl.utils.reasoning import CLOSING, OPENING
from thinkrl.utils.sequences import common_prefix_length

_EMPTY_THOUGHT = re.compile(rf"\s*(?:{OPENING.pattern})?\s*(?:{CLOSING.pattern})\s*")
_WHOLE_TAGS = re.compile(r".*[>\]\s]", re.DOTALL)


def turn_text(template: ChatTemplate, history: Conversation, prompt: str, turn: Message) -> str:
    """Return what follows `prompt`, the rendering of `history`, up to the conversation's end.

    Raises:
        InputError: The template cannot write all of the turn.
    """
    if "tool_calls" in turn:
        with_turn = history.with_messages(*history.messages, turn)
        template.check_shows(with_turn, len(history.messages), as_prompt=False)
    content = turn["content"]
    end = reasoning.end_of_reasoning(content) if _starts_with_reasoning(content) else 0
    thought = turn.get("reasoning_content") or reasoning.split_thought(content[:end]).reasoning
    if thought and reasoning.rules_out_reasoning(prompt):
        raise InputError(_why_no_reasoning(template, history))
    bare = {k: v for k, v in turn.items() if k != "reasoning_content"}
    if end:
        bare["content"] = content[end:].lstrip("\n")
    if not thought:
        text = _whole(template, history, prompt, bare if template.has_reasoning else turn)
        return _without_thought(text, prompt)
    for version in (turn, {**bare, "reasoning_content": thought})[: 1 + bool(end)]:
        try:
            text = _written(template, history, prompt, version)
        except InputError:
            continue
        most_closings = max(1, len(CLOSING.findall(content)))
        is_whole = all(_holds(text, part) for part in (thought, bare["content"]))
        if is_whole and len(CLOSING.findall(text)) <= most_closings:
            return text
    rest = _whole(template, history, prompt, bare)
    if empty := _EMPTY_THOUGHT.match(rest):
        rest = rest[empty.end() :]
    if end:
        return _after_opening(content[: len(content) - len(bare["content"])], prompt) + rest
    marks = next((m for m in reasoning.MARKS if m.opening in template.source), reasoning.THINK)
    space = "\n\n" if marks is reasoning.THINK else ""
    written = f"{marks.opening}\n{thought.strip()}\n{marks.closing}{space}"
    return _after_opening(written, prompt) + rest.lstrip()


def _starts_with_reasoning(content: str) -> bool:
    """A reply that only speaks of the marks has text before the opening one."""
    first = reasoning.ANY_MARK.search(content)
    return first is not None and (
        not content[: first.start()].strip() or CLOSING.fullmatch(first[0]) is not None
    )


def _without_thought(text: str, prompt: str) -> str:
    """Close any reasoning that the prompt has opened, and none that it has closed already."""
    empty = _EMPTY_THOUGHT.match(text)
    if reasoning.rules_out_reasoning(prompt):
        return text[empty.end() :] if empty else text
    if (marks := reasoning.opened_by(prompt)) is None or empty:
        return text
    space = "\n" if prompt.endswith("\n") else ""
    return f"{space}{marks.closing}{space * 2}{text}"


def _whole(template: ChatTemplate, history: Conversation, prompt: str, turn: Message) -> str:
    """Return the turn's text, with its content put back where the template has cut it."""
    text = _written(template, history, prompt, turn)
    if not _holds(text, content := _after_opening(turn["content"], prompt)):
        frame = _written(template, history, prompt, {**turn, "content": MARKER})
        if MARKER in frame:
            return frame.replace(MARKER, content)
        if "tool_calls" not in turn:
            raise InputError(
                "the chat template leaves out the assistant's text. Set model.chat_template."
            )
        return f"{content}\n\n{text}"
    return text


def _written(template: ChatTemplate, history: Conversation, prompt: str, turn: Message) -> str:
    whole = template.render(history.with_messages(*history.messages, turn), as_prompt=False)
    if whole.startswith(prompt):
        text = whole[len(prompt) :]
    else:
        *earlier, last = history.messages
        marked = [*earlier, {**last, "content": MARKER[::-1]}]
        opening, text = (
            template.render(
                history.with_messages(*messages), as_prompt=messages is marked
            ).rpartition(MARKER[::-1])[2]
            for messages in (marked, [*marked, turn])
        )
        shared = opening[: common_prefix_length(opening, text)]
        if shared != opening:
            shared = match[0] if (match := _WHOLE_TAGS.match(shared)) else ""
        text = text[len(shared) :]
    return _after_opening(text, prompt)


def _after_opening(text: str, prompt: str) -> str:
    """Drop a leading tag such as `<think>`, if the prompt has written it already."""
    tag = re.match(rf"\s*({OPENING.pattern}|<[^<>]+>)\s*", text)
    return text[tag.end() :] if tag and prompt.rstrip().endswith(tag[1]) else text


def _holds(text: str, part: str) -> bool:
    return "".join(part.split()) in "".join(text.split())


def _why_no_reasoning(template: ChatTemplate, history: Conversation) -> str:
    def turns_it_on(name: str) -> bool:
        asking = replace(history, options={**history.options, name: True})
        return not reasoning.rules_out_reasoning(template.render(asking, as_prompt=True))

    fix = "Remove the reasoning"
    if name := next(filter(turns_it_on, THINKING_SWITCHES), None):
        fix = f"Set data.chat_template_options.{name}=true, or the row's chat_template_kwargs"
    return f"a turn has reasoning, but the chat template has thinking off. {fix}."
